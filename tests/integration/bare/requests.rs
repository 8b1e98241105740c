//! What a disk does with requests, good and bad.

use std::os::unix::fs::MetadataExt;

use turnstile_bare::line::{Completed, Device};
use turnstile_bare::step::{BreakRing, Check, Corruption, Framing, Load, Open, Operation, Request};
use turnstile_bare::{Step, pattern};

use crate::pick;
use crate::support::*;

const OK: u8 = Completed::OK;
const IOERR: u8 = Completed::IOERR;

#[test]
fn data_moves_both_ways_and_is_counted() {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let mut expected = scratch.read(DISK);
        let steps = [read(8, 8192), write(9, 1024, 0xab), flush(), read(8, 8192)];
        let console = run(scratch.vm_with(DISK, &steps).args(["--transport", transport]));

        let disk = console.disk();
        let done = console.completions();
        assert_eq!(disk.transport.to_string(), transport);
        assert_eq!((disk.sectors, disk.block_bytes), (DISK_SECTORS, 512));
        assert_eq!(console.statuses(), [OK; 4]);
        assert_eq!(done[0], read_of(&expected[4096..][..8192]));
        expected[9 * 512..][..1024].fill(0xab);
        assert_eq!(done[3], read_of(&expected[4096..][..8192]));
        assert!(scratch.read(DISK) == expected);
        assert_eq!(console.stderr, "");

        let counters = ["requests", "bytes_read", "bytes_written", "flushes", "errors"];
        assert_eq!(counters.map(|name| scratch.disk_counter(name)), [4, 16384, 1024, 1, 0]);
    }
}

#[test]
fn deep_loads_keep_their_data_in_every_mode() {
    let load = Load { depth: 32, count: 2000, check: Check::All, seed: 7, ..Load::default() };
    let writes = Load { operation: Operation::Write, ..load };
    let large = Load { bytes: 1 << 20, depth: 4, count: 16, ..load };
    let modes = ["engine=auto", "engine=threads", "direct", "direct,engine=threads"];
    for (mode, transport) in modes.into_iter().flat_map(|mode| TRANSPORTS.map(|it| (mode, it))) {
        let scratch = Scratch::new();
        scratch.evict_disk();
        let steps = [load, writes, large].map(Step::Load);
        run(scratch.vm_with(format!("{DISK},{mode}"), &steps).args(["--transport", transport]));

        assert_eq!(scratch.disk_counter("requests"), 4016, "{mode} on {transport}");
        let image = scratch.read(DISK);
        assert!(pattern::all_match(&image, 0), "{mode} on {transport}");
        let mut random = turnstile_bare::random::Random::new(writes.seed);
        for sector in (0..writes.count).map(|_| random.below(DISK_SECTORS / 8) * 8) {
            let data = &image[usize::try_from(sector * 512).unwrap()..];
            assert_eq!(pattern::tag(data, sector), Some(7), "{mode} on {transport}");
        }
    }
}

#[test]
fn on_one_core_the_vcpu_serves_a_busy_disk_within_its_sandbox() {
    turnstile_devices::testing::keep_to_one_core();
    let reads = Load { count: 3000, check: Check::All, seed: 7, phase: true, ..Load::default() };
    let writes = Load { operation: Operation::Write, ..reads };
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let steps = [reads, writes, Load { depth: 5, ..reads }].map(Step::Load);
        let console = run(scratch.vm_with(DISK, &steps).args(["--transport", transport]));

        assert_eq!(console.stderr, "");
        assert!(pattern::all_match(&scratch.read(DISK), 0), "{transport}");
        let stats = scratch.typed_stats();
        assert_eq!(stats.devices[0].total.requests, 9000);
        // Nothing but a doorbell exits to Turnstile during a load.
        let exits = &stats.phases[1].stats.exits.to_vmm;
        assert!(exits["io"] + exits["mmio"] > 100, "{transport}: {exits:?}");
    }
}

#[test]
fn no_doorbell_is_missed_as_polling_starts_and_stops() {
    // The gaps between requests lie on both sides of any sensible polling time.
    let paced = [0, 100_000, 30_000, 10_000, 2000]
        .map(|per_second| Step::Load(Load { count: 500, per_second, ..Load::default() }));
    for (transport, event_idx) in [("pci", true), ("pci", false), ("mmio", true), ("mmio", false)] {
        let scratch = Scratch::new();
        let steps = [&[Step::Open(Open { event_idx, ..Open::default() })], &paced[..]].concat();
        run(scratch.vm_with(DISK, &steps).args(["--transport", transport]));
        assert_eq!(scratch.disk_counter("requests"), 2500);
    }
}

#[test]
fn each_queue_serves_and_counts_its_own_requests() {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let on_queue = |queue| Step::Open(Open { queue, ..Open::default() });
        let steps = [on_queue(3), read(0, 512), read(1, 512), on_queue(1), read(2, 512)];
        let console =
            run(scratch.vm_with("disk.img,queues=4", &steps).args(["--transport", transport]));

        assert_eq!((console.disk().queues, console.statuses()), (4, vec![OK; 3]));
        let queues = &scratch.stats()["devices"][0]["queues"];
        assert_eq!([0, 1, 2, 3].map(|queue| &queues[queue]["requests"]), [0, 1, 0, 2]);
    }
}

#[test]
fn the_root_comes_first_and_disks_follow_in_order() {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        scratch.resize("one", 512);
        scratch.resize("two", 1024);
        let steps =
            [0, 1, 2].map(|disk| [Step::Open(Open { disk, ..Open::default() }), Step::Identify]);
        let console = run(scratch
            .vm(steps.as_flattened())
            .args(["--disk", "one,serial=twenty-bytes-exactly", "--disk", "two"])
            .args(["--rootfs", DISK, "--transport", transport]));

        let sizes: Vec<_> = console.all(pick!(Disk)).iter().map(|disk| disk.sectors).collect();
        assert_eq!(sizes, [DISK_SECTORS, 1, 2]);
        assert_eq!(console.all(pick!(Id)), ["disk0", "twenty-bytes-exactly", "disk2"]);
    }
}

#[test]
fn a_read_only_disk_refuses_changes_and_nothing_else() {
    const F_RO: u64 = 1 << 5;
    let scratch = Scratch::new();
    let before = scratch.read(DISK);
    let zeroes = request(Request::WRITE_ZEROES, 0, 4096);
    let steps = [write(0, 512, 1), zeroes, flush(), read(0, 512), Step::Identify];
    let console = run(&mut scratch.vm_with("disk.img,ro", &steps));

    assert_ne!(console.disk().features & F_RO, 0);
    assert_eq!(console.statuses(), [IOERR, IOERR, OK, OK]);
    assert_eq!(console.first(pick!(Id)), "disk0");
    assert!(scratch.read(DISK) == before);
}

#[test]
fn a_bad_request_gets_its_status_and_changes_nothing() {
    let cases = [
        (read(DISK_SECTORS, 512), IOERR),
        (read(DISK_SECTORS - 1, 1024), IOERR),
        (write(DISK_SECTORS - 1, 1024, 1), IOERR),
        (request(Request::DISCARD, DISK_SECTORS - 8, 8192), IOERR),
        (read(u64::MAX, 512), IOERR),
        // This sector's offset in bytes wraps around to 0.
        (write(1 << 55, 512, 1), IOERR),
        (write(0, 100, 1), IOERR),
        (request(99, 0, 512), Completed::UNSUPP),
        (read(DISK_SECTORS - 1, 512), OK),
    ];
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let before = scratch.read(DISK);
        let steps = cases.map(|case| case.0);
        let console = run(scratch.vm_with(DISK, &steps).args(["--transport", transport]));
        assert_eq!(console.statuses(), cases.map(|case| case.1));
        assert_eq!(scratch.disk_counter("errors"), 8);
        assert!(scratch.read(DISK) == before);
    }
}

#[test]
fn any_framing_and_any_alignment_work_with_and_without_direct() {
    let shapes = [
        (Framing::SplitHeader, 0),
        (Framing::Joined, 0),
        (Framing::Usual, 1),
        (Framing::Joined, 4095),
    ];
    for disk in [DISK, "disk.img,direct", "disk.img,direct,engine=threads"] {
        for (framing, misalign) in shapes {
            let scratch = Scratch::new();
            let mut expected = scratch.read(DISK);
            expected[3 * 512..][..5120].fill(0x5a);
            let steps = [Request::write(3, 5120, 0x5a), Request::read(1, 8192)]
                .map(|request| Step::Request(Request { framing, misalign, ..request }));
            let console = run(&mut scratch.vm_with(disk, &steps));

            let case = format!("{disk}, {framing}, {misalign} bytes off");
            assert_eq!(console.statuses(), [OK, OK], "{case}");
            assert_eq!(console.completions()[1], read_of(&expected[512..][..8192]), "{case}");
            assert!(scratch.read(DISK) == expected, "{case}");
        }
    }
}

#[test]
fn write_zeroes_clears_exactly_its_range() {
    let scratch = Scratch::new();
    let mut expected = scratch.read(DISK);
    expected[5 * 512..][..20 * 512].fill(0);
    let steps = [request(Request::WRITE_ZEROES, 5, 20 * 512), read(0, 16384)];
    let console = run(&mut scratch.vm_with(DISK, &steps));
    assert_eq!(console.completions()[1], read_of(&expected[..16384]));
    assert!(scratch.read(DISK) == expected);
}

#[test]
fn discard_gives_space_back_and_keeps_the_size() {
    let scratch = Scratch::new();
    scratch.evict_disk();
    let console = run(&mut scratch.vm_with(DISK, &[request(Request::DISCARD, 0, 2 << 20)]));
    assert_eq!(console.statuses(), [OK]);
    let metadata = scratch.path(DISK).metadata().unwrap();
    assert_eq!(metadata.len(), DISK_BYTES as u64);
    assert!(metadata.blocks() < DISK_SECTORS * 3 / 4, "{} blocks", metadata.blocks());
    assert!(pattern::all_match(&scratch.read(DISK)[2 << 20..], DISK_SECTORS / 2));
}

#[test]
fn a_broken_ring_needs_a_reset_and_works_after_one() {
    let corruptions = [Corruption::IndexJump, Corruption::WildHead, Corruption::Loop];
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let steps = corruptions.map(|by| Step::BreakRing(BreakRing { by }));
        let console = run(scratch.vm_with(DISK, &steps).args(["--transport", transport]));

        let flagged =
            console.all(pick!(Device)).into_iter().map(|it| it.status & Device::NEEDS_RESET);
        assert_eq!(flagged.collect::<Vec<_>>(), [Device::NEEDS_RESET; 3]);
        assert_eq!(console.completions(), [read_of(&scratch.read(DISK)[..512]); 3]);
        assert_eq!(scratch.disk_counter("errors"), 3);
    }
}
