//! What watches the host during a trial. Each sees all of it, so that every stack is counted alike.

mod cpu;
pub mod ftrace;
pub mod perf;
pub mod rules;
mod tracepoints;

use anyhow::Result;

pub use cpu::STATES;
use perf::Perf;
pub use tracepoints::{EPT_VIOLATION, REASONS};
use tracepoints::{Exits, Tracepoint};

use crate::experiments::file_io::Profile;
use crate::results::{Counts, Measurement, Results};

/// Those that this host allows.
pub struct Probes {
    exits: Option<Exits>,
    system_calls: Option<Tracepoint>,
    pub perf: Option<Perf>,
}

pub struct Watch<'a> {
    probes: &'a mut Probes,
    cpu: cpu::Reading,
}

/// Of the whole host, while it was watched.
#[derive(Default)]
pub struct Seen {
    pub elapsed_ms: u64,
    /// By state.
    pub cpu_ms: Counts,
    /// By reason.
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
        let perf = is_wanted.then(|| keep(results, "profiles", Perf::find())).flatten();
        results.versions.extend(perf.iter().map(|perf| ("perf".into(), perf.version.clone())));
        Self { exits, system_calls, perf }
    }

    pub fn start(&mut self) -> Result<Watch<'_>> {
        self.exits.iter_mut().try_for_each(Exits::start)?;
        self.system_calls.iter_mut().try_for_each(Tracepoint::start)?;
        Ok(Watch { probes: self, cpu: cpu::Reading::now()? })
    }
}

impl Watch<'_> {
    pub fn stop(self) -> Result<Seen> {
        let (elapsed_ms, cpu_ms) = cpu::Reading::now()?.since(&self.cpu);
        let system_calls = self.probes.system_calls.as_mut().map(Tracepoint::stop).transpose()?;
        let exits = self.probes.exits.as_mut().map(Exits::stop).transpose()?;
        Ok(Seen { elapsed_ms, cpu_ms, exits, system_calls })
    }
}

impl Seen {
    /// No number if they were not counted.
    pub fn exits_for(&self, reason: &str) -> f64 {
        self.exits.as_ref().and_then(|it| it.get(reason)).map_or(f64::NAN, |it| *it as f64)
    }

    pub fn add_to(&self, measurement: &mut Measurement) {
        measurement.counts.insert("elapsed ms".into(), self.elapsed_ms);
        measurement.counts.extend(self.system_calls.map(|it| ("system calls".into(), it)));
        measurement.add_counts("CPU ms", &self.cpu_ms);
        self.exits.iter().for_each(|it| measurement.add_counts("exits", it));
    }
}
