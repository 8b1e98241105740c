//! What a snapshot is measured with: dirty pages, and the pause as the guest sees it.

use turnstile_bare_common::line::{Line, Stalled};
use turnstile_bare_common::step::Dirty;

use crate::memory::{Heap, PAGE_BYTES};
use crate::{console, cpu};

/// How long the guest watches the clock between two looks at the console, each of which is an exit.
const CYCLES_PER_LOOK: u64 = 1_000_000;

pub fn dirty(Dirty { pages, stride }: Dirty, heap: &mut Heap) {
    let step = stride * u64::from(PAGE_BYTES);
    let start = heap.reserve(pages * step, PAGE_BYTES.into());
    for page in 0..pages {
        // SAFETY: the word was reserved above, and the heap lies in the 4 GiB that are mapped.
        unsafe { ((start + page * step) as *mut u64).write_volatile(page + 1) };
    }
}

pub fn watch_clock() {
    console::print(Line::Waiting);
    let mut last = cpu::now();
    let mut next_look = last;
    let mut longest = 0;
    let mut is_over = false;
    while !is_over {
        if last >= next_look {
            is_over = console::try_receive().is_some();
            next_look = last + CYCLES_PER_LOOK;
        }
        let now = cpu::now();
        longest = longest.max(now.saturating_sub(last));
        last = now;
    }
    console::print(Line::Stalled(Stalled { cycles: longest }));
}
