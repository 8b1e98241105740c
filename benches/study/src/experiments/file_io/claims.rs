//! The paper's sections 5 and 6.

use turnstile_harness::stats::figure;

use super::figures::{CPU, EPT_VIOLATIONS, SYSTEM_CALLS, part, share};
use crate::claim::{Claim, Finding, exceeds, is_above, is_less, is_more, times};
use crate::experiments::fio::BANDWIDTH;
use crate::probe::rules::{CATEGORIES, FILE_SYSTEM, HANDLING_EPT};
use crate::settings::file_io::Operation::{self, Randread, Read, Write};
use crate::settings::file_io::{Cell, Side};
use crate::stack::Stack::{self, Gvisor, Runc};
use crate::summary::Summary;

const BOTH: &[Operation] = &[Read, Write];

pub const ALL: [Claim; 16] = [
    Claim::of_times(
        "Firecracker reads sequentially at least as fast as runc",
        "1.04× runc",
        |run| run.speed_against([run.firecracker(), &Runc], &[Read], |it| !is_less(it)),
    ),
    Claim::of_times("Firecracker writes sequentially faster than runc", "1.21× runc", |run| {
        run.speed_against([run.firecracker(), &Runc], &[Write], is_more)
    }),
    Claim::of_times(
        "gVisor is slower than Firecracker, sequentially",
        "0.29× Firecracker",
        |run| run.speed_against([&Gvisor, run.firecracker()], BOTH, is_less),
    ),
    Claim::of_times("Kata is the slowest of the three, sequentially", "0.14× Firecracker", |run| {
        let [kata, gvisor, firecracker] = run.trio(BOTH, BANDWIDTH)?;
        times(kata / firecracker, run.firecracker(), |_| is_above(gvisor.min(firecracker), kata))
    }),
    Claim::of_times("gVisor reads faster with larger blocks", "4,058 MB/s at 1 MB", |run| {
        let (small, large) = run.ends(&Gvisor, BANDWIDTH)?;
        Some((format!("{} to {} MB/s", figure(small), figure(large)), is_above(large, small)))
    }),
    Claim::of_times("Kata uses the most CPU of the three", "143.7% against 112.8%", |run| {
        let [kata, gvisor, firecracker] = run.trio(BOTH, CPU)?;
        exceeds(kata, gvisor.max(firecracker), "%")
    }),
    Claim::of_times(
        "Firecracker's reads spend most of their CPU time in the guest",
        "87.6% in the guest",
        |run| {
            let [all, guest] =
                [CPU, &part(CPU, "guest")].map(|it| run.over(run.firecracker(), &[Read], it));
            exceeds(guest?, all? - guest?, "%")
        },
    ),
    Claim::of_times("runc has the fastest random reads", "2,458 MB/s", |run| {
        let best = run.trio(&[Randread], BANDWIDTH)?.into_iter().reduce(f64::max)?;
        exceeds(run.over(&Runc, &[Randread], BANDWIDTH)?, best, " MB/s")
    }),
    Claim::of_times(
        "Random reads wait longer for I/O than sequential ones, under runc",
        "54.0% against 7.4%",
        |run| {
            let [random, sequential] =
                [Randread, Read].map(|it| run.over(&Runc, &[it], &part(CPU, "iowait")));
            exceeds(random?, sequential?, "%")
        },
    ),
    Claim::of_times(
        "Handling EPT is the largest part of each of Kata's profiles",
        "over 26.8%",
        |run| run.least_share(run.kata(), BOTH, HANDLING_EPT),
    ),
    Claim::of_times(
        "Handling EPT is the largest part of Firecracker's writes",
        "over 38.5%",
        |run| run.least_share(run.firecracker(), &[Write], HANDLING_EPT),
    ),
    Claim::of_times(
        "File-system processing is the largest part of Firecracker's reads",
        "over 41.3%",
        |run| run.least_share(run.firecracker(), &[Read], FILE_SYSTEM),
    ),
    Claim::of_counts("Kata's writes cause more EPT work than its reads", "In words", |run| {
        run.writes_against_reads(run.kata())
    }),
    Claim::of_counts(
        "Firecracker's writes cause more EPT work than its reads",
        "In words",
        |run| run.writes_against_reads(run.firecracker()),
    ),
    Claim::of_counts(
        "gVisor makes more system calls with small blocks than with large",
        "In words",
        |run| {
            let (small, large) = run.ends(&Gvisor, SYSTEM_CALLS)?;
            exceeds(small, large, " a MiB")
        },
    ),
    Claim::of_counts(
        "gVisor goes to the host more often than Firecracker, whose guest has a cache",
        "In words",
        |run| {
            let [gvisor, firecracker] =
                [&Gvisor, run.firecracker()].map(|it| run.over(it, BOTH, SYSTEM_CALLS));
            exceeds(gvisor?, firecracker?, " system calls a MiB")
        },
    ),
];

impl Summary<'_> {
    fn over(&self, stack: &Stack, operations: &[Operation], figure: &str) -> Option<f64> {
        self.mean(stack, &self.settings().file_io.buffered_cells(operations), figure)
    }

    fn speed_against(
        &self,
        stacks: [&Stack; 2],
        operations: &[Operation],
        holds: fn(f64) -> bool,
    ) -> Finding {
        let [one, base] = stacks.map(|it| self.over(it, operations, BANDWIDTH));
        times(one? / base?, stacks[1], holds)
    }

    /// The figure of Kata, gVisor and Firecracker.
    fn trio(&self, operations: &[Operation], figure: &str) -> Option<[f64; 3]> {
        let [kata, gvisor, firecracker] =
            [self.kata(), &Gvisor, self.firecracker()].map(|it| self.over(it, operations, figure));
        Some([kata?, gvisor?, firecracker?])
    }

    /// The figure for sequential reads of the smallest and of the largest blocks.
    fn ends(&self, stack: &Stack, figure: &str) -> Option<(f64, f64)> {
        let [small, .., large] = self.settings().file_io.buffered_cells(&[Read])[..] else {
            return None;
        };
        self.mean(stack, &[small], figure).zip(self.mean(stack, &[large], figure))
    }

    fn writes_against_reads(&self, stack: &Stack) -> Finding {
        let [writes, reads] = [Write, Read].map(|it| self.over(stack, &[it], EPT_VIOLATIONS));
        exceeds(writes?, reads?, " violations a MiB")
    }

    /// The claim holds if `category` is the largest in every profile.
    fn least_share(&self, stack: &Stack, operations: &[Operation], category: &str) -> Finding {
        let mut cells = self.settings().file_io.profiled_cells();
        cells.retain(|cell| operations.contains(&cell.operation));
        let share =
            |cell: Cell, it: &str| self.median(stack, &cell.profile(Side::Host), &share(it));
        let mut least = None::<f64>;
        let mut is_largest = true;
        for cell in cells {
            let own = share(cell, category)?;
            is_largest &= CATEGORIES.into_iter().all(|it| share(cell, it) <= Some(own));
            least = Some(least.map_or(own, |least| least.min(own)));
        }
        least.map(|least| (format!("at least {least:.1}%"), is_largest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Outcome, sample};

    #[test]
    fn a_verdict_follows_the_data_and_times_are_not_judged_under_emulation() {
        let verdict = |emulated, share| {
            let mut results = sample();
            results.host.emulated = emulated;
            if let Outcome::Measured(profile) = &mut results.trials[3].outcome {
                profile.add("handling EPT, %", share);
            }
            let summary = super::super::EXPERIMENT.summary(&results);
            assert_eq!(
                ALL[0].judge(&summary),
                ("Not measured".into(), "cannot be judged on this host")
            );
            let (found, verdict) = ALL[10].judge(&summary);
            format!("{found}: {verdict}")
        };
        assert_eq!(verdict(false, 50.0), "at least 50.0%: holds");
        assert_eq!(verdict(false, 0.0), "at least 0.0%: differs");
        assert_eq!(verdict(true, 50.0), "at least 50.0%: cannot be judged on this host");
    }
}
