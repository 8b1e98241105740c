//! Many sandboxes that start at one moment.

use std::sync::Barrier;
use std::time::Instant;
use std::{fmt, panic, thread};

use anyhow::{Result, ensure};

use crate::experiments::Case;
use crate::host::available_mib;
use crate::network::{Link, Namespace};
use crate::results::Measurement;
use crate::settings::{Settings, Size};
use crate::stack::{Stack, Task};
use crate::summary::{mean, p99};
use crate::trial::{Skip, Trial};

pub const MEAN: &str = "mean, s";
pub const P99: &str = "p99, s";
pub const MEMORY: &str = "memory a sandbox, MiB";
pub const USUAL_MIB: u64 = 512;

/// More than a sandbox touches to start, unless a device has all of its memory pinned.
const TOUCHED_MIB: u64 = 256;

#[derive(Clone, Copy, PartialEq)]
pub struct Crowd {
    pub count: u16,
    pub memory_mib: u64,
}

pub struct Timed {
    /// For each, from the common start.
    seconds: Vec<Option<f64>>,
    taken_mib: f64,
}

/// By count, and then by memory at one count.
pub fn sweeps(size: Size) -> [Vec<Crowd>; 2] {
    let counts: &[u16] = size.of(&[1], &[2, 4], &[10, 50, 100, 200]);
    let memories: &[u64] = size.of(&[USUAL_MIB], &[USUAL_MIB, 1024], &[USUAL_MIB, 1024, 2048]);
    [
        counts.iter().map(|&count| Crowd { count, memory_mib: USUAL_MIB }).collect(),
        memories.iter().map(|&memory_mib| Crowd { count: counts[0], memory_mib }).collect(),
    ]
}

pub fn cases(settings: &Settings) -> Vec<Case> {
    let crowds = crate::settings::without_repeats(sweeps(settings.size).concat());
    let case = |crowd: Crowd| {
        let case = Case::new(crowd.to_string(), settings.rounds_or(3), move |trial| {
            let timed = crowd.run(trial, &Namespace::new()?, |_| "true".into())?;
            Ok(timed.measurement().with(MEMORY, timed.taken_mib / f64::from(crowd.count)))
        });
        if crowd.memory_mib == USUAL_MIB { case } else { case.only(Stack::has_sized_guest) }
    };
    crowds.into_iter().map(case).collect()
}

impl Crowd {
    /// Times each until its script is done. They then idle, as a teardown would slow the others.
    pub fn run(
        self,
        trial: &Trial<'_>,
        own_side: &Namespace,
        script: impl Fn(Option<&Link>) -> String,
    ) -> Result<Timed> {
        let has_device = *trial.stack() == Stack::Vfio;
        self.check_memory(has_device)?;
        let link = |it| (!has_device).then(|| Link::new(own_side, trial.stack(), it)).transpose();
        let links: Vec<_> = (0..self.count).map(link).collect::<Result<_>>()?;
        let prepare = |(link, number): (&Option<Link>, _)| {
            let task = Task::new(format!("{} && echo @@done && read -r _", script(link.as_ref())));
            trial.launcher.prepare(&Task {
                link: link.as_ref(),
                number,
                memory_mib: self.memory_mib,
                ..task
            })
        };
        let sandboxes: Vec<_> = links.iter().zip(0..).map(prepare).collect::<Result<_>>()?;

        let (patience, stop, before) = (trial.patience(), trial.stop, available_mib()?);
        let all = &Barrier::new(sandboxes.len() + 1);
        thread::scope(|scope| {
            // A sandbox lives only as long as the thread that has started it.
            let threads = sandboxes.into_iter().map(|ready| {
                scope.spawn(move || {
                    all.wait();
                    let done = ready.start(patience, stop).and_then(|mut sandbox| {
                        sandbox.wait_for("@@done").map(|_| (Instant::now(), sandbox))
                    });
                    (0..2).for_each(|_| _ = all.wait());
                    done.and_then(|(time, sandbox)| sandbox.stop().map(|()| time))
                })
            });
            let (threads, start) = (threads.collect::<Vec<_>>(), Instant::now());
            (0..2).for_each(|_| _ = all.wait());
            let after = available_mib();
            all.wait();
            let ends = threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)));
            let seconds =
                ends.map(|end| Ok(Some((end? - start).as_secs_f64()))).collect::<Result<_>>()?;
            Ok(Timed { seconds, taken_mib: (before - after?).max(0.0) })
        })
    }

    pub fn check_memory(self, is_pinned: bool) -> Result<()> {
        let needed =
            u64::from(self.count) * if is_pinned { self.memory_mib + 32 } else { TOUCHED_MIB };
        ensure!(
            needed as f64 <= available_mib()?,
            Skip(format!("it may take {needed} MiB of memory"))
        );
        Ok(())
    }
}

impl Timed {
    pub fn measurement(&self) -> Measurement {
        let slowest = p99(self.seconds.iter().flatten().copied().collect());
        Measurement::default()
            .with(MEAN, mean(self.seconds.iter().copied()).unwrap_or(f64::NAN))
            .with(P99, slowest.unwrap_or(f64::NAN))
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at once, {} MiB", self.count, self.memory_mib)
    }
}
