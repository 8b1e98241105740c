//! What a restored guest finds.

use std::num::NonZeroU64;
use std::time::Duration;

use turnstile::{Disk, HugePages, Rate, SnapshotOptions, Transport};
use turnstile_bare::step::{Check, Load, Provocation, Provoke};

use super::*;
use crate::pick;

#[test]
fn clones_finish_the_reads_that_were_in_flight_and_leave_the_snapshot_as_it_was() {
    const COUNT: u64 = 300;
    let scratch = Scratch::new();
    let load = Step::Load(Load { depth: 32, count: COUNT, check: Check::All, ..Load::default() });
    // The limit keeps a full queue waiting in the device when the snapshot comes.
    let rate = Rate::new(NonZeroU64::MIN, Duration::from_millis(50));
    let disk = Disk::new(scratch.path(DISK)).read_only(true).request_limit(rate);
    for transport in [Transport::Pci, Transport::Mmio] {
        let builder = builder(&scratch, &[Step::Wait, load]).transport(transport).cpus(2);
        let original = Guest::boot(builder.disk(disk.clone()).rng(true).balloon(true));
        original.release();
        let requests = |guest: &Guest| guest.vm.stats().devices[0].total.requests;
        eventually("the disk serves requests", || (requests(&original) > 1).then_some(()));
        original.vm.snapshot(scratch.path("saved")).unwrap();
        let saved = contents(&scratch.path("saved"));

        let mut guests = vec![original];
        guests.extend([(); 2].map(|()| Guest::start(restore(&scratch, "saved"))));
        guests.extend(guests[1].vm.fork(2).unwrap().into_iter().map(Guest::start));
        for guest in &guests {
            guest.vm.set_limits("disk0", None, None).unwrap();
        }
        for guest in &guests {
            assert_eq!(guest.await_end().first(pick!(Measured)).requests, COUNT);
            assert_eq!(guest.vm.stats().devices[0].total.errors, 0);
        }
        assert!(guests[1..].iter().all(|clone| (1..COUNT).contains(&requests(clone))));
        assert_eq!(contents(&scratch.path("saved")), saved);
    }
}

#[test]
fn stop_ends_the_vm_and_a_paused_one_stays_paused() {
    let scratch = Scratch::new();
    let guest = Guest::boot(builder(&scratch, &[Step::Wait, Step::Hello]));
    guest.vm.pause().unwrap();
    guest.release();
    guest.vm.snapshot(scratch.path("first")).unwrap();
    guest.vm.snapshot_with(scratch.path("second"), SnapshotOptions::default().stop(true)).unwrap();
    assert_eq!(guest.vm.try_wait(), Some(End::Stopped));
    assert!(guest.vm.console_tail().ends_with("waiting\n"));
    assert!(matches!(guest.vm.snapshot(scratch.path("third")), Err(turnstile::Error::Ended(_))));
    assert!(!scratch.path("third").exists());
    assert!(Guest::start(restore(&scratch, "second")).finish().stdout.contains("cmdline"));
}

#[test]
fn the_second_restore_maps_what_the_first_has_touched() {
    const PAGES: u64 = 300;
    let scratch = Scratch::new();
    let touch = Step::Provoke(Provoke { by: Provocation::FirstTouch, count: PAGES, address: 0 });
    let guest = Guest::boot(builder(&scratch, &[Step::Wait, touch]).huge_pages(HugePages::Off));
    guest.vm.snapshot(scratch.path("saved")).unwrap();
    assert_eq!(guest.vm.stats().restore, None);
    let run = |restore: Restore| {
        // The byte is there from the start, so the guest ends well within the recording.
        let (reader, mut input) = io::pipe().unwrap();
        input.write_all(b"\n").unwrap();
        let vm = restore.console_input(reader).start().unwrap();
        assert_eq!(vm.wait(), End::Reboot);
        vm.stats().restore.unwrap()
    };

    let first = run(restore(&scratch, "saved"));
    assert_eq!((first.working_set.as_str(), first.working_set_pages), ("recorded", 0));
    assert!(first.fresh_pages >= PAGES && first.copied_pages > 0 && first.read_pages > 0);
    let second = run(restore(&scratch, "saved"));
    assert_eq!(second.working_set, "mapped");
    assert_eq!(second.working_set_pages, first.fresh_pages + first.copied_pages + first.read_pages);
    assert_eq!((second.fresh_pages, second.copied_pages), (0, 0));
    assert_eq!(run(restore(&scratch, "saved").prefault(true)).memory, "copied");

    // A record that a crash has cut short is made again.
    let record = scratch.path("working-sets").read_dir().unwrap().next().unwrap().unwrap().path();
    fs::write(&record, &fs::read(&record).unwrap()[..20]).unwrap();
    assert_eq!(run(restore(&scratch, "saved")).working_set, "recorded");
}

#[test]
fn a_device_that_the_guest_never_had_is_refused() {
    let scratch = Scratch::new();
    Guest::boot(builder(&scratch, &[Step::Wait])).vm.snapshot(scratch.path("saved")).unwrap();
    let refusal = |restore: Restore| restore.prepare().unwrap_err().to_string();
    let net = restore(&scratch, "saved").net(turnstile::Net::tap("tap0"));
    assert_eq!(refusal(net), "--net: the snapshot's guest has only 0 interfaces");
    let vsock = restore(&scratch, "saved").vsock(turnstile::Vsock::new("socket"));
    assert_eq!(refusal(vsock), "--vsock: the snapshot's guest has no such device");
}
