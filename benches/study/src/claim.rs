//! What a paper says, and whether a run bears it out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use turnstile_harness::stats::{SMALLEST_CHANGE, figure};

use crate::rounds::Rounds;
use crate::settings::{MIN_ROUNDS, Size};
use crate::stack::Stack;
use crate::summary::Summary;

/// The share of the rounds that must agree. With fewer than ten, that is all of them.
const AGREEMENT: f64 = 0.9;

pub struct Claim {
    pub text: &'static str,
    /// The paper's figure.
    pub paper: &'static str,
    basis: Basis,
    needs_full_size: bool,
    find: Find,
}

/// The error says what the run lacks.
type Find = fn(&Summary<'_>) -> Result<Evidence>;

/// What a claim rests on, and so which clocks can judge it.
enum Basis {
    /// Emulation changes no count.
    Counts,
    /// Times that follow from the work that is done, which the instruction clock counts.
    Work,
    /// Times that depend on this part of a real machine.
    Hardware(&'static str),
}

/// The figures that bear on a claim.
pub struct Evidence {
    pub text: String,
    /// Whether the claim holds, by round.
    pub holds: BTreeMap<u32, bool>,
    pub stacks: BTreeSet<Stack>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Holds,
    Differs,
    Unjudged,
}

pub struct Judgement {
    /// This run's figures.
    pub found: String,
    pub verdict: Verdict,
    /// What the verdict rests on, or why there is none.
    pub reason: String,
}

impl Claim {
    pub const fn of_counts(text: &'static str, paper: &'static str, find: Find) -> Self {
        Self { text, paper, basis: Basis::Counts, needs_full_size: false, find }
    }

    pub const fn of_times(text: &'static str, paper: &'static str, find: Find) -> Self {
        Self { text, paper, basis: Basis::Work, needs_full_size: false, find }
    }

    /// Leaves the claim to hosts that have a real `part`.
    pub const fn needs(self, part: &'static str) -> Self {
        Self { basis: Basis::Hardware(part), ..self }
    }

    /// Leaves the claim to the paper's own load, since setting up outweighs the work of a smaller one.
    pub const fn at_full_size(self) -> Self {
        Self { needs_full_size: true, ..self }
    }

    /// `too_small` says why the study's settings allow no verdict, if they do not.
    pub fn judge(&self, summary: &Summary<'_>, too_small: Option<String>) -> Judgement {
        let evidence = (self.find)(summary);
        let found = evidence.as_ref().map_or("Not measured".into(), |it| it.text.clone());
        let stacks = evidence.iter().flat_map(|it| &it.stacks);
        let stand_ins: String = stacks
            .filter_map(|it| Some(format!(" Here {it} stands in for {}.", it.stands_in_for()?)))
            .collect();
        let decided = self.check_run(summary, too_small).and_then(|()| decide(&evidence?));
        let (verdict, reason) = decided.unwrap_or_else(|why| (Verdict::Unjudged, why.to_string()));
        Judgement { found, verdict, reason: reason + &stand_ins }
    }

    fn check_run(&self, summary: &Summary<'_>, too_small: Option<String>) -> Result<()> {
        let host = &summary.results.host;
        match self.basis {
            Basis::Hardware(part) if host.emulated => {
                bail!("It depends on {part}, which the emulated host lacks.")
            }
            Basis::Work if !host.can_judge_times() => {
                bail!("Emulated times say nothing of it; --instruction-clock does.")
            }
            _ => {}
        }
        if let Some(caveat) = summary.results.caveat() {
            bail!("The run is of this kind: {caveat}.");
        }
        let size = summary.settings().size;
        let is_enough = if self.needs_full_size { size == Size::Full } else { size != Size::Tiny };
        ensure!(is_enough, "The size {size} is too small.");
        match too_small {
            Some(why) => bail!(why),
            None => Ok(()),
        }
    }
}

fn decide(evidence: &Evidence) -> Result<(Verdict, String)> {
    let rounds = evidence.holds.len();
    ensure!(rounds >= MIN_ROUNDS as usize, "It takes {MIN_ROUNDS} rounds, and has {rounds}.");
    let held = evidence.holds.values().filter(|it| **it).count();
    for (verdict, count) in [(Verdict::Holds, held), (Verdict::Differs, rounds - held)] {
        if count as f64 >= AGREEMENT * rounds as f64 {
            return Ok((verdict, format!("In {count} of {rounds} rounds.")));
        }
    }
    bail!("The rounds disagree: it holds in {held} of {rounds}.")
}

impl Evidence {
    /// Tests the ratio of `one` to `base` in each round. `what` names the figure.
    pub fn ratio(what: &str, one: &Rounds, base: &Rounds, holds: fn(f64) -> bool) -> Self {
        // Two counts of nothing are level.
        let ratio = |one: f64, base: f64| if one == base { 1.0 } else { one / base };
        let mut text = format!("{what}. {one}; {base}.");
        let of_medians = ratio(one.spread.median, base.spread.median);
        if of_medians.is_finite() {
            text += &format!(" Ratio {}.", figure(of_medians));
        }
        let rounds = one.pairs(base).map(|(round, one, base)| (round, holds(ratio(one, base))));
        Self {
            text,
            holds: rounds.collect(),
            stacks: [&one.stack, &base.stack].map(Stack::clone).into(),
        }
    }

    /// Tests the value of `one` in each round.
    pub fn value(what: &str, one: &Rounds, holds: fn(f64) -> bool) -> Self {
        let rounds = one.values().iter().map(|(round, value)| (*round, holds(*value)));
        Self {
            text: format!("{what}. {one}."),
            holds: rounds.collect(),
            stacks: [one.stack.clone()].into(),
        }
    }

    /// Adds stacks that the claim rests on, although their figures are not shown.
    pub fn among(mut self, stacks: [&Stack; 3]) -> Self {
        self.stacks.extend(stacks.map(Stack::clone));
        self
    }

    /// The evidence for a claim that takes both parts.
    pub fn and(mut self, other: Self) -> Self {
        self.text = format!("{} {}", self.text, other.text);
        let both = |(round, own)| Some((round, own & other.holds.get(&round)?));
        self.holds = self.holds.into_iter().filter_map(both).collect();
        self.stacks.extend(other.stacks);
        self
    }
}

impl Summary<'_> {
    /// Tests the ratio of one stack's figure to another's.
    pub fn against(
        &self,
        [stack, base]: [&Stack; 2],
        [case, figure]: [&str; 2],
        holds: fn(f64) -> bool,
    ) -> Result<Evidence> {
        let one = self.rounds(stack, case, figure)?;
        let base = self.rounds(base, case, figure)?;
        Ok(Evidence::ratio(&format!("{case}, {figure}"), &one, &base, holds))
    }
}

pub fn is_more(ratio: f64) -> bool {
    ratio > 1.0 + SMALLEST_CHANGE
}

pub fn is_less(ratio: f64) -> bool {
    is_more(1.0 / ratio)
}

pub fn is_level(ratio: f64) -> bool {
    !is_more(ratio) && !is_less(ratio)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::file_io::EXPERIMENT;
    use crate::results::{Results, on_hardware};

    type Change = fn(&mut Results);

    const FIGURE: [&str; 3] = ["file-io", "read", "MB/s"];
    const FASTER: Claim = Claim::of_times("", "", |run| {
        run.against([run.firecracker(), &Stack::Runc], ["read", "MB/s"], is_more)
    });

    fn judge(claim: &Claim, speeds: &[f64], change: Change) -> Judgement {
        let mut results = on_hardware();
        results.add_rounds(&Stack::Firecracker, FIGURE, speeds);
        results.add_rounds(&Stack::Runc, FIGURE, &[100.0; 10]);
        change(&mut results);
        EXPERIMENT.judge(claim, &EXPERIMENT.summary(&results))
    }

    #[test]
    fn a_verdict_takes_five_rounds_that_agree() {
        let holds = judge(&FASTER, &[120.0, 110.0, 130.0, 120.0, 120.0], |_| {});
        assert_eq!(
            holds.found,
            "read, MB/s. firecracker: 120 (110 to 130); runc: 100 (100 to 100). Ratio 1.20."
        );
        assert_eq!((holds.verdict, &*holds.reason), (Verdict::Holds, "In 5 of 5 rounds."));
        assert_eq!(judge(&FASTER, &[104.0; 5], |_| {}).verdict, Verdict::Differs);
        for (speeds, why) in [
            (&[120.0; 4][..], "It takes 5 rounds, and has 4."),
            (&[120.0, 120.0, 90.0, 120.0, 120.0], "The rounds disagree: it holds in 4 of 5."),
        ] {
            let judgement = judge(&FASTER, speeds, |_| {});
            assert_eq!((judgement.verdict, &*judgement.reason), (Verdict::Unjudged, why));
        }
    }

    #[test]
    fn a_run_that_cannot_judge_says_why() {
        let changes: [(Change, &str); 6] = [
            (|it| it.settings.file_io.file_mib = 4, "4 MiB"),
            (|it| it.settings.size = Size::Tiny, "tiny"),
            (|it| it.settings.no_sandbox = true, "without its sandbox"),
            (|it| it.build.as_mut().unwrap().debug = true, "debug build"),
            (|it| it.host.emulated = true, "Emulated times"),
            (|it| it.trials.truncate(5), "runc has no result"),
        ];
        for (change, why) in changes {
            let Judgement { verdict, reason, .. } = judge(&FASTER, &[120.0; 5], change);
            assert!(verdict == Verdict::Unjudged && reason.contains(why), "{reason}");
        }
    }

    #[test]
    fn some_claims_take_the_papers_own_size() {
        let claim = FASTER.at_full_size();
        assert_eq!(judge(&claim, &[120.0; 5], |_| {}).reason, "The size quick is too small.");
        let full = judge(&claim, &[120.0; 5], |it| it.settings.size = Size::Full);
        assert_eq!(full.verdict, Verdict::Holds);
    }

    #[test]
    fn the_instruction_clock_judges_work_and_not_hardware() {
        let count = |it: &mut Results| (it.host.emulated, it.host.instruction_clock) = (true, true);
        assert_eq!(judge(&FASTER, &[120.0; 5], count).verdict, Verdict::Holds);
        assert!(judge(&FASTER.needs("a drive"), &[120.0; 5], count).reason.contains("a drive"));
    }

    #[test]
    fn a_stand_in_is_named_beside_its_verdict() {
        let only_the_copy =
            |it: &mut Results| it.add_rounds(&Stack::FirecrackerLike, FIGURE, &[9.0; 5]);
        assert_eq!(
            judge(&FASTER, &[], only_the_copy).reason,
            "In 5 of 5 rounds. Here firecracker-like stands in for Firecracker."
        );
    }
}
