//! The paper's Figures 5 to 11 from this run, and those that it lacks.

use turnstile_harness::host::CPU_STATES;

use super::figures::{self, CPU, EPT_VIOLATIONS, EXITS, SYSTEM_CALLS};
use crate::chart::{Bar, Chart, Panel};
use crate::experiments::fio::BANDWIDTH;
use crate::probe::REASONS;
use crate::probe::rules::CATEGORIES;
use crate::settings::file_io::Operation::{Randread, Randwrite, Read, Write};
use crate::settings::file_io::{Cell, Mode, Side};
use crate::stack::Stack;
use crate::summary::Summary;

pub fn all(summary: &Summary<'_>) -> Vec<Chart> {
    let settings = &summary.settings().file_io;
    let [sequential, random, buffered] =
        [&[Read, Write][..], &[Randread, Randwrite], &[Read, Write, Randread, Randwrite]]
            .map(|it| settings.buffered_cells(it));
    let [direct, small_guest] = [Mode::Direct, Mode::SmallGuest]
        .map(|mode| settings.cells().into_iter().filter(|it| it.mode == mode).collect::<Vec<_>>());
    let bars = |title, figure, cells: &[Cell]| by_cell(summary, title, figure, cells);
    let host = |title, is_wanted| profiles(summary, title, Side::Host, is_wanted);
    vec![
        bars("Figure 5: sequential bandwidth", BANDWIDTH, &sequential),
        bars("Figure 6: CPU use, sequential", CPU, &sequential),
        bars("Figure 7: random bandwidth", BANDWIDTH, &random),
        bars("Figure 8: CPU use, random", CPU, &random),
        host("Figure 9: the host's profile with virtio-fs", has_shares),
        host("Figure 10: the host's profile without a VM", |it| {
            !has_shares(it) && !it.is_vm()
        }),
        host("Figure 11: the host's profile with a disk", |it| {
            !has_shares(it) && it.is_vm()
        }),
        profiles(summary, "Profiles inside the guest", Side::Guest, |_| true),
        bars("EPT violations", EPT_VIOLATIONS, &buffered),
        bars("VM exits", EXITS, &buffered),
        bars("The host's system calls", SYSTEM_CALLS, &buffered),
        Chart {
            caption: "MB/s. O_DIRECT bypasses a guest's cache, and not the host's behind it. So host, runc \
                      and vfio reach the drive, where the others may not".into(),
            ..bars("Control: direct I/O", BANDWIDTH, &direct)
        },
        bars("Control: a guest smaller than the file", BANDWIDTH, &small_guest),
    ]
}

/// A runtime of containerd's is taken for one like Kata.
fn has_shares(stack: &Stack) -> bool {
    matches!(stack, Stack::KataLike | Stack::Fs | Stack::FsDax | Stack::Containerd(_))
}

/// A panel for each cell, with a bar for each stack.
fn by_cell(summary: &Summary<'_>, title: &str, figure: &str, cells: &[Cell]) -> Chart {
    let legend: &[&str] = match figure {
        CPU => &CPU_STATES,
        EXITS => &REASONS,
        _ => &[],
    };
    let bar = |stack, case: &str| {
        let mut bar = Bar::of(stack, summary.spread(stack, case, figure)?);
        if !legend.is_empty() {
            let part = |it: &&str| summary.median(stack, case, &figures::part(figure, it));
            bar.parts = legend.iter().map(part).collect::<Option<_>>()?;
        }
        Some(bar)
    };
    let panel = |case: String| {
        let bars = summary.stacks().into_iter().filter_map(|it| bar(it, &case)).collect();
        (case, Panel::Bars(bars))
    };
    let panels = cells.iter().map(Cell::to_string).map(panel);
    Chart::new(title, figure, panels).with_legend(legend).on_one_scale()
}

/// A panel for each stack, with a bar for each cell.
fn profiles(
    summary: &Summary<'_>,
    title: &str,
    side: Side,
    is_wanted: fn(&Stack) -> bool,
) -> Chart {
    let bar = |stack, cell: Cell| {
        let share = |it| summary.median(stack, &cell.profile(side), &figures::share(it));
        let parts = CATEGORIES.into_iter().map(share).collect::<Option<_>>()?;
        Some(Bar { label: cell.to_string(), parts, whisker: None })
    };
    let cells = summary.settings().file_io.profiled_cells();
    let panels = summary.stacks().into_iter().filter(|it| is_wanted(it)).map(|stack| {
        (stack.to_string(), Panel::Bars(cells.iter().filter_map(|it| bar(stack, *it)).collect()))
    });
    let caption = match side {
        Side::Host => {
            "% of perf's samples. As in the paper, time in a guest and idle time are left out"
        }
        Side::Guest => {
            "% of perf's samples, without idle time. Time that the host takes shows where the guest was stopped"
        }
    };
    Chart::new(title, caption, panels).with_legend(&CATEGORIES).on_one_scale()
}
