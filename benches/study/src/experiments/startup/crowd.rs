//! Many sandboxes that start at one moment.

use std::sync::Barrier;
use std::time::Instant;
use std::{fmt, panic, thread};

use anyhow::{Result, ensure};
use itertools::Itertools;
use turnstile_harness::host::{available_mib, held_mib};
use turnstile_harness::stats::{mean, p99};

use crate::experiment::Case;
use crate::network::{Link, Namespace};
use crate::results::{Measurement, Skip};
use crate::sandbox::{Ready, Task};
use crate::settings::Settings;
use crate::stack::Stack;
use crate::trial::Trial;

pub const MEAN: &str = "mean, s";
pub const P99: &str = "p99, s";
pub const MEMORY: &str = "memory a sandbox, MiB";
pub const DEFAULT_MIB: u64 = 512;

/// More than a sandbox touches to start, unless a device has all of its memory pinned.
const TOUCHED_MIB: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Crowd {
    pub count: u16,
    pub memory_mib: u64,
}

fn counts(settings: &Settings) -> &[u16] {
    if settings.crowds.is_empty() {
        settings.size.of(&[1], &[2, 4], &[10, 50, 100, 200])
    } else {
        &settings.crowds
    }
}

pub fn largest(settings: &Settings) -> Crowd {
    Crowd { count: counts(settings).last().copied().unwrap_or(1), memory_mib: DEFAULT_MIB }
}

/// The crowds of rising count, and those of rising memory at one count.
pub fn sweeps(settings: &Settings) -> [Vec<Crowd>; 2] {
    let size = settings.size;
    let counts = counts(settings);
    let memories: &[u64] =
        size.of(&[DEFAULT_MIB], &[DEFAULT_MIB, 1024], &[DEFAULT_MIB, 1024, 2048]);
    [
        counts.iter().map(|&count| Crowd { count, memory_mib: DEFAULT_MIB }).collect(),
        memories.iter().map(|&memory_mib| Crowd { count: counts[0], memory_mib }).collect(),
    ]
}

pub fn cases(settings: &Settings) -> Vec<Case> {
    let case = |crowd: Crowd| {
        let case = Case::new(crowd, settings.rounds_or(3), move |trial| {
            // The stack `vfio` starts with a function in place of a software network.
            let own_side =
                if *trial.stack() == Stack::Vfio { None } else { Some(trial.own_side()?) };
            let (measurement, taken_mib) =
                crowd.run(trial, own_side.as_ref(), |_| "true".into())?;
            Ok(measurement.with(MEMORY, taken_mib / f64::from(crowd.count)))
        });
        if crowd.memory_mib == DEFAULT_MIB { case } else { case.only(Stack::is_vm) }
    };
    sweeps(settings).into_iter().flatten().unique().map(case).collect()
}

impl Crowd {
    /// Times each sandbox until its script is done, after which it idles: a teardown would slow the
    /// others. Also returns the MiB that all have taken of the host.
    pub fn run(
        self,
        trial: &Trial<'_>,
        own_side: Option<&Namespace>,
        script: impl Fn(Option<&Link>) -> String,
    ) -> Result<(Measurement, f64)> {
        self.check_memory(*trial.stack() == Stack::Vfio)?;
        let mut links = Vec::new();
        let mut sandboxes = Vec::new();
        for number in 0..self.count {
            let link =
                if let Some(side) = own_side { Some(trial.link_to(side, number)?) } else { None };
            let task = Task::new(format!("{} && echo @@done && read -r _", script(link.as_ref())));
            let task = Task { link: link.as_ref(), number, memory_mib: self.memory_mib, ..task };
            sandboxes.push(trial.prepare(&task)?);
            links.push(link);
        }

        let limits = trial.limits;
        let before = held_mib()?;
        let [started, done, measured] = &[(); 3].map(|()| Barrier::new(sandboxes.len() + 1));
        // A sandbox lives only as long as the thread that has started it.
        let run = |ready: Ready| {
            started.wait();
            let outcome = ready.start(limits).and_then(|mut sandbox| {
                sandbox.wait_for("@@done")?;
                Ok((Instant::now(), sandbox))
            });
            done.wait();
            measured.wait();
            let (end, sandbox) = outcome?;
            sandbox.stop().map(|()| end)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = sandboxes.into_iter().map(|it| scope.spawn(|| run(it))).collect();
            let start = Instant::now();
            started.wait();
            done.wait();
            let after = held_mib();
            measured.wait();
            let mut seconds = Vec::new();
            for thread in threads {
                let end = thread.join().unwrap_or_else(|it| panic::resume_unwind(it))?;
                seconds.push((end - start).as_secs_f64());
            }
            let measurement = Measurement::default()
                .with(MEAN, mean(seconds.clone()).unwrap_or(f64::NAN))
                .with(P99, p99(seconds).unwrap_or(f64::NAN));
            Ok((measurement, after? - before))
        })
    }

    pub fn needed_mib(self, is_pinned: bool) -> u64 {
        u64::from(self.count) * if is_pinned { self.memory_mib + 32 } else { TOUCHED_MIB }
    }

    pub fn check_memory(self, is_pinned: bool) -> Result<()> {
        let needed = self.needed_mib(is_pinned);
        ensure!(
            needed as f64 <= available_mib()?,
            Skip(format!("it may take {needed} MiB of memory"))
        );
        Ok(())
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at once, {} MiB", self.count, self.memory_mib)
    }
}
