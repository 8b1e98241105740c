//! A disk whose thread has no core of its own, so that the thread that rings the doorbell serves it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};
use turnstile_devices::testing::{Buffer, Via, keep_to_one_core, wait_until};
use turnstile_devices::virtio::block::{Block, Engine};
use vm_memory::Address;

use crate::rig::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Offers `count` reads of one sector each, and checks the answers.
fn read_burst(rig: &mut Rig, count: u64) {
    for index in 0..count {
        let at = HEADER.unchecked_add(16 * index);
        rig.put(at, &header(READ, index));
        let data = Buffer::writable(DATA.unchecked_add(512 * index), 512);
        let status = Buffer::writable(STATUS.unchecked_add(index), 1);
        rig.queue.submit(&[Buffer::readable(at, 16), data, status]);
    }
    let deadline = Instant::now() + TIMEOUT;
    for _ in 0..count {
        while rig.queue.poll().is_none() {
            assert!(Instant::now() < deadline, "a request was not answered");
            std::thread::yield_now();
        }
    }
}

/// A busy guest, once the hypervisor has stopped listening for its doorbell.
fn served_on_vcpu(via: Via) -> Rig {
    served_on_vcpu_with(via, Engine::Auto)
}

fn served_on_vcpu_with(via: Via, engine: Engine) -> Rig {
    keep_to_one_core();
    let mut rig = Rig::with(via, |_, options| options.engine = engine);
    let deadline = Instant::now() + TIMEOUT;
    while rig.guest.hypervisor.has_doorbells() {
        assert!(Instant::now() < deadline, "the queue's thread has kept the doorbell");
        read_burst(&mut rig, 1);
    }
    rig
}

#[test]
fn a_guest_that_sends_eight_requests_singly_comes_to_ring_once_for_them() {
    for via in [Via::Mmio, Via::Pci] {
        let mut rig = served_on_vcpu(via);
        let counters = Arc::clone(&rig.counters[0]);
        let deadline = Instant::now() + TIMEOUT;
        let mut bursts_with_one_doorbell = 0;
        while bursts_with_one_doorbell < 20 {
            assert!(Instant::now() < deadline, "no batches form");
            let before = counters.notifications.get();
            read_burst(&mut rig, 8);
            let rang_once = counters.notifications.get() == before + 1;
            bursts_with_one_doorbell = if rang_once { bursts_with_one_doorbell + 1 } else { 0 };
        }
        assert_eq!(rig.get(DATA, 8 * 512), original()[..8 * 512]);

        // The queue now expects more than comes, and the guest does not ring.
        assert_eq!(rig.read(3, 512).unwrap(), original()[3 * 512..][..512]);
        wait_until(|| rig.queue.wants_doorbell());
    }
}

#[test]
fn what_may_block_is_left_to_the_queues_thread_which_takes_the_doorbell_back_if_that_goes_on() {
    let mut rig = served_on_vcpu(Via::Pci);
    assert_eq!(rig.send(WRITE, 5, &[7; 512]), OK);
    assert_eq!(rig.request(FLUSH, 0, &[]), OK);
    fadvise(&rig.image, 0, None, Advice::DontNeed).unwrap();
    assert_eq!(rig.read(5, 512).unwrap(), [7; 512]);
    for _ in 0..300 {
        assert_eq!(rig.request(FLUSH, 0, &[]), OK);
    }
    assert!(rig.guest.hypervisor.has_doorbells());
}

#[test]
fn a_pause_a_new_image_and_a_reset_take_the_queue_from_the_vcpu() {
    let mut rig = served_on_vcpu(Via::Pci);
    rig.guest.handle.suspend().unwrap();
    assert!(rig.queue.wants_doorbell());
    rig.put(HEADER, &header(READ, 0));
    rig.queue.submit(&[Buffer::readable(HEADER, 16), Buffer::writable(DATA, 513)]);
    rig.guest.assert_untouched(|| {});
    assert_eq!(rig.queue.poll(), None);
    rig.guest.handle.resume().unwrap();
    assert_eq!(rig.queue.wait().len, 513);

    let mut rig = served_on_vcpu(Via::Pci);
    let next = new_image(&[4; 4096]);
    Block::replace_image(&rig.guest.handle, next.path(), || next.reopen()).unwrap();
    assert_eq!(rig.read(1, 512).unwrap(), [4; 512]);

    let mut rig = served_on_vcpu(Via::Mmio);
    [rig.queue] = rig.guest.start();
    assert!(rig.guest.hypervisor.has_doorbells());
    assert_eq!(rig.read(0, 512).unwrap(), original()[..512]);
}

#[test]
fn a_ring_that_breaks_on_the_vcpu_asks_for_a_reset() {
    let mut rig = served_on_vcpu(Via::Pci);
    rig.queue.submit(&[Buffer::readable(HEADER, 16)]);
    wait_until(|| rig.guest.needs_reset());
}

#[test]
fn a_vcpu_that_blocks_sigbus_survives_a_mapped_image_that_shrinks_and_blocks_it_again() {
    let change_mask = |how| {
        // SAFETY: zeroes are an empty set, and the calls touch these two sets alone.
        unsafe {
            let [mut sigbus, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
            libc::sigaddset(&raw mut sigbus, libc::SIGBUS);
            libc::pthread_sigmask(how, &raw const sigbus, &raw mut before);
            libc::sigismember(&raw const before, libc::SIGBUS) == 1
        }
    };
    change_mask(libc::SIG_BLOCK);
    let mut rig = served_on_vcpu_with(Via::Pci, Engine::Mmap);
    for _ in 0..200 {
        read_burst(&mut rig, 1);
    }
    rig.image.as_file().set_len(4096).unwrap();
    assert_eq!(rig.read(100, 512), Err(IOERR));
    assert!(change_mask(libc::SIG_UNBLOCK));
}

#[test]
fn no_request_is_forgotten_as_the_queue_goes_back_and_forth() {
    let mut rig = served_on_vcpu(Via::Pci);
    for round in 0..40 {
        for _ in 0..100 {
            read_burst(&mut rig, 3 + round % 5);
        }
        for _ in 0..40 + round {
            read_burst(&mut rig, 1 + round % 2);
            assert_eq!(rig.request(FLUSH, 0, &[]), OK);
        }
    }
}
