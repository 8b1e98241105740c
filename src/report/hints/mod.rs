//! Says why a run was slow: the costs that its user could remove, the largest first.

mod costs;
mod exits;
mod io;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use costs::{Costs, Hint};
use turnstile::Stats;

use crate::args::VmArgs;
use crate::units::time;

pub fn render(stats: &Stats, args: &VmArgs) -> String {
    let costs = Costs::of(stats);
    let mut hints = exits::hints(stats, args, &costs);
    hints.extend(io::hints(stats, args, &costs));
    hints.retain(|hint| hint.cost_ns >= costs.notable_ns);
    hints.sort_by_key(|hint| Reverse(hint.cost_ns));
    let line = |Hint { cause, cost_ns, advice }| {
        // The times of requests that overlap can add up to more than the run.
        let cost = time(u64::min(cost_ns, stats.elapsed_ns));
        format!("Hint: {cause} cost about {cost}: {advice}\n")
    };
    hints.into_iter().map(line).collect()
}
