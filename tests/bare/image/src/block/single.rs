//! Requests one at a time, for tests.

use turnstile_bare_common::line::{Completed, Device, Line};
use turnstile_bare_common::pattern::{SECTOR_BYTES, checksum};
use turnstile_bare_common::step::{Corruption, Request};

use super::Disk;
use super::slot::Slot;
use crate::console::print;
use crate::cpu::now;
use crate::memory::Heap;
use crate::virtio::Descriptor;

const ID_BYTES: u32 = 20;
/// `virtio_blk_discard_write_zeroes`.
const RANGE_BYTES: u32 = 16;
/// How long a device has to notice a broken ring: a few seconds.
const TIMEOUT_CYCLES: u64 = 10_000_000_000;

pub fn request(disk: &mut Disk, heap: &mut Heap, request: Request) {
    let Request { kind, sector, bytes, fill, misalign, framing } = request;
    let takes_range = matches!(kind, Request::DISCARD | Request::WRITE_ZEROES);
    let data_bytes = if takes_range { RANGE_BYTES } else { bytes };
    let mut slot = Slot::unusual(0, data_bytes, misalign, framing, heap);
    let data = slot.data.contents();
    if takes_range {
        data[..8].copy_from_slice(&sector.to_le_bytes());
        data[8..12].copy_from_slice(&(bytes / SECTOR_BYTES).to_le_bytes());
    } else {
        data.fill(fill);
    }
    let used = slot.execute(&mut disk.queue, kind, if takes_range { 0 } else { sector });
    print(Line::Completed(Completed {
        status: slot.status(),
        written: used.written,
        checksum: checksum(slot.data.contents()),
    }));
}

pub fn identify(disk: &mut Disk, heap: &mut Heap) {
    let mut slot = Slot::new(0, ID_BYTES, heap);
    slot.execute(&mut disk.queue, Request::GET_ID, 0);
    slot.assert_succeeded();
    let id = str::from_utf8(slot.data.contents()).expect("the ID is not UTF-8");
    print(Line::Id(id.trim_end_matches('\0')));
}

pub fn break_ring(disk: &mut Disk, heap: &mut Heap, by: Corruption) {
    let queue = &mut disk.queue;
    match by {
        Corruption::IndexJump => {
            for _ in 0..=queue.size() {
                queue.offer(0);
            }
        }
        Corruption::WildHead => queue.offer(queue.size()),
        Corruption::Loop => {
            let address = heap.allocate(16).address();
            queue.describe(0, &Descriptor { address, bytes: 16, device_writes: false }, Some(0));
            queue.offer(0);
        }
    }
    queue.publish();

    let transport = &disk.device;
    let deadline = now() + TIMEOUT_CYCLES;
    while transport.status() & Device::NEEDS_RESET == 0 && now() < deadline {}
    print(Line::Device(Device { status: transport.status() }));

    disk.reset(heap);
    request(disk, heap, Request::read(0, disk.description.block_bytes));
}
