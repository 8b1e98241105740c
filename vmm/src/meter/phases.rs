//! The spans that a guest marks, so that a benchmark's counts leave its boot out.

use std::collections::VecDeque;
use std::sync::Mutex;

use turnstile_sys as sys;

use crate::arch::exit_reasons::IO;
use crate::stats::{Counts, Phase, Stats};

/// A guest that marks more phases has the oldest dropped.
const MAX_PHASES: usize = 32;

const END: u8 = 0;
const START: u8 = 1;

#[derive(Default)]
pub(super) struct Phases {
    /// Held through a snapshot, so a guest that marks without end keeps only its own vCPUs waiting.
    start: Mutex<Option<Stats>>,
    finished: Mutex<VecDeque<Phase>>,
}

impl Phases {
    /// Takes a byte that `vcpu` wrote as a mark, in an exit that `now` already holds.
    pub(super) fn mark(&self, mark: u8, vcpu: usize, now: impl FnOnce() -> Stats) {
        let mut start = sys::lock(&self.start);
        if mark == START {
            *start = Some(now());
        } else if mark == END
            && let Some(start) = start.take()
        {
            let mut end = now();
            leave_out_mark(&mut end, &start, vcpu);
            let stats = end.since(&start);
            let mut finished = sys::lock(&self.finished);
            let number = finished.back().map_or(0, |last| last.number + 1);
            finished.push_back(Phase { number, stats });
            if finished.len() > MAX_PHASES {
                finished.pop_front();
            }
        }
    }

    pub(super) fn finished(&self) -> Vec<Phase> {
        sys::lock(&self.finished).iter().cloned().collect()
    }
}

/// The exit that ends a phase is no more a part of it than the one that starts it.
fn leave_out_mark(stats: &mut Stats, start: &Stats, vcpu: usize) {
    let discount = |counts: Option<&mut Counts>, name: &str| {
        if let Some(count) = counts.and_then(|counts| counts.get_mut(name)) {
            *count = count.saturating_sub(1);
        }
    };
    let before = &start.vcpus[vcpu];
    let vcpu = &mut stats.vcpus[vcpu];
    discount(Some(&mut vcpu.exits.to_vmm), IO);
    if let (Some(samples), Some(before)) = (&mut vcpu.samples, &before.samples) {
        if samples.exits.get(IO) > before.exits.get(IO) {
            discount(Some(&mut samples.exits), IO);
        } else if samples.lost > before.lost {
            samples.lost -= 1;
        }
    }
    for name in ["exits", "io_exits"] {
        discount(vcpu.kvm.as_mut(), name);
        discount(stats.kvm.as_mut(), name);
    }
}
