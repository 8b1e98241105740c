//! virtio-mem.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::mem::{Mem, MemOptions, MemorySlots, Status};
use turnstile_devices::virtio::{Features, VirtioDevice};
use turnstile_sys::threads::Threads;
use vm_memory::{Bytes, GuestAddress};

use crate::support::{DATA, HEADER, seeded};

/// The upper half of the guest's RAM has four slots of four blocks.
const START: u64 = 8 << 20;
const BLOCK: u64 = 512 << 10;
const SLOT: u64 = 4 * BLOCK;

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;

const ACK: u16 = 0;
const NACK: u16 = 1;
const BUSY: u16 = 2;
const ERROR: u16 = 3;

#[derive(Default)]
struct Slots {
    present: Mutex<BTreeSet<u64>>,
    /// The slot that cannot be changed.
    stuck: Mutex<Option<u64>>,
}

impl MemorySlots for Slots {
    fn set_present(&self, range: Range<u64>, is_present: bool) -> io::Result<()> {
        let slot = (range.start - START) / SLOT;
        assert_eq!(range, START + slot * SLOT..START + (slot + 1) * SLOT);
        if *self.stuck.lock().unwrap() == Some(slot) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mut present = self.present.lock().unwrap();
        assert!(if is_present { present.insert(slot) } else { present.remove(&slot) });
        Ok(())
    }
}

impl Slots {
    fn list(&self) -> Vec<u64> {
        self.present.lock().unwrap().iter().copied().collect()
    }
}

fn options() -> MemOptions {
    let range = START..START + 4 * SLOT;
    MemOptions { name: "mem".into(), range, block_bytes: BLOCK, slot_bytes: SLOT }
}

fn device() -> (Mem, Arc<Slots>) {
    let slots = Arc::<Slots>::default();
    (Mem::new(options(), slots.clone(), Threads::default()).unwrap(), slots)
}

struct Rig {
    guest: Guest,
    queue: DriverQueue,
    slots: Arc<Slots>,
    status: Arc<Mutex<Status>>,
}

impl Rig {
    fn new(requested_blocks: u64) -> Self {
        let rig = Self::of(device(), Via::Mmio);
        rig.request(requested_blocks * BLOCK).unwrap();
        rig
    }

    fn of((device, slots): (Mem, Arc<Slots>), via: Via) -> Self {
        let status = device.status();
        let guest = Guest::new(device, via);
        let [queue] = guest.start();
        Self { guest, queue, slots, status }
    }

    fn request(&self, bytes: u64) -> io::Result<()> {
        self.guest.handle.update(|device: &mut Mem| device.set_requested_bytes(bytes)).unwrap()
    }

    /// Returns the response's type and state.
    fn exchange(&mut self, kind: u16, address: u64, count: u16) -> (u16, u16) {
        self.guest.memory.write_obj([kind.into(), address, u64::from(count)], HEADER).unwrap();
        self.queue.submit(&[Buffer::readable(HEADER, 24), Buffer::writable(DATA, 10)]);
        assert_eq!(self.queue.wait().len, 10);
        let response: [u16; 5] = self.guest.memory.read_obj(DATA).unwrap();
        (response[0], response[4])
    }

    fn send(&mut self, kind: u16, block: u64, count: u16) -> u16 {
        self.exchange(kind, START + block * BLOCK, count).0
    }

    fn config(&self) -> [u64; 7] {
        [0, 8, 16, 24, 32, 40, 48].map(|offset| u64::from_le_bytes(self.guest.config(offset)))
    }

    fn fill(&self) {
        for block in 0..16 {
            self.guest.memory.write_obj(1_u8, GuestAddress(START + block * BLOCK)).unwrap();
        }
    }

    fn discarded(&self) -> Vec<u64> {
        let byte = |block| self.guest.memory.read_obj::<u8>(GuestAddress(START + block * BLOCK));
        (0..16).filter(|block| byte(*block).unwrap() == 0).collect()
    }
}

#[test]
fn the_driver_hears_of_a_request_and_can_plug_no_more_than_that() {
    let mut rig = Rig::new(0);
    assert_eq!(rig.send(PLUG, 0, 1), ERROR);
    rig.request(BLOCK + 1).unwrap_err();
    rig.request(17 * BLOCK).unwrap_err();
    rig.guest.handle.suspend().unwrap();
    rig.guest.hypervisor.take_interrupts(Guest::LINE);
    rig.request(5 * BLOCK).unwrap();
    assert_eq!(rig.guest.hypervisor.take_interrupts(Guest::LINE), 1);
    rig.guest.handle.resume().unwrap();

    assert_eq!(rig.send(PLUG, 0, 6), NACK);
    assert_eq!(rig.send(PLUG, 8, 1), ERROR);
    assert_eq!(rig.send(PLUG, 2, 4), ACK);
    assert_eq!(rig.config(), [BLOCK, 0, START, 4 * SLOT, 2 * SLOT, 4 * BLOCK, 5 * BLOCK]);
    let plug = rig.status.lock().unwrap().counts.plug;
    assert_eq!((plug.requests, plug.failures, plug.bytes), (4, 3, 4 * BLOCK));
}

#[test]
fn unplugged_blocks_are_discarded_and_so_is_all_of_a_slot_that_goes() {
    let mut rig = Rig::new(16);
    assert_eq!(rig.send(PLUG, 2, 7), ACK);
    rig.fill();
    assert_eq!(rig.send(UNPLUG, 3, 2), ACK);
    assert_eq!((rig.discarded(), rig.slots.list()), (vec![3, 4], vec![0, 1, 2]));
    assert_eq!(rig.send(UNPLUG, 7, 2), ACK);
    assert_eq!((rig.discarded(), rig.slots.list()), (vec![3, 4, 7, 8, 9, 10, 11], vec![0, 1]));
}

#[test]
fn a_reset_keeps_the_blocks_until_the_next_driver_unplugs_all() {
    let mut rig = Rig::new(16);
    assert_eq!([rig.send(PLUG, 0, 1), rig.send(PLUG, 13, 2)], [ACK; 2]);
    rig.fill();
    rig.request(BLOCK).unwrap();
    [rig.queue] = rig.guest.start();
    assert_eq!((rig.discarded(), rig.slots.list()), (vec![], vec![0, 3]));
    assert_eq!(rig.config()[4..], [4 * SLOT, 3 * BLOCK, BLOCK]);

    assert_eq!(rig.send(UNPLUG_ALL, 0, 0), ACK);
    assert_eq!((rig.discarded(), rig.slots.list()), (vec![0, 1, 2, 3, 12, 13, 14, 15], vec![]));
    assert_eq!(rig.config()[4..], [SLOT, 0, BLOCK]);
}

#[test]
fn a_slot_that_cannot_be_changed_leaves_everything_as_it_was() {
    let mut rig = Rig::new(16);
    assert_eq!(rig.send(PLUG, 0, 8), ACK);
    rig.fill();
    for (stuck, kind, block) in [(1, UNPLUG, 0), (3, PLUG, 8)] {
        *rig.slots.stuck.lock().unwrap() = Some(stuck);
        assert_eq!(rig.send(kind, block, 8), BUSY);
        assert_eq!((rig.discarded(), rig.slots.list()), (vec![], vec![0, 1]));
        assert_eq!(rig.config()[5], 8 * BLOCK);
    }
}

#[test]
fn a_restored_device_has_the_blocks_and_their_slots_and_refuses_a_damaged_state() {
    let mut rig = Rig::new(16);
    assert_eq!([rig.send(PLUG, 3, 2), rig.send(PLUG, 15, 1)], [ACK; 2]);
    rig.request(BLOCK).unwrap();
    rig.guest.handle.suspend().unwrap();
    let state = rig.guest.handle.update(|device: &mut Mem| device.save()).unwrap().unwrap();

    let (mut restored, slots) = device();
    restored.restore(state.clone()).unwrap();
    assert_eq!(slots.list(), [0, 1, 3]);
    let mut restored = Rig::of((restored, slots), Via::Pci);
    assert_eq!(restored.config(), rig.config());
    assert_eq!(restored.send(UNPLUG, 3, 2), ACK);

    for (key, value) in [
        ("plugged", json!([{"start": 15, "end": 17}])),
        ("plugged", json!([{"start": 2, "end": 1}])),
        ("plugged", json!([{"start": 0, "end": 2}, {"start": 1, "end": 3}])),
        ("usable_bytes", json!(5 * SLOT)),
        ("requested_bytes", json!(u64::MAX)),
        ("block_bytes", json!(2 * BLOCK)),
    ] {
        let mut damaged = state.clone();
        damaged[key] = value;
        device().0.restore(damaged).unwrap_err();
    }
}

#[test]
fn sizes_that_do_not_fit_and_a_driver_that_may_read_unplugged_blocks_are_refused() {
    for bad in [
        MemOptions { block_bytes: 0, ..options() },
        MemOptions { slot_bytes: BLOCK / 2, ..options() },
        MemOptions { slot_bytes: 3 * BLOCK, ..options() },
        MemOptions { range: 4096..4096 + SLOT, ..options() },
        MemOptions { range: 0..1 << 62, ..options() },
    ] {
        assert!(Mem::new(bad, Arc::<Slots>::default(), Threads::default()).is_err());
    }
    let rig = Rig::new(0);
    let [_] = rig.guest.start_with(Features(rig.guest.offered().0 & !2));
    assert!(rig.guest.needs_reset());
}

#[test]
fn a_request_that_is_cut_short_changes_nothing() {
    let mut rig = Rig::new(16);
    rig.guest.memory.write_obj([PLUG.into(), START, 1], HEADER).unwrap();
    for (request_len, response, response_len) in
        [(23, DATA, 10), (24, DATA, 9), (24, GuestAddress(1 << 40), 10)]
    {
        let response = Buffer::writable(response, response_len);
        rig.queue.submit(&[Buffer::readable(HEADER, request_len), response]);
        assert_eq!(rig.queue.wait().len, 0);
    }
    let status = *rig.status.lock().unwrap();
    assert_eq!((status.plugged_bytes, status.counts.malformed), (0, 3));
}

fn any_request() -> impl Strategy<Value = (u16, u64, u16)> {
    let kind = prop_oneof![6 => Just(PLUG), 4 => Just(UNPLUG), 3 => Just(STATE), 1 => 2..6_u16];
    let address = prop_oneof![
        12 => (0..18_u64).prop_map(|block| START + (block * BLOCK) - BLOCK),
        1 => START..START + SLOT,
        1 => Just(0_u64.wrapping_sub(BLOCK)),
    ];
    (kind, address, prop_oneof![12 => 0..5_u16, 1 => any::<u16>()])
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_requests_are_answered_as_a_set_of_blocks_would(requests in vec(any_request(), 40)) {
        let mut rig = Rig::new(9);
        let mut model = BTreeSet::new();
        for (kind, address, count) in requests {
            let first = address.wrapping_sub(START) / BLOCK;
            let blocks = first..first + u64::from(count);
            let is_valid = address.is_multiple_of(BLOCK) && count > 0 && blocks.end <= 12;
            let plugged = model.range(blocks.clone()).count();
            let is_whole = plugged == usize::from(count);
            let expected = match kind {
                UNPLUG_ALL => {
                    model.clear();
                    (ACK, 0)
                }
                _ if !is_valid => (ERROR, 0),
                PLUG if plugged == 0 && model.len() + usize::from(count) > 9 => (NACK, 0),
                PLUG if plugged == 0 => {
                    model.extend(blocks);
                    (ACK, 0)
                }
                UNPLUG if is_whole => {
                    model.retain(|block| !blocks.contains(block));
                    (ACK, 0)
                }
                STATE if is_whole => (ACK, 0),
                STATE => (ACK, if plugged == 0 { 1 } else { 2 }),
                _ => (ERROR, 0),
            };
            prop_assert_eq!(rig.exchange(kind, address, count), expected);
            let slots: BTreeSet<_> = model.iter().map(|block| block / 4).collect();
            prop_assert_eq!(rig.slots.list(), Vec::from_iter(slots));
            prop_assert_eq!(rig.config()[5], model.len() as u64 * BLOCK);
        }
    }
}
