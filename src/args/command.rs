//! COMMAND, and the flags that go with it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Args};
use serde::{Deserialize, Serialize};
use turnstile::Command;

use super::size::parse_interval;
use crate::terminal::{Purpose, Size};

/// The group of the arguments that give a run a command.
pub const RUNNABLE: &str = "runnable";

#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
#[command(next_help_heading = "With a COMMAND", group = ArgGroup::new(RUNNABLE).multiple(true))]
pub struct CommandArgs {
    /// Run it on a terminal of the guest's
    #[arg(short, long, requires = RUNNABLE)]
    pub tty: bool,

    /// With --detach, keep its input open. Otherwise the input is always connected
    #[arg(short = 'i', long = "interactive", hide = true)]
    pub interactive: bool,

    /// Set a variable; a bare NAME takes its value from here. May be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]", requires = RUNNABLE)]
    #[arg(value_parser = OsStringValueParser::new().try_map(check_variable))]
    env: Vec<OsString>,

    /// Where it starts [default: the image's, or the current directory if that is in the root, else /]
    #[arg(short, long, value_name = "DIR", requires = RUNNABLE)]
    workdir: Option<OsString>,

    /// Whom it runs as, by number or by a name that the root knows [default: the image's, else root]
    #[arg(short, long, value_name = "USER[:GROUP]", requires = RUNNABLE)]
    pub user: Option<String>,

    /// After this time, such as 90s or 10m, send its processes SIGTERM, and then SIGKILL
    #[arg(long, value_name = "TIME", value_parser = parse_interval, requires = RUNNABLE)]
    pub timeout: Option<Duration>,

    /// Run this in the guest, with its streams and exit status as Turnstile's own
    #[arg(last = true, value_name = "COMMAND", help_heading = None, group = RUNNABLE)]
    words: Vec<OsString>,

    /// The signal that the command gets in place of SIGTERM, if its image names one.
    #[arg(skip)]
    pub stop_signal: Option<i32>,
}

impl CommandArgs {
    /// A program that runs as root in `/`, whatever the VM's own command does.
    pub fn as_root(words: Vec<OsString>) -> Self {
        Self { words, user: Some("0:0".into()), workdir: Some("/".into()), ..Self::default() }
    }

    /// Puts `entrypoint` before the words, and takes `default` if none are given.
    pub fn complete(&mut self, entrypoint: &[OsString], default: &[OsString]) {
        let words = if self.is_given() { &self.words } else { default };
        self.words = [entrypoint, words].concat();
    }

    pub fn is_given(&self) -> bool {
        !self.words.is_empty()
    }

    /// The words, for display.
    pub fn words(&self) -> Vec<String> {
        self.words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
    }

    /// Whether the input should stay open where there is none, as with `docker run -di`.
    pub fn wants_input(&self) -> bool {
        self.interactive || self.tty
    }

    /// What a terminal on stdin is used for.
    pub fn terminal_purpose(&self) -> Purpose {
        match (self.is_given(), self.tty) {
            (false, _) => Purpose::Console,
            (true, true) => Purpose::Tty,
            (true, false) => Purpose::Lines,
        }
    }

    /// Fills in what depends on this process's environment and directory.
    pub fn fill_in_defaults(&mut self, root: Option<&Path>) {
        let with_value = |variable: OsString| match split(&variable) {
            Some(_) => Some(variable),
            None => env::var_os(&variable).map(|value| [variable, value].join("=".as_ref())),
        };
        self.env = self.env.drain(..).filter_map(with_value).collect();
        if self.workdir.is_none() {
            self.workdir = root.and_then(current_dir_in).map(Into::into);
        }
    }

    /// Takes the variables, directory and user of the VM's own COMMAND as defaults, as `docker exec` does.
    pub fn inherit(&mut self, main: &Self) {
        self.env.splice(..0, main.env.iter().cloned());
        self.workdir = self.workdir.take().or_else(|| main.workdir.clone());
        self.user = self.user.take().or_else(|| main.user.clone());
    }

    /// The command, on a terminal if there is a `size` for one.
    pub fn command(&self, size: Option<Size>) -> Command {
        let mut words = self.words.iter();
        let mut command = Command::new(words.next().cloned().unwrap_or_default()).args(words);
        for (name, value) in self.env.iter().filter_map(|variable| split(variable)) {
            command = command.env(name, value);
        }
        if let Some(dir) = &self.workdir {
            command = command.workdir(dir);
        }
        if let Some(user) = &self.user {
            command = command.user(user);
        }
        if let Some(Size { rows, columns }) = size {
            command = command.terminal(rows, columns);
        }
        command
    }
}

/// The current directory as a guest with this root sees it, if the guest can.
fn current_dir_in(root: &Path) -> Option<PathBuf> {
    let here = env::current_dir().ok()?;
    let inside = here.strip_prefix(root.canonicalize().ok()?).ok()?;
    let is_mounted_over = ["dev", "proc", "sys"].iter().any(|top| inside.starts_with(top));
    if is_mounted_over { None } else { Some(Path::new("/").join(inside)) }
}

/// Whether there is a COMMAND or an image among arguments that cannot be parsed.
pub fn seems_given(args: &[OsString]) -> bool {
    let names_image =
        |word: &OsString| word == "--image" || word.as_bytes().starts_with(b"--image=");
    args.iter().any(names_image)
        || args.windows(3).any(|words| words[0] != "--cmdline" && words[1] == "--")
}

fn split(variable: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let mut parts = variable.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    parts.next().zip(parts.next())
}

fn check_variable(variable: OsString) -> Result<OsString, &'static str> {
    let has_name = variable.as_bytes().first().is_some_and(|first| *first != b'=');
    if has_name { Ok(variable) } else { Err("it must start with a name") }
}
