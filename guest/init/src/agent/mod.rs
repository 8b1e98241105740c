//! Runs the host's commands. This thread starts and reaps them all, and others carry their streams.

mod command;
mod control;
mod devices;
mod oom;
mod output;
mod restore;
mod streams;
mod terminate;
mod vsock;

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Resource, Rlimit, setrlimit};
use turnstile_init::protocol::Order;
use turnstile_init::setup::{ImageDefaults, Setup};
use turnstile_init::signals::SignalFd;

use crate::children::{self, Exit};
use crate::console::best_effort;
use crate::host_clock::HostClock;
use crate::network::Interfaces;
use command::{HostCommand, MAX_OPEN_FILES};
use control::Control;
use restore::Identity;

struct Agent {
    control: Control,
    child_signals: SignalFd,
    commands: Vec<HostCommand>,
    /// The commands on terminals that the host has let go of.
    orphans_on_terminals: Vec<Pid>,
    kill_timeout: Duration,
    /// When every process had SIGTERM, if it has. Many take a second one as the order to hurry.
    all_terminated_at: Option<Instant>,
    image: Option<ImageDefaults>,
    identity: Identity,
    /// Why the guest is unfit to run commands since its last restore.
    restore_error: Option<anyhow::Error>,
}

/// Returns once the host has asked for the end, and every other process has gone.
pub fn serve(setup: &Setup, clock: Option<HostClock>, interfaces: Interfaces) -> Result<()> {
    // Unlike the kernel's `(none)`, this name resolves in any root.
    rustix::system::sethostname(b"localhost")?;
    setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) },
    )?;
    let mut agent = Agent {
        identity: Identity::new(clock, interfaces)?,
        control: Control::connect()?,
        child_signals: SignalFd::catch(&[libc::SIGCHLD])?,
        commands: Vec::new(),
        orphans_on_terminals: Vec::new(),
        kill_timeout: setup.kill_timeout(),
        all_terminated_at: None,
        image: setup.image.clone(),
        restore_error: None,
    };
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
                if have_requests[index] && self.commands[index].serve_request().is_err() {
                    self.orphan(index);
                }
            }
            if has_ended {
                self.child_signals.next()?;
                self.reap();
            }
            if has_order {
                match self.control.next_order()? {
                    Some(Order::Run(port)) => self.start_command(port),
                    Some(Order::Device(port)) => {
                        best_effort(devices::start(port));
                    }
                    Some(Order::Restored(restored)) => {
                        self.restore_error = self.identity.renew(&restored).err();
                    }
                    Some(Order::ShutDown) => return Ok(()),
                    // The new host knows none of the commands.
                    None => {
                        while !self.commands.is_empty() {
                            self.orphan(0);
                        }
                    }
                }
            }
        }
    }

    fn start_command(&mut self, port: u32) {
        if let Some(error) = &self.restore_error {
            best_effort(HostCommand::refuse(port, error));
        } else if let Some(Some(command)) =
            best_effort(HostCommand::start(port, self.image.as_ref()))
        {
            self.commands.push(command);
        }
    }

    /// Lets a command run on without the host. It is then no main process any more.
    fn orphan(&mut self, index: usize) {
        let command = self.commands.remove(index);
        if command.has_terminal {
            self.orphans_on_terminals.push(command.pid);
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
        let mut on_terminals: Vec<_> = on_terminals.map(|command| command.pid).collect();
        on_terminals.append(&mut self.orphans_on_terminals);
        let since = self.all_terminated_at.take().unwrap_or_else(|| {
            children::signal(children::EVERY_PROCESS, libc::SIGTERM);
            Instant::now()
        });
        children::finish_all(since, self.kill_timeout, &on_terminals, |exit| {
            _ = self.report(&exit)
        });
    }

    /// Tells the host of a command's end. Returns whether it was a main process.
    fn report(&mut self, exit: &Exit) -> bool {
        self.orphans_on_terminals.retain(|pid| *pid != exit.pid);
        let Some(index) = self.commands.iter().position(|command| command.pid == exit.pid) else {
            return false;
        };
        let command = self.commands.remove(index);
        command.report_end(exit);
        if command.is_main {
            self.all_terminated_at = self.all_terminated_at.or(command.terminated_at);
        }
        command.is_main
    }
}
