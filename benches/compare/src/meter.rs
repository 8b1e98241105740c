//! The host's counters, read at the marks of a Linux guest.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use turnstile_harness::host::first_cpu_busy_time;
use turnstile_harness::vmm::Machine;

use crate::bench::Bench;
use crate::clock::Clock;
use crate::experiment::Trial;
use crate::kvm_statistics::Counts;
use crate::marks::Marks;
use crate::metric::{EXITS, IDLE, Metric, Readings};
use crate::profile::{Sample, Sampler};
use crate::scheduling;
use crate::vm::Vm;

pub const USER_EXITS: Metric = Metric::cost("To user space");
pub const EPT_VIOLATIONS: Metric = Metric::cost("EPT violations in all");

/// What the last trial and the set-up have left for the background is done by then.
const SETTLE: Duration = Duration::from_millis(50);

pub struct Meter<'a> {
    bench: &'a Bench,
    marks: Marks,
    sampler: Option<Sampler>,
}

/// What happened on the host up to a mark.
pub struct Span {
    pub time: Duration,
    busy: Option<Duration>,
    counts: Option<Counts>,
    samples: Vec<Sample>,
}

/// The counters at one moment.
pub struct Snapshot {
    at: Instant,
    /// Only the instruction clock needs this.
    busy: Option<Duration>,
    counts: Counts,
}

impl<'a> Meter<'a> {
    pub fn new(bench: &'a Bench) -> Result<Self> {
        if bench.clock == Clock::Instructions {
            // The guest shares the one CPU, so it stands still at a mark while the counters are read.
            scheduling::run_first()?;
        }
        let sampler = if bench.profiler.is_some() { Some(Sampler::open()?) } else { None };
        Ok(Self { bench, marks: Marks::open()?, sampler })
    }

    /// Starts a VM, and measures from there to its first mark.
    pub fn boot(&mut self, trial: Trial<'_>, machine: &Machine) -> Result<(Vm, Span)> {
        let before = self.start()?;
        let mut vm = Vm::boot(trial, machine)?;
        let span = self.until_mark(&mut vm, &before)?;
        Ok((vm, span))
    }

    /// Begins a span in which a VM or a container is started.
    pub fn start(&mut self) -> Result<Snapshot> {
        thread::sleep(SETTLE);
        let before = self.snapshot(None)?;
        self.start_sampling()?;
        Ok(before)
    }

    /// Measures between the guest's next two marks.
    pub fn window(&mut self, vm: &mut Vm) -> Result<Span> {
        self.marks.wait(vm)?;
        let before = self.snapshot(Some(vm))?;
        self.start_sampling()?;
        self.until_mark(vm, &before)
    }

    fn start_sampling(&mut self) -> Result<()> {
        self.sampler.as_mut().map_or(Ok(()), Sampler::start)
    }

    fn until_mark(&mut self, vm: &mut Vm, before: &Snapshot) -> Result<Span> {
        self.marks.wait(vm)?;
        self.stop(before, Some(vm))
    }

    /// Ends the span that began `before`. It has counts of exits if it has a `vm`.
    pub fn stop(&mut self, before: &Snapshot, vm: Option<&Vm>) -> Result<Span> {
        let after = self.snapshot(vm)?;
        Ok(Span {
            time: after.at - before.at,
            busy: after.busy.zip(before.busy).map(|(after, before)| after - before),
            counts: if self.bench.kvm.is_ok() && vm.is_some() {
                Some(after.counts.since(before.counts))
            } else {
                None
            },
            samples: self.sampler.as_mut().map_or(Ok(Vec::new()), Sampler::stop)?,
        })
    }

    fn snapshot(&self, vm: Option<&Vm>) -> Result<Snapshot> {
        let mut snapshot = Snapshot { at: Instant::now(), busy: None, counts: Counts::default() };
        if let (Ok(kvm), Some(vm)) = (&self.bench.kvm, vm) {
            snapshot.counts = kvm.counts(vm.pid())?;
        }
        if self.bench.clock == Clock::Instructions {
            snapshot.busy = Some(first_cpu_busy_time()?);
        }
        Ok(snapshot)
    }
}

impl Span {
    /// The counts for each of so many `units`, as far as the host has them.
    pub fn readings(&self, units: f64) -> Readings {
        let mut readings = Vec::new();
        if let Some(counts) = self.counts {
            readings.push((EXITS, counts.exits as f64 / units));
            readings.push((USER_EXITS, counts.user_exits as f64 / units));
            readings.push((EPT_VIOLATIONS, counts.ept_violations as f64));
        }
        if self.busy.is_some() {
            readings.push((IDLE, 100.0 * self.idle_share()));
        }
        readings
    }

    /// Takes from a `time` of this span the share in which the instruction clock counted nothing.
    pub fn less_idle(&self, time: f64) -> f64 {
        time * (1.0 - self.idle_share())
    }

    fn idle_share(&self) -> f64 {
        let Some(busy) = self.busy else { return 0.0 };
        let share = self.time.saturating_sub(busy).div_duration_f64(self.time);
        // The two times are read a moment apart, so less than a thousandth means nothing.
        (share * 1000.0).floor() / 1000.0
    }

    /// Prints the profile, if one was asked for. The VM must still be running.
    pub fn print_profile(&self, trial: Trial<'_>, load: &str) {
        if let Some(profiler) = &trial.bench.profiler {
            let tables = profiler.tables(&self.samples);
            println!("### Profile of `{load}` on {}\n\n{tables}", trial.contender.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_is_shown_and_not_counted_as_instructions() {
        let span = |busy_micros| Span {
            time: Duration::from_millis(100),
            busy: Some(Duration::from_micros(busy_micros)),
            counts: None,
            samples: Vec::new(),
        };
        assert_eq!(span(25_000).readings(1.0), [(IDLE, 75.0)]);
        assert_eq!(span(25_000).less_idle(80.0), 20.0);
        assert_eq!(span(99_950).less_idle(80.0), 80.0);
        assert_eq!(span(100_050).less_idle(80.0), 80.0);
    }
}
