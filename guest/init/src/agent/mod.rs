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
use turnstile_init::signals::SignalFd;

use crate::children::{self, Exit};
use crate::console::best_effort;
use command::{HostCommand, MAX_OPEN_FILES};

struct Agent {
    control: File,
    child_signals: SignalFd,
    commands: Vec<HostCommand>,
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
    let child_signals = SignalFd::catch(&[libc::SIGCHLD])?;
    let mut agent = Agent { control, child_signals, commands: Vec::new(), kill_timeout };
    let outcome = agent.run();
    agent.end_all();
    outcome
}

impl Agent {
    fn run(&mut self) -> Result<()> {
        loop {
            let mut sources: Vec<_> = self.commands.iter().map(HostCommand::requests).collect();
            sources.push(PollFd::new(&self.control, PollFlags::IN));
            sources.push(PollFd::new(&self.child_signals, PollFlags::IN));
            retry_on_intr(|| poll(&mut sources, None))?;
            let ready: Vec<_> = sources.iter().map(|source| !source.revents().is_empty()).collect();
            let [ref have_requests @ .., has_order, has_ended] = ready[..] else { continue };

            for index in (0..self.commands.len()).rev() {
                // A command whose connection the host has closed runs on, as an orphan does.
                if have_requests[index] && self.commands[index].serve_request().is_err() {
                    self.commands.remove(index);
                }
            }
            if has_ended {
                self.child_signals.next()?;
                self.reap();
            }
            if has_order {
                match protocol::receive(&self.control, HOST_LIMIT).context("lost the host")? {
                    Order::Run(port) => {
                        if let Some(Some(command)) = best_effort(HostCommand::start(port)) {
                            self.commands.push(command);
                        }
                    }
                    Order::Device(port) => {
                        best_effort(devices::start(port));
                    }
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
        let on_terminals = self.commands.iter().filter(|command| command.has_terminal);
        let on_terminals: Vec<_> = on_terminals.map(|command| command.pid).collect();
        children::end_all(self.kill_timeout, &on_terminals, |exit| _ = self.report(&exit));
    }

    /// Tells the host of a command's end. Returns whether it was a main process.
    fn report(&mut self, exit: &Exit) -> bool {
        let Some(index) = self.commands.iter().position(|command| command.pid == exit.pid) else {
            return false;
        };
        let command = self.commands.remove(index);
        command.report_end(exit);
        command.is_main
    }
}
