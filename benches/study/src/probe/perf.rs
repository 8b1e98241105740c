//! Samples with their kernel call stacks, from `perf` on the host or in a guest.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use perf_event::Builder;
use perf_event::events::Hardware;
use turnstile_harness::process::{Input, Limits, Process};
use turnstile_harness::program::{find, version_of};

/// perf starts with its event off, and takes `enable` and `stop` on its control descriptor.
const RECORD: &str = "record -q -a -g --kernel-callchains -D -1 -B -N --no-bpf-event";
const SCRIPT: &str = "script -F comm,ip,sym";

pub const ENABLE_IN_GUEST: &str = "echo enable > /dev/shm/control; read -r _ < /dev/shm/ack";
pub const STOP_IN_GUEST: &str = "echo stop > /dev/shm/control";

/// A profile has about this many samples, unless its trial is longer than the paper's.
const SAMPLES: u128 = 4990;

#[derive(Clone)]
pub struct Perf {
    hertz: u128,
    program: PathBuf,
    event: &'static str,
    pub version: String,
}

impl Perf {
    pub fn find(trial: Duration) -> Result<Self> {
        let program = find("perf")?;
        let has_counters = Builder::new(Hardware::CPU_CYCLES).sample_frequency(99).build().is_ok();
        let is_real = has_counters && !turnstile_emulator::is_emulated_host();
        let event = if is_real { "cycles" } else { "cpu-clock" };
        let hertz = (1000 * SAMPLES / trial.as_millis()).clamp(499, 9999);
        let version = format!("{}, on {event} at {hertz} Hz", version_of(&program)?);
        Ok(Self { hertz, program, event, version })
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
        let Self { hertz, event, .. } = self;
        let mut recorder =
            start(&format!("{RECORD} -F {hertz} -e {event} --control fd:0,1 -o perf.data"))?;
        recorder.send("enable");
        recorder.wait_for("ack\n")?;
        work()?;
        recorder.send("stop");
        recorder.finish()?;
        start(&format!("{SCRIPT} -i perf.data"))?.finish()
    }

    /// Wraps `script`, for a guest that has the host's files at `/host`. The samples follow its output.
    pub fn in_guest(&self, script: &str) -> String {
        let hertz = self.hertz;
        let perf = format!("chroot /host '{}'", self.program.display());
        format!(
            "for dir in dev proc sys; do mount --rbind /$dir /host/$dir; done
             mkfifo /dev/shm/control /dev/shm/ack
             {perf} {RECORD} -F {hertz} -e cpu-clock --control fifo:/dev/shm/control,/dev/shm/ack -o /dev/shm/data || kill $$ &
             {script}; wait; {perf} {SCRIPT} -i /dev/shm/data"
        )
    }
}
