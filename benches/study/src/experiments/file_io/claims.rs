//! The paper's sections 5 and 6.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::figures::{CPU, SYSTEM_CALLS, part, share};
use crate::claim::{Claim, Evidence, is_less, is_more};
use crate::experiments::fio::BANDWIDTH;
use crate::probe::rules::{CATEGORIES, FILE_SYSTEM, HANDLING_EPT};
use crate::rounds::Rounds;
use crate::settings::file_io::Operation::{self, Randread, Read, Write};
use crate::settings::file_io::{Cell, Side};
use crate::stack::Stack::{self, Gvisor, Runc};
use crate::summary::Summary;

/// The paper has 10. In much less, a guest never comes to work from its own cache.
const MIN_SECONDS_A_GIB: f64 = 8.0;

const BOTH: &[Operation] = &[Read, Write];

pub const ALL: [Claim; 16] = [
    Claim::of_times(
        "Firecracker reads sequentially at least as fast as runc",
        "1.04× runc",
        |run| {
            run.check_length()?;
            run.compare([run.firecracker(), &Runc], Read, BANDWIDTH, |it| !is_less(it))
        },
    ),
    Claim::of_times("Firecracker writes sequentially faster than runc", "1.21× runc", |run| {
        run.check_length()?;
        run.compare([run.firecracker(), &Runc], Write, BANDWIDTH, is_more)
    }),
    Claim::of_times(
        "gVisor is slower than Firecracker, sequentially",
        "0.29× Firecracker",
        |run| in_both(|it| run.compare([&Gvisor, run.firecracker()], it, BANDWIDTH, is_less)),
    ),
    Claim::of_times("Kata is the slowest of the three, sequentially", "0.14× Firecracker", |run| {
        in_both(|operation| {
            let [kata, gvisor, firecracker] = run.trio(operation, BANDWIDTH)?;
            Ok(ratio(operation, BANDWIDTH, &kata, &gvisor.lower(firecracker), is_less)
                .among(run.secure_runtimes()))
        })
    }),
    Claim::of_times("gVisor reads faster with larger blocks", "4,058 MB/s at 1 MB", |run| {
        run.small_against_large(&Gvisor, BANDWIDTH, is_less)
    }),
    Claim::of_times("Kata uses the most CPU of the three", "143.7% against 112.8%", |run| {
        in_both(|operation| {
            let [kata, gvisor, firecracker] = run.trio(operation, CPU)?;
            Ok(ratio(operation, CPU, &kata, &gvisor.higher(firecracker), is_more)
                .among(run.secure_runtimes()))
        })
    })
    .needs("a second core"),
    Claim::of_times(
        "Firecracker's reads spend most of their CPU time in the guest",
        "87.6% in the guest",
        |run| {
            run.check_length()?;
            let all = run.over(run.firecracker(), Read, CPU)?.with("in all");
            let guest = run.over(run.firecracker(), Read, &part(CPU, "guest"))?;
            Ok(ratio(Read, CPU, &guest.with("in the guest"), &all, |it| it > 0.5))
        },
    ),
    Claim::of_times("runc has the fastest random reads", "2,458 MB/s", |run| {
        run.check_length()?;
        let [kata, gvisor, firecracker] = run.trio(Randread, BANDWIDTH)?;
        let runc = run.over(&Runc, Randread, BANDWIDTH)?;
        let next = kata.higher(gvisor).higher(firecracker);
        Ok(ratio(Randread, BANDWIDTH, &runc, &next, is_more).among(run.secure_runtimes()))
    }),
    Claim::of_times(
        "Random reads wait longer for I/O than sequential ones, under runc",
        "54.0% against 7.4%",
        |run| run.by_operation(&Runc, [Randread, Read], &part(CPU, "iowait")),
    )
    .needs("a drive's latency"),
    Claim::of_times(
        "Handling EPT is the largest part of each of Kata's profiles",
        "over 26.8%",
        |run| run.is_largest(run.kata(), BOTH, HANDLING_EPT),
    ),
    Claim::of_times(
        "Handling EPT is the largest part of Firecracker's writes",
        "over 38.5%",
        |run| run.is_largest(run.firecracker(), &[Write], HANDLING_EPT),
    ),
    Claim::of_times(
        "File-system processing is the largest part of Firecracker's reads",
        "over 41.3%",
        |run| run.is_largest(run.firecracker(), &[Read], FILE_SYSTEM),
    ),
    Claim::of_times(
        "Handling EPT takes more of Kata's writes than of its reads",
        "In words",
        |run| run.writes_against_reads(run.kata(), HANDLING_EPT),
    ),
    Claim::of_times(
        "Handling EPT takes more of Firecracker's writes than of its reads",
        "In words",
        |run| run.writes_against_reads(run.firecracker(), HANDLING_EPT),
    ),
    Claim::of_counts(
        "gVisor makes more system calls with small blocks than with large",
        "In words",
        |run| run.small_against_large(&Gvisor, SYSTEM_CALLS, is_more),
    ),
    Claim::of_counts(
        "gVisor goes to the host more often than Firecracker, whose guest has a cache",
        "In words",
        |run| {
            run.check_length()?;
            in_both(|it| run.compare([&Gvisor, run.firecracker()], it, SYSTEM_CALLS, is_more))
        },
    ),
];

/// Reads and writes are judged apart, since a mean could hide that one of them differs.
fn in_both(find: impl Fn(Operation) -> Result<Evidence>) -> Result<Evidence> {
    Ok(find(Read)?.and(find(Write)?))
}

fn ratio(
    operation: Operation,
    figure: &str,
    one: &Rounds,
    base: &Rounds,
    holds: fn(f64) -> bool,
) -> Evidence {
    Evidence::ratio(&format!("{operation}, {figure}"), one, base, holds)
}

impl Summary<'_> {
    /// The claims about a guest's cache take as many passes over the file as the paper made.
    fn check_length(&self) -> Result<()> {
        let settings = &self.settings().file_io;
        let needed = MIN_SECONDS_A_GIB * settings.file_mib as f64 / 1024.0;
        ensure!(
            settings.seconds >= needed,
            "It takes {needed} s on a file of this size, and has {} s.",
            settings.seconds
        );
        Ok(())
    }

    /// The mean over the block sizes, which is what the paper gives.
    fn over(&self, stack: &Stack, operation: Operation, figure: &str) -> Result<Rounds> {
        self.mean(stack, &self.settings().file_io.buffered_cells(&[operation]), figure)
    }

    fn compare(
        &self,
        stacks: [&Stack; 2],
        operation: Operation,
        figure: &str,
        holds: fn(f64) -> bool,
    ) -> Result<Evidence> {
        let [one, base] = stacks.map(|it| self.over(it, operation, figure));
        Ok(ratio(operation, figure, &one?, &base?, holds))
    }

    fn secure_runtimes(&self) -> [&Stack; 3] {
        [self.kata(), &Gvisor, self.firecracker()]
    }

    /// The figure of Kata, gVisor and Firecracker.
    fn trio(&self, operation: Operation, figure: &str) -> Result<[Rounds; 3]> {
        let [kata, gvisor, firecracker] =
            self.secure_runtimes().map(|it| self.over(it, operation, figure));
        Ok([kata?, gvisor?, firecracker?])
    }

    /// Compares sequential reads of the smallest blocks with those of the largest.
    fn small_against_large(
        &self,
        stack: &Stack,
        figure: &str,
        holds: fn(f64) -> bool,
    ) -> Result<Evidence> {
        let [small, .., large] = self.settings().file_io.buffered_cells(&[Read])[..] else {
            bail!("It takes reads of two block sizes.");
        };
        let of = |cell: Cell| self.rounds(stack, &cell.to_string(), figure).map(|it| it.with(cell));
        Ok(Evidence::ratio(figure, &of(small)?, &of(large)?, holds))
    }

    /// The claim holds if the first operation has the higher figure.
    fn by_operation(&self, stack: &Stack, pair: [Operation; 2], figure: &str) -> Result<Evidence> {
        let [one, base] = pair.map(|it| self.over(stack, it, figure).map(|rounds| rounds.with(it)));
        Ok(Evidence::ratio(figure, &one?, &base?, is_more))
    }

    /// The claim holds if `category` has a larger share of the profiles of writes.
    fn writes_against_reads(&self, stack: &Stack, category: &str) -> Result<Evidence> {
        let [writes, reads] = [Write, Read].map(|operation| {
            let cells = self.settings().file_io.profiled_cells().into_iter();
            let cells = cells.filter(|it| it.operation == operation);
            let cases: Vec<_> = cells.map(|it| it.profile(Side::Host)).collect();
            self.mean(stack, &cases, &share(category)).map(|it| it.with(operation))
        });
        Ok(Evidence::ratio(&share(category), &writes?, &reads?, is_more))
    }

    /// The claim holds if `category` is larger than the next in every profile.
    fn is_largest(
        &self,
        stack: &Stack,
        operations: &[Operation],
        category: &str,
    ) -> Result<Evidence> {
        let mut parts = Vec::new();
        for cell in self.settings().file_io.profiled_cells() {
            if !operations.contains(&cell.operation) {
                continue;
            }
            let case = cell.profile(Side::Host);
            let of = |name| self.rounds(stack, &case, &share(name)).map(|it| it.labelled(name));
            let own = of(category)?;
            let others: Vec<_> =
                CATEGORIES.into_iter().filter(|it| *it != category).map(of).try_collect()?;
            let next = others.into_iter().reduce(Rounds::higher).context("It has one category.")?;
            let what = format!("{stack}, {cell}, % of the samples");
            parts.push(Evidence::ratio(&what, &own, &next, |it| it > 1.0));
        }
        parts.into_iter().reduce(Evidence::and).context("The run has no such profile.")
    }
}

#[cfg(test)]
mod tests {
    use super::super::EXPERIMENT;
    use super::*;
    use crate::claim::Verdict;
    use crate::results::on_hardware;

    #[test]
    fn a_category_is_the_largest_only_if_it_beats_the_next() {
        let verdict = |handling_ept| {
            let mut results = on_hardware();
            for category in CATEGORIES {
                let percent = if category == HANDLING_EPT { handling_ept } else { 12.0 };
                let figure = ["file-io", "write 4 KiB, host-profile", &share(category)];
                results.add_rounds(&Stack::Firecracker, figure, &[percent; 5]);
            }
            EXPERIMENT.judge(&ALL[10], &EXPERIMENT.summary(&results)).verdict
        };
        assert_eq!([28.0, 10.0].map(verdict), [Verdict::Holds, Verdict::Differs]);
    }

    #[test]
    fn the_cost_of_ept_is_judged_by_its_share_of_the_profiles() {
        let mut results = on_hardware();
        results.settings.file_io.operations = BOTH.into();
        for (case, percent) in
            [("write 4 KiB, host-profile", 45.0), ("read 4 KiB, host-profile", 17.0)]
        {
            let figure = ["file-io", case, &share(HANDLING_EPT)];
            results.add_rounds(&Stack::Firecracker, figure, &[percent; 5]);
        }
        let judgement = EXPERIMENT.judge(&ALL[13], &EXPERIMENT.summary(&results));
        assert_eq!(judgement.verdict, Verdict::Holds, "{}", judgement.reason);
    }

    #[test]
    fn a_run_too_short_to_fill_the_guests_cache_says_nothing_of_it() {
        let mut results = on_hardware();
        for stack in [Stack::Firecracker, Runc] {
            results.add_rounds(&stack, ["file-io", "write 4 KiB", BANDWIDTH], &[100.0; 5]);
        }
        let judgement = EXPERIMENT.judge(&ALL[1], &EXPERIMENT.summary(&results));
        assert_eq!(judgement.reason, "It takes 8 s on a file of this size, and has 1 s.");
    }

    #[test]
    fn a_stand_in_is_named_even_if_another_stack_comes_closer() {
        let mut results = on_hardware();
        results.settings.file_io.operations = vec![Randread];
        results.settings.file_io.seconds = 10.0;
        let speeds =
            [(Runc, 9.0), (Gvisor, 5.0), (Stack::Firecracker, 2.0), (Stack::KataLike, 1.0)];
        for (stack, speed) in speeds {
            results.add_rounds(&stack, ["file-io", "randread 4 KiB", BANDWIDTH], &[speed; 5]);
        }
        let judgement = EXPERIMENT.judge(&ALL[7], &EXPERIMENT.summary(&results));
        assert_eq!(judgement.reason, "In 5 of 5 rounds. Here kata-like stands in for Kata.");
    }

    #[test]
    fn a_claim_about_reads_and_writes_must_hold_for_each() {
        let mut results = on_hardware();
        results.settings.file_io.operations = BOTH.into();
        for (case, gvisor) in [("read 4 KiB", 1.0), ("write 4 KiB", 120.0)] {
            results.add_rounds(&Gvisor, ["file-io", case, BANDWIDTH], &[gvisor; 5]);
            results.add_rounds(&Stack::Firecracker, ["file-io", case, BANDWIDTH], &[100.0; 5]);
        }
        let judgement = EXPERIMENT.judge(&ALL[2], &EXPERIMENT.summary(&results));
        assert_eq!(judgement.verdict, Verdict::Differs, "{}", judgement.found);
    }
}
