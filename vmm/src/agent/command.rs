//! The description of a process.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use turnstile_init::protocol::{HOST_LIMIT, Launch, WindowSize};

use crate::Error;

/// A program to run in a guest, by [`Vm::run`](crate::Vm::run) or [`Vm::spawn`](crate::Vm::spawn).
///
/// By default it runs as root in `/`, with nothing to read, and with only `PATH` and `HOME` set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Command {
    launch: Launch,
    pub(super) has_stdin: bool,
    merges_output: bool,
}

impl Command {
    /// A program of the guest's, which is looked for on its `PATH` unless the name has a slash.
    pub fn new(program: impl Into<OsString>) -> Self {
        let launch = Launch { program: program.into(), ..Launch::default() };
        Self { launch, has_stdin: false, merges_output: false }
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl Into<OsString>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.launch.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable of the program's environment.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.launch.env.push((name.into(), value.into()));
        self
    }

    /// The directory in which the program starts, which must exist.
    pub fn workdir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.launch.workdir = Some(dir.into().into());
        self
    }

    /// Whom the program runs as: `USER[:GROUP]`, each a number or a name that the guest's root knows.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.launch.user = Some(user.into());
        self
    }

    /// Gives the program input, from [`Process::stdin`](crate::Process::stdin).
    pub fn stdin(self, has_stdin: bool) -> Self {
        Self { has_stdin, ..self }
    }

    /// Sends the program's errors to its output, so that the two keep their order.
    pub fn merge_output(self, merges_output: bool) -> Self {
        Self { merges_output, ..self }
    }

    /// Runs the program on a terminal of this size, which merges its output.
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.launch.terminal = Some(WindowSize { rows, columns });
        self
    }

    /// Makes the program's end that of every other process in the guest, as in a container. Nothing that it
    /// leaves behind can then keep its output open.
    pub fn main_process(mut self, is_main: bool) -> Self {
        self.launch.is_main = is_main;
        self
    }

    /// Ends the output a second after the program, as `docker exec` does. What the program has left
    /// running can go on writing, and that is discarded. By default the output stays open for it.
    pub fn end_output_with_program(mut self, ends_output: bool) -> Self {
        self.launch.ends_output = ends_output;
        self
    }

    pub(super) fn has_own_stderr(&self) -> bool {
        !self.merges_output && self.launch.terminal.is_none()
    }

    /// What the agent is sent, still without ports.
    pub(super) fn launch(&self) -> Result<Launch, Error> {
        let Launch { program, args, env, workdir, user, .. } = &self.launch;
        let is_name = |name: &OsStr| !name.is_empty() && !name.as_bytes().contains(&b'=');
        if let Some((name, _)) = env.iter().find(|(name, _)| !is_name(name)) {
            return Err(Error::setting("--env", format!("`{}` is not a name", name.display())));
        }
        let texts = [program].into_iter().chain(args).chain(workdir);
        let texts = texts.chain(env.iter().flat_map(|(name, value)| [name, value]));
        let mut texts = texts.map(|text| text.as_bytes()).chain(user.as_deref().map(str::as_bytes));
        // Each text also takes room for its tag and length.
        let len: usize = texts.clone().map(|text| text.len() + 8).sum();
        if texts.any(|text| text.contains(&0)) {
            Err(Error::setting("COMMAND", "it holds a NUL byte"))
        } else if len > HOST_LIMIT - 64 {
            Err(Error::setting("COMMAND", format!("it has over {} MiB", HOST_LIMIT >> 20)))
        } else {
            Ok(self.launch.clone())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_execve_cannot_carry_is_refused_before_it_is_sent() {
        let problem = |command: Command| command.launch().unwrap_err().to_string();
        let command = || Command::new("x");
        assert_eq!(problem(command().env("A=B", "c")), "--env: `A=B` is not a name");
        assert_eq!(problem(command().arg("a\0b")), "COMMAND: it holds a NUL byte");
        assert_eq!(problem(command().arg("a".repeat(HOST_LIMIT))), "COMMAND: it has over 8 MiB");
    }
}
