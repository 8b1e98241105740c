//! Whatever a guest writes, the device answers or asks for a reset, and works after one.

use std::os::fd::AsFd;

use proptest::collection::vec;
use proptest::prelude::*;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::rng::Rng;
use turnstile_devices::window::Access;
use turnstile_sys::threads::Threads;
use virtio_queue::desc::split::Descriptor;
use vm_memory::GuestAddress;

use crate::rig::*;
use crate::support::{descriptor, head, lay_out, seeded};

fn assert_works_after_reset(mut rig: Rig) {
    [rig.queue] = rig.guest.start();
    assert!(!rig.counters[0].last_error().unwrap_or_default().contains("panicked"));
    assert!(!rig.guest.needs_reset());
    assert_eq!(rig.read(0, 512).unwrap(), rig.contents()[..512]);
    assert_eq!(rig.contents().len(), original().len());
}

/// An offset, the bytes there, and whether they are written or read.
fn access(offset: impl Strategy<Value = u64>) -> impl Strategy<Value = (u64, Vec<u8>, bool)> {
    let value = prop_oneof![0..16_u64, Just(u64::MAX), any::<u64>()];
    let len = prop_oneof![Just(1), Just(2), Just(4), Just(4), Just(8), 0..8_usize];
    (offset, value, len, prop::bool::weighted(0.8)).prop_map(|(offset, value, len, writes)| {
        (offset, value.to_le_bytes()[..len].to_vec(), writes)
    })
}

fn make(device: &dyn turnstile_devices::bus::BusDevice, accesses: Vec<(u64, Vec<u8>, bool)>) {
    for (offset, mut data, writes) in accesses {
        if writes { device.write(offset, &data) } else { device.read(offset, &mut data) }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_descriptors_get_an_answer_or_a_demand_for_reset(
        table in vec(descriptor(), 8),
        indirect in vec(descriptor(), 8),
        kind in 0..16_u32,
        sector in prop_oneof![0..SECTORS + 2, any::<u64>()],
        heads in vec(head(), 1..8),
    ) {
        let mut rig = Rig::with(Via::Mmio, |_, options| options.cache = turnstile_devices::virtio::block::Cache::Unsafe);
        rig.put(HEADER, &header(kind, sector));
        lay_out(&rig.guest, &rig.queue, &table, &indirect);
        for head in heads {
            rig.queue.offer(head);
            wait_until(|| rig.queue.poll().is_some() || rig.guest.needs_reset());
        }
        assert_works_after_reset(rig);
    }

    #[test]
    fn any_request_for_entropy_gets_an_answer_or_a_demand_for_reset(
        table in vec(descriptor(), 8),
        indirect in vec(descriptor(), 8),
        heads in vec(head(), 1..8),
    ) {
        let rng = Rng::new("rng".into(), Threads::default());
        let counters = rng.queue_counters()[0].clone();
        let guest = Guest::new(rng, Via::Mmio);
        let [mut queue] = guest.start();
        lay_out(&guest, &queue, &table, &indirect);
        for head in heads {
            queue.offer(head);
            wait_until(|| queue.poll().is_some() || guest.needs_reset());
        }
        [queue] = guest.start();
        assert!(!counters.last_error().unwrap_or_default().contains("panicked"));
        queue.submit(&[Buffer::writable(DATA, 16)]);
        assert_eq!(queue.wait().len, 16);
    }

    #[test]
    fn mmio_registers_survive_any_accesses(
        accesses in vec(access(prop_oneof![4 => (0..0x48_u64).prop_map(|word| 4 * word), 1 => 0..0x1000_u64]), 1..200),
    ) {
        let rig = Rig::with(Via::Mmio, |open, _| open.read_only = true);
        make(&*rig.guest.registers, accesses);
        // A queue that was started on stray addresses may have written anywhere in the guest.
        assert_works_after_reset(rig);
    }

    #[test]
    fn pci_registers_survive_any_accesses(
        bar in vec(access((0..8_u64, 0..0x40_u64).prop_map(|(page, offset)| page << 12 | offset)), 1..200),
        config in vec(access(prop_oneof![4 => Guest::SLOT..Guest::SLOT + 0x100, 1 => 0..1_u64 << 20]), 1..200),
        ports in vec(access(0..8_u64), 1..20),
    ) {
        let rig = Rig::with(Via::Pci, |open, _| open.read_only = true);
        let ecam = rig.guest.pci.ecam();
        make(&*rig.guest.registers, bar);
        make(&*ecam, config);
        make(&*rig.guest.pci.config_ports(), ports);
        let port = Guest::PORT.into();
        for (register, value) in [(0x10, Guest::BASE), (0x14, 0), (0x20, port), (0x04, 7)] {
            ecam.write(Guest::SLOT + register, &value.to_le_bytes()[..4]);
        }
        assert_works_after_reset(rig);
    }
}

fn offer_table(queue: &mut DriverQueue, address: u64, len: u32) -> u16 {
    const INDIRECT: u16 = 4;
    queue.set_descriptor(0, Descriptor::new(address, len, INDIRECT, 0));
    queue.offer(0)
}

#[test]
fn each_way_to_break_a_ring_demands_a_reset_and_says_why() {
    type Break = fn(&mut DriverQueue) -> u16;
    let ways: [(Break, &str); 8] = [
        (|queue| queue.offer(DriverQueue::SIZE), "does not end"),
        (|queue| queue.submit(&[Buffer::readable(HEADER, 16)]), "no room for its status"),
        (
            |queue| queue.submit(&[Buffer::writable(DATA, 1), Buffer::readable(HEADER, 16)]),
            "after a writable",
        ),
        (
            |queue| {
                queue.set_descriptor(0, Descriptor::new(HEADER.0, 16, 1, 0));
                queue.offer(0)
            },
            "does not end",
        ),
        // Indirect tables: cut short, past the end of RAM, and one that refers to itself.
        (|queue| offer_table(queue, TABLE.0, 17), "does not end"),
        (|queue| offer_table(queue, u64::from(Guest::MEMORY_BYTES) - 16, 32), "does not end"),
        (|queue| offer_table(queue, queue.areas()[0].0, 16), "does not end"),
        (
            |queue| {
                let buffer = Buffer::writable(DATA, 1);
                queue.submit_together(&vec![buffer; usize::from(DriverQueue::SIZE) + 1]);
                0
            },
            "more requests in flight",
        ),
    ];
    for (break_ring, reason) in ways {
        let mut rig = Rig::new(Via::Pci);
        break_ring(&mut rig.queue);
        wait_until(|| rig.guest.needs_reset());
        assert!(rig.counters[0].last_error().unwrap().contains(reason), "{reason}");
        assert_works_after_reset(rig);
    }
}

#[test]
fn buffers_in_a_window_work_where_a_file_is_behind_them_and_fail_where_none_is() {
    for (direct, misalign) in [(false, 0), (true, 0), (true, 1)] {
        let mut rig = Rig::with(Via::Pci, |open, _| open.direct = direct);
        let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        file.set_len(8192).unwrap();
        let map = |offset, writable| {
            rig.guest.window.map(
                offset,
                0x8000,
                file.as_fd(),
                0,
                Access { writable, populate: false },
            )
        };
        map(0, true).and(map(0x8000, false)).unwrap();
        let at = |offset| GuestAddress(Guest::WINDOW + offset + misalign);

        assert_eq!(rig.request(READ, 8, &[Buffer::writable(at(0), 4096)]), OK);
        assert_eq!(rig.request(WRITE, 0, &[Buffer::readable(at(0x8000), 4096)]), OK);
        // Past the file's end, read-only, and unmapped.
        for offset in [0x4000, 0x8000, 0x10_0000] {
            assert_eq!(rig.request(READ, 0, &[Buffer::writable(at(offset), 4096)]), IOERR);
            rig.queue.submit(&[Buffer::readable(at(offset), 16), Buffer::writable(at(offset), 1)]);
            rig.queue.wait();
        }
        assert_eq!(rig.request(WRITE, 0, &[Buffer::readable(at(0x4000), 4096)]), IOERR);
        assert_eq!(rig.contents()[..4096], original()[4096..8192]);
    }
}
