//! One process of the host's, from its launch to the report of its end.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource, Rlimit, fchdir, ioctl_tiocsctty, setrlimit, setsid};
use turnstile_init::account::{Account, DefaultGroup};
use turnstile_init::protocol::{self, HOST_LIMIT, Launch, Report, Request, Usage};
use turnstile_init::setup::ImageDefaults;
use turnstile_init::signals;

use super::streams::Streams;
use super::vsock::{self, error_text};
use super::{oom, terminate};
use crate::children::{self, Exit};
use crate::kernel_log::KernelLog;
use crate::sys::{self, PATH};

/// The hard limit that systemd sets. Each command costs the agent up to nine descriptors.
pub const MAX_OPEN_FILES: u64 = 1 << 19;

pub struct HostCommand {
    pub pid: Pid,
    pub is_main: bool,
    pub has_terminal: bool,
    /// When the host sent [`Request::Terminate`].
    pub terminated_at: Option<Instant>,
    host: File,
    streams: Streams,
    /// `None` if the kernel keeps no log.
    oom_log: Option<KernelLog>,
}

impl HostCommand {
    /// Fetches a launch from the host's `port`. `None` if the host has been told why that failed.
    pub fn start(port: u32, image: Option<&ImageDefaults>) -> Result<Option<Self>> {
        let host = vsock::connect(port).context("cannot fetch a command")?;
        let launch: Launch = protocol::receive(&host, HOST_LIMIT)?;
        let oom_log = KernelLog::open().ok();
        let (mut command, streams) = match prepare(&launch, image) {
            Ok(prepared) => prepared,
            Err(error) => {
                protocol::send(&host, &Report::Refused(error_text(&error)))?;
                return Ok(None);
            }
        };
        let spawned = command.spawn();
        // The command holds the child's ends of the streams.
        drop(command);
        match spawned {
            Ok(child) => {
                protocol::send(&host, &Report::Started)?;
                Ok(Some(Self {
                    pid: Pid::from_child(&child),
                    is_main: launch.is_main,
                    has_terminal: launch.terminal.is_some(),
                    terminated_at: None,
                    host,
                    streams,
                    oom_log,
                }))
            }
            Err(error) => {
                streams.end_input();
                let report = match error.raw_os_error() {
                    Some(number) => Report::ExecFailed(number),
                    None => Report::Refused(error.to_string()),
                };
                protocol::send(&host, &report)?;
                Ok(None)
            }
        }
    }

    /// Answers the launch at the host's `port` with `error`.
    pub fn refuse(port: u32, error: &anyhow::Error) -> Result<()> {
        let host = vsock::connect(port).context("cannot fetch a command")?;
        let _: Launch = protocol::receive(&host, HOST_LIMIT)?;
        Ok(protocol::send(&host, &Report::Refused(error_text(error)))?)
    }

    /// The source that turns ready when [`serve_request`](Self::serve_request) has work.
    pub fn requests(&self) -> PollFd<'_> {
        PollFd::new(&self.host, PollFlags::IN)
    }

    /// Carries out one request. Fails if the host has closed the connection.
    pub fn serve_request(&mut self) -> io::Result<()> {
        let pid = self.pid.as_raw_nonzero().get();
        match protocol::receive(&self.host, HOST_LIMIT)? {
            Request::Signal(signal) => children::signal(pid, signal),
            Request::SignalGroup(signal) => children::signal(-pid, signal),
            Request::Resize(size) => self.streams.resize(size),
            Request::Terminate(grace) => {
                self.terminated_at = Some(Instant::now());
                terminate::start(pid, self.is_main, grace);
            }
        }
        Ok(())
    }

    pub fn report_end(&self, exit: &Exit) {
        let victims = self.oom_log.as_ref().map(oom::victims).unwrap_or_default();
        let usage = Usage {
            peak_memory_bytes: exit.peak_memory_bytes,
            oom_kills: victims.len().try_into().unwrap_or(u32::MAX),
            was_oom_killed: victims.contains(&self.pid.as_raw_nonzero().get()),
        };
        let byte = |number: i32| number.try_into().unwrap_or(u8::MAX);
        let end = match exit.status.signal() {
            Some(signal) => Report::Killed(byte(signal)),
            None => Report::Exited(exit.status.code().map_or(u8::MAX, byte)),
        };
        for report in [Report::Used(usage), end] {
            // This fails only if the host has closed the connection.
            let _ = protocol::send(&self.host, &report);
        }
        self.streams.end_input();
    }
}

fn prepare(launch: &Launch, image: Option<&ImageDefaults>) -> Result<(Command, Streams)> {
    let no_defaults = ImageDefaults::default();
    let defaults = image.unwrap_or(&no_defaults);
    let user = launch.user.as_deref().or(defaults.user.as_deref()).unwrap_or("0");
    let default_group = if image.is_some() { DefaultGroup::Root } else { DefaultGroup::Own };
    let account = Account::find(user, default_group)?;
    let default_workdir = OsStr::new(defaults.workdir.as_deref().unwrap_or("/"));
    let workdir = Path::new(launch.workdir.as_deref().unwrap_or(default_workdir));
    if image.is_some() && (launch.is_main || launch.workdir.is_none()) {
        // Docker makes the directory too. If it is still missing, opening it says so.
        let _ = fs::create_dir_all(workdir);
    }
    // Opened here, so that its absence is not taken for the program's.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open(workdir, flags, Mode::empty())
        .with_context(|| format!("--workdir {}", workdir.display()))?;
    let (streams, [stdin, stdout, stderr]) =
        Streams::connect(launch, &account).context("cannot make the command's streams")?;

    let has_terminal = launch.terminal.is_some();
    let mut command = Command::new(&launch.program);
    command.args(&launch.args).stdin(stdin).stdout(stdout).stderr(stderr);
    command.env_clear().env("PATH", PATH).env("HOME", &account.home);
    if has_terminal {
        command.env("TERM", "xterm");
    }
    if image.is_some() {
        command.env("HOSTNAME", "localhost");
    }
    command.envs(defaults.env.iter().filter_map(|variable| variable.split_once('=')));
    command.envs(launch.env.iter().cloned());
    let enter = move || {
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // select(2) takes no more, so a program that can use more must ask.
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(MAX_OPEN_FILES) })?;
        fchdir(&directory)?;
        sys::become_user(account.uid, account.gid, &account.groups)?;
        signals::unblock_all();
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
    Ok((command, streams))
}
