//! One sandbox, from its start to its end.

use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::program::output_of;
use crate::session::Session;
use crate::trial::{NO_START, Skip};

pub(super) const UP: &str = "@@up";
pub(super) const END: &str = "@@end";

const OLD_GVISOR: &str = "this runsc takes every network namespace of so new a kernel for the host's, \
                          and refuses it";

/// One that has yet to start.
pub struct Ready {
    pub command: Command,
    has_console: bool,
    clean_up: Vec<Command>,
}

/// Dropping it ends it, and removes what it would leave.
pub struct Sandbox<'a> {
    session: Session<'a>,
    clean_up: CleanUp,
}

/// They fail if there is nothing to remove.
struct CleanUp(Vec<Command>);

impl Ready {
    pub(super) fn new(command: Command, has_console: bool, clean_up: Vec<Command>) -> Self {
        Self { command, has_console, clean_up }
    }

    /// Returns once its script is running.
    pub fn start(self, patience: Duration, stop: BorrowedFd<'_>) -> Result<Sandbox<'_>> {
        let start = if self.has_console { Session::start_console } else { Session::start };
        let session = start(self.command, patience, stop).context(NO_START)?;
        let mut sandbox = Sandbox { session, clean_up: CleanUp(self.clean_up) };
        match sandbox.wait_for(UP) {
            Ok(_) => Ok(sandbox),
            Err(error) if error.to_string().contains("in root network namespace") => {
                Err(Skip(OLD_GVISOR.into()).into())
            }
            Err(error) => Err(error.context(NO_START)),
        }
    }
}

impl Sandbox<'_> {
    pub fn send(&mut self, line: &str) {
        self.session.send(line);
    }

    /// Returns what comes before `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        self.session.wait_for_unless(text, Some(END))
    }

    /// For a script that ends once it has read a line.
    pub fn stop(mut self) -> Result<()> {
        self.send("");
        self.finish().map(drop)
    }

    /// Waits for the script to succeed and for the sandbox to exit. Returns the rest of the output.
    pub fn finish(mut self) -> Result<String> {
        let output = self.session.wait_for(END)?;
        let status = self.session.wait_for("\n")?;
        ensure!(status.trim() == "0", self.session.explain("its script has failed"));
        self.session.finish()?;
        self.clean_up.0.clear();
        Ok(output)
    }
}

impl Drop for CleanUp {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|command| drop(output_of(command)));
    }
}
