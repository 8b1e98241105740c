//! Samples with their kernel call stacks, from `perf` on the host or in a guest.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use perf_event::Builder;
use perf_event::events::Hardware;

use crate::program::{find, version_of};
use crate::session::Session;

/// It starts with its event off, and takes `enable` and `stop` on its control descriptor.
const RECORD: &str = "record -q -a -g --kernel-callchains -F 499 -D -1 -B -N --no-bpf-event";
const SCRIPT: &str = "script -F comm,ip,sym";

pub const ENABLE_IN_GUEST: &str = "echo enable > /dev/shm/control; read -r _ < /dev/shm/ack";
pub const STOP_IN_GUEST: &str = "echo stop > /dev/shm/control";

#[derive(Clone)]
pub struct Perf {
    program: PathBuf,
    event: &'static str,
    pub version: String,
}

pub struct Recording<'a> {
    recorder: Session<'a>,
    reader: Command,
    patience: Duration,
    stop: BorrowedFd<'a>,
}

impl Perf {
    pub fn find() -> Result<Self> {
        let program = find("perf")?;
        let has_counters = Builder::new(Hardware::CPU_CYCLES).sample_frequency(99).build().is_ok();
        let is_real = has_counters && !turnstile_emulator::is_emulated_host();
        let event = if is_real { "cycles" } else { "cpu-clock" };
        Ok(Self { version: format!("{}, on {event}", version_of(&program)?), program, event })
    }

    /// Returns once it is sampling.
    pub fn record<'a>(
        &self,
        dir: &Path,
        patience: Duration,
        stop: BorrowedFd<'a>,
    ) -> Result<Recording<'a>> {
        let [mut recorder, mut reader] = [RECORD, SCRIPT].map(|words| {
            let mut command = Command::new(&self.program);
            command.args(words.split(' ')).current_dir(dir);
            command
        });
        recorder.args(["-e", self.event, "--control", "fd:0,1", "-o", "perf.data"]);
        reader.args(["-i", "perf.data"]);
        let mut recorder = Session::start(recorder, patience, stop)?;
        recorder.send("enable");
        recorder.wait_for("ack\n")?;
        Ok(Recording { recorder, reader, patience, stop })
    }

    /// Wraps `script`, for a guest that has the host's files at `/host`. The samples follow its output.
    pub fn in_guest(&self, script: &str) -> String {
        let perf = format!("chroot /host '{}'", self.program.display());
        format!(
            "for dir in dev proc sys; do mount --rbind /$dir /host/$dir; done
             mkfifo /dev/shm/control /dev/shm/ack
             {perf} {RECORD} -e cpu-clock --control fifo:/dev/shm/control,/dev/shm/ack -o /dev/shm/data || kill $$ &
             {script}; wait; {perf} {SCRIPT} -i /dev/shm/data"
        )
    }
}

impl Recording<'_> {
    /// Returns the samples, as `perf script` prints them.
    pub fn stop(mut self) -> Result<String> {
        self.recorder.send("stop");
        self.recorder.finish()?;
        Session::start(self.reader, self.patience, self.stop)?.finish()
    }
}
