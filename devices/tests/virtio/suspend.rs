//! Disks, entropy and pmem across a suspension.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, wait_until};
use turnstile_devices::virtio::block::{Block, Engine, Image, OpenOptions};
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::virtio::rng::Rng;
use turnstile_devices::virtio::{Features, VirtioDevice};
use turnstile_devices::window::Window;
use turnstile_sys::threads::Threads;

use crate::rig::*;

const EVENT_IDX: u64 = 1 << 29;
const READ_SECTOR: [Buffer; 2] = [
    Buffer { address: HEADER, len: 16, writable: false },
    Buffer { address: DATA, len: 513, writable: true },
];

fn once_an_hour() -> Option<Rate> {
    Some(Rate::new(NonZeroU64::MIN, Duration::from_hours(1)))
}

fn take_answers(queue: &mut DriverQueue) -> u64 {
    std::iter::from_fn(|| queue.poll()).count() as u64
}

#[test]
fn a_disk_finishes_what_it_has_taken_and_serves_the_rest_after_resuming() {
    let engines = [(Engine::Auto, true), (Engine::Threads, true), (Engine::Mmap, false)];
    for (engine, direct) in engines {
        let mut rig = Rig::with(Via::Pci, |open, options| {
            open.direct = direct;
            options.engine = engine;
        });
        rig.put(HEADER, &header(READ, 0));
        let chain = [READ_SECTOR[0], Buffer::writable(DATA, (64 << 10) + 1)];
        for round in 0..3 {
            for _ in 0..100 {
                rig.queue.submit(&chain);
            }
            wait_until(|| rig.counters[0].requests.get() > 101 * round);
            rig.guest.handle.suspend().unwrap();
            rig.queue.submit(&chain);
            rig.guest.assert_untouched(|| {});
            assert!(rig.counters[0].requests.get() >= rig.counters[0].deferred.get());

            rig.guest.handle.resume().unwrap();
            assert!((0..101).all(|_| rig.queue.wait().len == (64 << 10) + 1));
        }
        assert!(rig.get(DATA, 64 << 10) == original()[..64 << 10]);
        assert_eq!((rig.counters[0].requests.get(), rig.counters[0].errors.get()), (303, 0));
    }
}

#[test]
fn throttled_requests_are_answered_with_an_interrupt_and_their_debt_stays() {
    let mut rig = Rig::with(Via::Mmio, |_, options| options.limits.operations = once_an_hour());
    rig.read(0, 512).unwrap();
    wait_until(|| rig.guest.hypervisor.take_interrupts(Guest::LINE) == 1);
    rig.queue.want_interrupt(true);
    for _ in 0..3 {
        rig.queue.submit(&READ_SECTOR);
    }
    wait_until(|| rig.counters[0].throttled.get() == 3);
    rig.guest.handle.suspend().unwrap();
    assert_eq!(take_answers(&mut rig.queue), 3);
    assert_eq!(rig.guest.hypervisor.take_interrupts(Guest::LINE), 1);

    rig.guest.handle.resume().unwrap();
    rig.queue.submit(&READ_SECTOR);
    wait_until(|| rig.counters[0].throttled.get() == 4);
}

#[test]
fn a_polled_queue_is_left_with_its_doorbell_on() {
    for declined in [0, EVENT_IDX] {
        let mut rig = Rig::new(Via::Mmio);
        [rig.queue] = rig.guest.start_with(Features(rig.guest.offered().0 & !declined));
        for _ in 0..20 {
            rig.read(0, 512).unwrap();
            rig.guest.handle.suspend().unwrap();
            assert!(rig.queue.wants_doorbell());
            rig.guest.handle.resume().unwrap();
        }
    }
}

#[test]
fn a_suspended_disk_can_be_reset_started_changed_and_dropped() {
    for via in [Via::Mmio, Via::Pci] {
        let mut rig = Rig::new(via);
        let handle = rig.guest.handle.clone();
        rig.read(0, 512).unwrap();
        handle.suspend().unwrap();
        handle.suspend().unwrap();
        [rig.queue] = rig.guest.start();
        rig.queue.submit(&READ_SECTOR);
        rig.guest.assert_untouched(|| {
            Block::replace_image(&handle, rig.image.path(), || rig.image.reopen()).unwrap();
        });
        handle.resume().unwrap();
        handle.resume().unwrap();
        assert_eq!(rig.queue.wait().len, 513);

        handle.suspend().unwrap();
        drop(rig.guest);
        handle.resume().unwrap();
        // The device has released its lock, although there is a handle.
        Image::open(rig.image.path(), OpenOptions::default()).unwrap();
    }
}

#[test]
fn a_ring_that_was_reset_or_broken_is_not_served_after_resuming() {
    for is_broken in [false, true] {
        let mut rig = Rig::new(Via::Pci);
        rig.put(HEADER, &header(READ, 0));
        if is_broken {
            rig.queue.submit(&READ_SECTOR[..1]);
            wait_until(|| rig.guest.needs_reset());
        }
        rig.guest.handle.suspend().unwrap();
        rig.queue.submit(&READ_SECTOR);
        if !is_broken {
            rig.guest.reset();
        }
        rig.guest.assert_untouched(|| rig.guest.handle.resume().unwrap());
        [rig.queue] = rig.guest.start();
        rig.read(0, 512).unwrap();
    }
}

#[test]
fn entropy_and_pmem_give_the_answer_that_a_limit_holds_and_then_wait() {
    fn check(device: impl VirtioDevice, request: &[Buffer]) {
        let counters = device.queue_counters()[0].clone();
        let (_, limiter) = device.limiters().remove(0);
        limiter.set(Limits { bytes: None, operations: once_an_hour() });
        let guest = Guest::new(device, Via::Pci);
        let [mut queue] = guest.start();
        for _ in 0..3 {
            queue.submit(request);
        }
        wait_until(|| counters.throttled.get() == 1);
        guest.handle.suspend().unwrap();
        guest.assert_untouched(|| limiter.set(Limits::default()));
        assert_eq!(take_answers(&mut queue), 2);
        guest.handle.resume().unwrap();
        assert_eq!(queue.wait().len, 4);
        assert_eq!((counters.requests.get(), counters.errors.get()), (3, 0));
    }

    check(Rng::new("rng".into(), Threads::default()), &[Buffer::writable(DATA, 4)]);
    let file = new_image(&[0; 4096]);
    let image = Image::open(file.path(), OpenOptions::default()).unwrap();
    let window = Arc::new(Window::new(0..Pmem::ALIGNMENT).unwrap());
    let pmem = Pmem::new("pmem".into(), image, &window, None, Threads::default()).unwrap();
    check(pmem, &[Buffer::readable(HEADER, 4), Buffer::writable(DATA, 4)]);
}
