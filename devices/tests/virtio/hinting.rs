//! The balloon's free page hinting.

use std::sync::{Arc, Mutex};

use proptest::collection::vec;
use proptest::prelude::*;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::balloon::{Balloon, BalloonOptions, Hinting, Refusal, Status};
use vm_memory::{Address, Bytes, GuestAddress};

use crate::balloon::{FIRST_FRAME, balloon_with, discarded_frames, guest_with};
use crate::support::{HEADER, descriptor, head, lay_out, seeded};

struct Rig {
    guest: Guest,
    hints: DriverQueue,
    reports: DriverQueue,
    status: Arc<Mutex<Status>>,
}

/// Without statistics, the hints come on the third queue and the reports on the fourth.
fn hinting_balloon() -> Balloon {
    let defaults = BalloonOptions::default();
    balloon_with(BalloonOptions { free_page_hinting: true, statistics_interval: None, ..defaults })
}

fn page(number: u64) -> Buffer {
    Buffer::writable(FIRST_FRAME.unchecked_add(number << 12), 4096)
}

impl Rig {
    fn new(via: Via) -> Self {
        let device = hinting_balloon();
        let status = device.status();
        let guest = guest_with(device, via);
        let [_, _, hints, reports] = guest.start();
        Self { guest, hints, reports, status }
    }

    fn start(&self, acknowledge_on_stop: bool) -> u32 {
        let start = |device: &mut Balloon| device.start_hinting(acknowledge_on_stop);
        self.guest.handle.update(start).unwrap().unwrap();
        self.host_cmd()
    }

    fn host_cmd(&self) -> u32 {
        u32::from_le_bytes(self.guest.config(8))
    }

    fn send_id(&mut self, id: u32) {
        self.guest.memory.write_obj(id, HEADER).unwrap();
        self.send(Buffer::readable(HEADER, 4));
    }

    /// The answer is there when the doorbell returns.
    fn send(&mut self, buffer: Buffer) {
        self.hints.submit(&[buffer]);
        self.hints.poll().unwrap();
    }
}

#[test]
fn only_the_hints_of_the_current_run_are_discarded_and_before_their_doorbell_returns() {
    for via in [Via::Mmio, Via::Pci] {
        let mut rig = Rig::new(via);
        rig.send(page(0));
        let first = rig.start(false);
        rig.send(page(1));
        rig.send_id(first);
        rig.send(page(2));
        let second = rig.start(false);
        rig.send(page(3));
        rig.send_id(second);
        rig.send(page(4));
        rig.guest.handle.update(Balloon::stop_hinting).unwrap().unwrap();
        rig.send(page(5));
        assert_eq!([first, second, rig.host_cmd()], [2, 3, Hinting::DONE]);
        assert_eq!(discarded_frames(&rig.guest), [1026, 1028]);

        rig.reports.submit(&[page(6)]);
        rig.reports.wait();
        let counts = rig.status.lock().unwrap().counts;
        assert_eq!((counts.hints.requests, counts.hints.freed_bytes), (2, 8192));
        assert_eq!((counts.reports.requests, counts.reports.freed_bytes), (1, 4096));
    }
}

#[test]
fn a_hint_that_the_guest_may_have_taken_back_is_kept() {
    let mut rig = Rig::new(Via::Pci);
    let run = rig.start(false);
    rig.send_id(run);
    rig.guest.handle.suspend().unwrap();
    rig.guest.assert_untouched(|| {});
    rig.hints.submit(&[page(0)]);
    assert_eq!(rig.hints.poll(), None);
    rig.guest.handle.resume().unwrap();
    rig.hints.poll().unwrap();

    rig.hints.submit_together(&[page(1), page(2)]);
    assert_eq!(discarded_frames(&rig.guest), [1026]);
}

#[test]
fn the_end_of_a_run_is_acknowledged_only_if_that_was_asked_for_that_run() {
    let mut rig = Rig::new(Via::Mmio);
    rig.hints.want_interrupt(false);
    let held = rig.start(false);
    rig.send_id(held);
    rig.send_id(Hinting::STOP);
    assert_eq!(rig.host_cmd(), held);

    let replaced = rig.start(true);
    rig.send_id(replaced);
    let last = rig.start(true);
    rig.send_id(Hinting::STOP);
    assert_eq!(rig.host_cmd(), last);

    rig.send_id(last);
    rig.guest.hypervisor.take_interrupts(Guest::LINE);
    rig.send_id(Hinting::STOP);
    assert_eq!(rig.guest.hypervisor.take_interrupts(Guest::LINE), 1);
    let hinting = rig.status.lock().unwrap().hinting.unwrap();
    assert_eq!((hinting.host_cmd, hinting.guest_cmd), (Hinting::DONE, Some(Hinting::STOP)));
}

#[test]
fn a_restore_ends_the_run_and_the_next_has_a_new_id() {
    let rig = Rig::new(Via::Pci);
    let run = rig.start(false);
    rig.guest.handle.suspend().unwrap();
    let state = rig.guest.handle.update(|device: &mut Balloon| device.save()).unwrap().unwrap();

    let restored = Rig::new(Via::Mmio);
    let handle = &restored.guest.handle;
    handle.suspend().unwrap();
    handle.update(|device: &mut Balloon| device.restore(state)).unwrap().unwrap();
    restored.guest.hypervisor.take_interrupts(Guest::LINE);
    handle.resume().unwrap();
    assert_eq!(restored.guest.hypervisor.take_interrupts(Guest::LINE), 1);
    assert_eq!(restored.host_cmd(), Hinting::DONE);
    assert_eq!(restored.start(true), run + 1);
}

#[test]
fn hinting_needs_the_option_and_a_driver() {
    assert_eq!(balloon_with(Default::default()).start_hinting(true), Err(Refusal::NoHinting));
    let rig = Rig::new(Via::Pci);
    rig.start(false);
    rig.guest.reset();
    assert_eq!(rig.host_cmd(), Hinting::STOP);
    assert_eq!(rig.guest.handle.update(Balloon::stop_hinting).unwrap(), Err(Refusal::NotActive));
}

#[test]
fn a_hint_outside_ram_fails() {
    let mut rig = Rig::new(Via::Pci);
    let run = rig.start(false);
    rig.send_id(run);
    for address in [Guest::WINDOW, u64::MAX - 100] {
        rig.send(Buffer::writable(GuestAddress(address), 4096));
    }
    assert_eq!(rig.status.lock().unwrap().counts.hints.failures, 2);
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_chain_is_answered_or_breaks_the_ring(
        table in vec(descriptor(), 8),
        indirect in vec(descriptor(), 8),
        head in head(),
    ) {
        let mut rig = Rig::new(Via::Mmio);
        let run = rig.start(true);
        rig.send_id(run);
        lay_out(&rig.guest, &rig.hints, &table, &indirect);
        rig.hints.offer(head);
        prop_assert!(rig.hints.poll().is_some() != rig.guest.needs_reset());
    }
}
