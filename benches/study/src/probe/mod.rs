//! What watches the host during a trial. Each sees all of it, so that every stack is counted alike.

pub mod ftrace;
pub mod perf;
pub mod rules;
mod tracepoints;

use std::time::Instant;

use anyhow::Result;
use perf::Perf;
pub use tracepoints::{EPT_VIOLATION, REASONS};
use tracepoints::{Exits, Tracepoint};
use turnstile_harness::host::{CPU_STATES, CpuTimes};

use crate::results::{Counts, Measurement, Results};
use crate::settings::file_io::Profile;

/// The probes that this host allows.
pub struct Probes {
    exits: Option<Exits>,
    system_calls: Option<Tracepoint>,
    pub perf: Option<Perf>,
}

/// What the whole host did while it was watched.
#[derive(Default)]
pub struct ProbeResults {
    pub elapsed_ms: u64,
    /// The processors' time in each state.
    pub cpu_ms: Counts,
    /// The exits for each reason.
    pub exits: Option<Counts>,
    pub system_calls: Option<u64>,
}

impl Probes {
    /// Notes in `results` why any is missing.
    pub fn find(results: &mut Results) -> Self {
        fn keep<T>(results: &mut Results, name: &str, probe: Result<T>) -> Option<T> {
            probe.map_err(|error| results.note_unavailable(name, &error)).ok()
        }
        let exits = keep(results, "exits", Exits::open(results.host.virtualization == "vmx"));
        let system_calls = keep(results, "system calls", Tracepoint::system_calls());
        let settings = &results.settings;
        let is_wanted = settings.has("file-io") && settings.file_io.profile != Profile::None;
        let trial = settings.file_io.duration();
        let perf = if is_wanted { keep(results, "profiles", Perf::find(trial)) } else { None };
        if let Some(perf) = &perf {
            results.versions.insert("perf".into(), perf.version.clone());
        }
        Self { exits, system_calls, perf }
    }

    pub fn watch(&mut self, work: impl FnOnce() -> Result<()>) -> Result<ProbeResults> {
        if let Some(exits) = &mut self.exits {
            exits.start()?;
        }
        if let Some(calls) = &mut self.system_calls {
            calls.start()?;
        }
        let before = CpuTimes::now()?.busy_ms;
        let start = Instant::now();
        work()?;
        let after = CpuTimes::now()?.busy_ms;
        let mut seen = ProbeResults {
            elapsed_ms: start.elapsed().as_millis().try_into()?,
            ..ProbeResults::default()
        };
        if let Some(calls) = &mut self.system_calls {
            seen.system_calls = Some(calls.stop()?);
        }
        if let Some(exits) = &mut self.exits {
            seen.exits = Some(exits.stop()?);
        }
        for (index, state) in CPU_STATES.into_iter().enumerate() {
            seen.cpu_ms.insert(state.into(), after[index].saturating_sub(before[index]));
        }
        Ok(seen)
    }
}

impl ProbeResults {
    /// Returns NaN if exits were not counted.
    pub fn exits_for(&self, reason: &str) -> f64 {
        self.exits.as_ref().and_then(|it| it.get(reason)).map_or(f64::NAN, |it| *it as f64)
    }

    pub fn add_to(&self, measurement: &mut Measurement) {
        measurement.counts.insert("elapsed ms".into(), self.elapsed_ms);
        measurement.counts.extend(self.system_calls.map(|it| ("system calls".into(), it)));
        measurement.add_counts("CPU ms", &self.cpu_ms);
        if let Some(exits) = &self.exits {
            measurement.add_counts("exits", exits);
        }
    }
}
