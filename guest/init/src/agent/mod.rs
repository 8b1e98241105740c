//! Runs the host's commands. This thread starts and reaps them all, and others carry their streams.

mod command;
mod devices;
mod oom;
mod streams;
mod vsock;

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, Rlimit, setrlimit};
use turnstile_init::protocol::{self, CONTROL_PORT, HOST_LIMIT, Order, VERSION};

use crate::children::Exit;
use crate::sys::Signals;
use crate::{best_effort, children};
use command::HostCommand;

/// As systemd allows. Each process costs the agent up to nine.
const MAX_OPEN_FILES: u64 = 1 << 19;

/// Keeps a error_text, which may quote what the host sent, within the protocol's limit.
const MAX_ERROR_BYTES: usize = 1024;

struct Agent {
    control: File,
    child_signals: Signals,
    processes: Vec<HostCommand>,
    kill_timeout: Duration,
}

/// Returns once the host has asked for the end, and every other process has gone.
pub fn serve(kill_timeout: Duration) -> Result<()> {
    // Unlike the kernel's `(none)`, this name resolves in any root.
    rustix::system::sethostname(b"localhost")?;
    setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) },
    )?;
    let control = vsock::connect(CONTROL_PORT)
        .context("cannot reach the host; the kernel needs CONFIG_VIRTIO_VSOCKETS")?;
    protocol::send(&control, &VERSION)?;
    let child_signals = Signals::catch(&[libc::SIGCHLD])?;
    let mut agent = Agent { control, child_signals, processes: Vec::new(), kill_timeout };
    let outcome = agent.run();
    agent.end_all();
    outcome
}

fn error_text(error: &anyhow::Error) -> String {
    let mut reason = format!("{error:#}");
    reason.truncate(reason.floor_char_boundary(MAX_ERROR_BYTES));
    reason
}

impl Agent {
    fn run(&mut self) -> Result<()> {
        loop {
            let mut sources: Vec<_> = self.processes.iter().map(HostCommand::requests).collect();
            sources.push(PollFd::new(&self.control, PollFlags::IN));
            sources.push(PollFd::new(&self.child_signals, PollFlags::IN));
            retry_on_intr(|| poll(&mut sources, None))?;
            let ready: Vec<_> = sources.iter().map(|source| !source.revents().is_empty()).collect();
            let [ref asked @ .., has_order, has_ended] = ready[..] else { continue };

            let mut asked = asked.iter();
            // One that the host has let go of runs on, as an orphan does.
            self.processes
                .retain(|process| asked.next() != Some(&true) || process.serve_request().is_ok());
            if has_ended {
                self.child_signals.next()?;
                self.reap();
            }
            if has_order {
                match protocol::receive(&self.control, HOST_LIMIT).context("lost the host")? {
                    Order::Run(port) => {
                        self.processes.extend(best_effort(HostCommand::start(port)).flatten());
                    }
                    Order::Tend(port) => drop(best_effort(devices::start(port))),
                    Order::ShutDown => return Ok(()),
                }
            }
        }
    }

    fn reap(&mut self) {
        let mut main_has_ended = false;
        for exit in children::reap() {
            main_has_ended |= self.report(&exit);
        }
        if main_has_ended {
            self.end_all();
        }
    }

    fn end_all(&mut self) {
        let on_terminals = self.processes.iter().filter(|process| process.has_terminal);
        let on_terminals: Vec<_> = on_terminals.map(|process| process.pid).collect();
        children::end_all(self.kill_timeout, &on_terminals, |exit| _ = self.report(&exit));
    }

    /// Returns whether it was a main process.
    fn report(&mut self, exit: &Exit) -> bool {
        let ended = self.processes.extract_if(.., |process| process.pid == exit.pid).next();
        ended.is_some_and(|process| {
            process.report_end(exit);
            process.is_main
        })
    }
}
