//! One sandbox, from its start to its end.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use turnstile_harness::process::{Input, Limits, Process};

use super::containers::Removal;
use crate::results::Skip;

/// Begins the reason of a failure that no case is to blame for.
pub const NO_START: &str = "it did not start";

pub(super) const UP: &str = "@@up";
pub(super) const END: &str = "@@end";

const OLD_GVISOR: &str = "this runsc takes every network namespace of so new a kernel for the host's, \
                          and refuses it; a newer runsc does not";

/// A sandbox that has yet to start.
pub struct Ready {
    pub command: Command,
    pub(super) needs_terminal: bool,
    pub(super) removal: Vec<Command>,
}

/// Dropping this ends the sandbox, and removes what it would leave.
pub struct Sandbox<'a> {
    process: Process<'a>,
    removal: Removal,
}

impl Ready {
    /// Returns once the script is running.
    pub fn start(self, limits: Limits<'_>) -> Result<Sandbox<'_>> {
        let input = if self.needs_terminal { Input::terminal() } else { Input::pipe() };
        let process = Process::start(self.command, input?, limits).context(NO_START)?;
        let mut sandbox = Sandbox { process, removal: Removal(self.removal) };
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
        self.process.send(line);
    }

    /// Returns what comes before `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        self.process.wait_for_unless(text, Some(END))
    }

    /// Finishes a script that ends once it has read a line.
    pub fn stop(mut self) -> Result<()> {
        self.send("");
        self.finish().map(drop)
    }

    /// Waits for the script to succeed and for the sandbox to exit. Returns the rest of the output.
    pub fn finish(mut self) -> Result<String> {
        let output = self.process.wait_for(END)?;
        let status = self.process.wait_for("\n")?;
        ensure!(status.trim() == "0", self.process.explain("its script has failed"));
        self.process.finish()?;
        self.removal.0.clear();
        Ok(output)
    }
}
