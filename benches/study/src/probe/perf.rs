//! Samples with their kernel call stacks, from `perf` on the host or in a guest.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use perf_event::Builder;
use perf_event::events::Hardware;
use turnstile_harness::process::{Input, Limits, Process};
use turnstile_harness::program::{find, version_of};

/// perf starts with its event off, and takes `enable` and `stop` on its control descriptor.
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

impl Perf {
    pub fn find() -> Result<Self> {
        let program = find("perf")?;
        let has_counters = Builder::new(Hardware::CPU_CYCLES).sample_frequency(99).build().is_ok();
        let is_real = has_counters && !turnstile_emulator::is_emulated_host();
        let event = if is_real { "cycles" } else { "cpu-clock" };
        Ok(Self { version: format!("{}, on {event}", version_of(&program)?), program, event })
    }

    /// Samples the host during `work`, and returns what `perf script` then prints.
    pub fn record(
        &self,
        dir: &Path,
        limits: Limits<'_>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<String> {
        let start = |words: &str| {
            let mut command = Command::new(&self.program);
            command.args(words.split(' ')).current_dir(dir);
            Process::start(command, Input::pipe()?, limits)
        };
        let mut recorder =
            start(&format!("{RECORD} -e {} --control fd:0,1 -o perf.data", self.event))?;
        recorder.send("enable");
        recorder.wait_for("ack\n")?;
        work()?;
        recorder.send("stop");
        recorder.finish()?;
        start(&format!("{SCRIPT} -i perf.data"))?.finish()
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
