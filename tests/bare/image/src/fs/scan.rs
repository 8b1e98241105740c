//! A file's first read, from start to end, which touches every page for the first time.
//!
//! Each piece is brought into the guest and then copied, as Linux does for a `read`.

use turnstile_bare_common::histogram::Histogram;
use turnstile_bare_common::line::{Line, Measured};
use turnstile_bare_common::pattern::SECTOR_BYTES;
use turnstile_bare_common::step::{Load, Map, Operation};

use super::Share;
use super::fuse::Request;
use super::load::{extent, succeeded};
use super::slot::Slot;
use crate::console::print;
use crate::cpu::now;
use crate::load::{announced, check_read};
use crate::memory::Heap;
use crate::virtio::Queue;

pub fn through_window(share: &mut Share, heap: &mut Heap, load: Load) {
    let Share { queue, window, file, .. } = share;
    let window = window.as_mut().expect("the share has no window");
    let bytes = u64::from(load.bytes);
    let total = extent(file, &load);
    let usable = window.len() / bytes * bytes;
    window.map(0, total.min(usable), heap);
    let mut slot = Slot::new(0, 0, heap);
    let mut copy = heap.allocate(load.bytes);
    time_pieces(queue, &load, total, copy.contents(), |queue, offset, copy| {
        let map = Map { offset, bytes, window_offset: offset % usable, writable: false };
        slot.execute(queue, file.node, Request::SetupMapping { handle: file.handle(), map })
            .unwrap_or_else(|errno| panic!("a mapping failed with error {errno}"));
        copy.copy_from_slice(window.part(map.window_offset, load.bytes, heap));
    });
}

pub fn through_ram(share: &mut Share, heap: &mut Heap, load: Load) {
    let Share { queue, file, request_bytes, .. } = share;
    let total = extent(file, &load);
    let mut slot = Slot::new(0, 0, heap);
    let mut copy = heap.allocate(load.bytes);
    let mut cache = heap.untouched(total.try_into().expect("the file is too large"));
    time_pieces(queue, &load, total, copy.contents(), |queue, mut offset, copy| {
        for part in copy.chunks_mut(*request_bytes as usize) {
            slot.data = cache.take(part.len().try_into().expect("it fits in a request"));
            let read =
                Request::Transfer { operation: Operation::Read, handle: file.handle(), offset };
            slot.submit(queue, file.node, read);
            queue.complete(0);
            assert!(succeeded(&slot).bytes == slot.data.len(), "a short read at {offset}");
            part.copy_from_slice(slot.data.contents());
            offset += u64::from(slot.data.len());
        }
    });
}

fn time_pieces(
    queue: &mut Queue,
    load: &Load,
    total_bytes: u64,
    copy: &mut [u8],
    mut fetch: impl FnMut(&mut Queue, u64, &mut [u8]),
) {
    let bytes = u64::from(load.bytes);
    let mut latencies = Histogram::default();
    queue.take_kicks();
    let measured = announced(load, || {
        let start = now();
        for offset in (0..total_bytes / bytes).map(|piece| piece * bytes) {
            let began = now();
            fetch(queue, offset, copy);
            check_read(load.check, copy, offset / u64::from(SECTOR_BYTES));
            latencies.record(now() - began);
        }
        let kicks = queue.take_kicks();
        let summary = latencies.summary(now() - start);
        Measured { kicks: kicks.count, kick_cycles: kicks.cycles, ..summary }
    });
    print(Line::Measured(measured));
}
