//! Starts processes at one moment. Spawned one by one, the last would wait for the first to boot.

use std::io::{self, PipeReader, PipeWriter};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use turnstile_harness::process::{Input, Limits, Process};

pub struct Gate(PipeReader, PipeWriter);

impl Gate {
    pub fn new() -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self(reader, writer))
    }

    /// Returns once a shell waits at the gate to become `command`.
    pub fn hold<'a>(
        &self,
        command: &Command,
        runtime_dir: &Path,
        limits: Limits<'a>,
    ) -> Result<Process<'a>> {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo held; read -r _; exec "$@""#, "sh"]);
        shell
            .arg(command.get_program())
            .args(command.get_args())
            .env("XDG_RUNTIME_DIR", runtime_dir);
        // The input ends when the gate opens, so the process gets no writer of that pipe.
        let input = Input { stdin: self.0.try_clone()?.into(), ..Input::pipe()? };
        let mut process = Process::start(shell, input, limits)?;
        process.wait_for("held\n")?;
        Ok(process)
    }

    pub fn open(self) -> Instant {
        let now = Instant::now();
        drop(self.1);
        now
    }
}
