//! What the tests of several devices share.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use turnstile_devices::testing::{DriverQueue, Guest};
use turnstile_sys::threads::Threads;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

pub const HEADER: GuestAddress = GuestAddress(0x10_0000);
pub const TABLE: GuestAddress = GuestAddress(0x11_0000);
pub const DATA: GuestAddress = GuestAddress(0x20_0000);

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Waits for a spell in which `threads` do not run at all. Only endless work fails.
#[track_caller]
pub fn assert_comes_to_rest(threads: &Threads) {
    let rests = |_| {
        let before = threads.times().unwrap();
        std::thread::sleep(Duration::from_millis(100));
        threads.times().unwrap() == before
    };
    assert!((0..600).any(rests), "the device never came to rest");
}

/// Mostly plausible, so that the checks behind the first one are reached too.
pub fn descriptor() -> impl Strategy<Value = Descriptor> {
    let end = u64::from(Guest::MEMORY_BYTES);
    let address = prop_oneof![4 => Just(HEADER.0), 4 => Just(DATA.0), 2 => Just(TABLE.0), 1 => end - 600..end + 1, 1 => any::<u64>()];
    let len = prop_oneof![3 => Just(16), 3 => Just(512), 2 => Just(513), 2 => 0..130_u32, 1 => any::<u32>()];
    let flags = prop_oneof![6 => 0..4_u16, 2 => 4..8_u16, 1 => any::<u16>()];
    let next = prop_oneof![8 => 0..8_u16, 1 => any::<u16>()];
    (address, len, flags, next)
        .prop_map(|(address, len, flags, next)| Descriptor::new(address, len, flags, next))
}

pub fn head() -> impl Strategy<Value = u16> {
    prop_oneof![9 => 0..8_u16, 1 => any::<u16>()]
}

/// Writes the start of a queue's own table, and an indirect one at [`TABLE`].
pub fn lay_out(guest: &Guest, queue: &DriverQueue, table: &[Descriptor], indirect: &[Descriptor]) {
    let bytes: Vec<_> = indirect.iter().flat_map(ByteValued::as_slice).copied().collect();
    guest.memory.write_slice(&bytes, TABLE).unwrap();
    for (index, descriptor) in (0..).zip(table) {
        queue.set_descriptor(index, *descriptor);
    }
}
