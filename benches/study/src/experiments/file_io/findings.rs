//! What the report says first of file I/O. Each sentence is about one case, and has its figures.

use itertools::Itertools;

use super::figures::{EPT_VIOLATIONS, PASSES};
use crate::experiments::fio::BANDWIDTH;
use crate::settings::file_io::{Cell, Mode};
use crate::stack::Stack::{self, *};
use crate::summary::Summary;

/// A change, the stack without it, and the stack with it. The two differ in nothing else.
const CHANGES: [(&str, Stack, Stack); 4] = [
    ("PCI and the fast block path", FirecrackerLike, BlkSmallPages),
    ("Huge pages", BlkSmallPages, Blk),
    ("DAX", Fs, FsDax),
    ("PCI, huge pages, polling and populated mappings together", KataLike, FsDax),
];

pub fn all(summary: &Summary<'_>) -> Vec<String> {
    let settings = &summary.settings().file_io;
    let middle = settings.block_kib.get(settings.block_kib.len() / 2);
    let mut cells = settings.cells();
    cells.retain(|it| it.mode == Mode::Buffered && Some(&it.block_kib) == middle);

    let mut findings = Vec::from_iter(caches(summary));
    for cell in &cells {
        let speeds = summary.ranking(&cell.to_string(), BANDWIDTH);
        if !speeds.is_empty() {
            findings.push(format!("{cell}, {BANDWIDTH}. {}.", speeds.iter().rev().join("; ")));
        }
    }
    for (change, without, with) in &CHANGES {
        let effects = cells.iter().filter_map(|cell| effect(summary, *cell, [without, with]));
        findings
            .extend(effects.map(|effect| format!("{change}, from {without} to {with}, {effect}")));
    }
    findings
}

fn effect(summary: &Summary<'_>, cell: Cell, stacks: [&Stack; 2]) -> Option<String> {
    let step = |figure| {
        let [before, after] = stacks.map(|it| summary.spread(it, &cell.to_string(), figure));
        Some(format!("{figure} go from {} to {}", before?.with_range(), after?.with_range()))
    };
    let steps = [EPT_VIOLATIONS, BANDWIDTH].into_iter().filter_map(step).join(", and ");
    if steps.is_empty() { None } else { Some(format!("in {cell}: {steps}.")) }
}

fn caches(summary: &Summary<'_>) -> Option<String> {
    let trials = summary.trials().filter_map(|it| it.outcome.measurement());
    let (fewest, most) = trials.filter_map(|it| it.figures.get(PASSES)).minmax().into_option()?;
    let mib = summary.settings().file_io.file_mib;
    let meaning = if *most > 1.0 {
        "Only the first pass is cold, so a fast stack's figure is mostly that of a cache."
    } else {
        "So no block was visited twice."
    };
    Some(format!(
        "fio made from {fewest:.2} to {most:.2} passes over a file of {mib} MiB. {meaning}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::on_hardware;

    #[test]
    fn each_sentence_shows_its_figures_and_credits_one_change() {
        let mut results = on_hardware();
        let figure = |name| ["file-io", "write 4 KiB", name];
        results.add_rounds(&Blk, figure(BANDWIDTH), &[140.0, 154.0]);
        results.add_rounds(&Runc, figure(BANDWIDTH), &[212.0]);
        results.add_rounds(&Runc, figure(PASSES), &[46.0]);
        for (stack, violations) in [(FirecrackerLike, 264.0), (BlkSmallPages, 256.0), (Blk, 0.5)] {
            results.add_rounds(&stack, figure(EPT_VIOLATIONS), &[violations]);
        }
        assert_eq!(
            all(&super::super::EXPERIMENT.summary(&results)),
            [
                "fio made from 46.00 to 46.00 passes over a file of 1024 MiB. Only the first pass \
                 is cold, so a fast stack's figure is mostly that of a cache.",
                "write 4 KiB, MB/s. runc: 212; blk: 147 (140 to 154).",
                "PCI and the fast block path, from firecracker-like to blk-small-pages, in write \
                 4 KiB: EPT violations a MiB reached go from 264 to 256.",
                "Huge pages, from blk-small-pages to blk, in write 4 KiB: EPT violations a MiB \
                 reached go from 256 to 0.500.",
            ]
        );
    }
}
