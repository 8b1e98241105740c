//! Whatever the guest sends, the server lives, and stays in its directory.

use std::cell::RefCell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::io::Errno;
use vhost::VhostBackend;
use virtio_queue::desc::split::Descriptor;

use crate::guest::Buffer::{Readable, Writable};
use crate::guest::*;
use crate::site::{Site, snapshot};

fn run<S: Strategy>(cases: u32, guest: &mut Guest, inputs: S, act: impl Fn(&mut Guest, S::Value)) {
    let rng_seed = RngSeed::Fixed(1);
    let config = Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let guest = RefCell::new(guest);
    let case = |input| {
        let guest = &mut **guest.borrow_mut();
        act(guest, input);
        prop_assert!(guest.getattr(ROOT).is_ok());
        Ok(())
    };
    TestRunner::new(config).run(&inputs, case).unwrap();
}

/// An opcode, a node, and a body of numbers and names that often mean something.
fn requests() -> impl Strategy<Value = (u32, u64, Vec<u8>)> {
    // Nothing between 64 KiB and what no file system allows, so that the disk cannot fill.
    let word =
        prop_oneof![4 => 0..6u64, 1 => select(&[4096, 0o1102, 0xffff, 1 << 63, u64::MAX][..])];
    let name = select(&["file", "dir", "up", "new", "..", "../secret", "user.a", ""][..]);
    let body = (vec(word, 0..12), vec(name, 0..3), 0..40usize).prop_map(|(words, names, cut)| {
        let words = words.into_iter().flat_map(u64::to_le_bytes);
        let mut body: Vec<u8> = words.chain(names.into_iter().flat_map(c)).collect();
        body.truncate(body.len().saturating_sub(if cut < 4 { cut } else { 0 }));
        body
    });
    let remounts = [Opcode::Init as u32, Opcode::Destroy as u32];
    let opcode = prop_oneof![50 => 0..56u32, 1 => any::<u32>()]
        .prop_filter("the nodes would go", move |opcode| !remounts.contains(opcode));
    (opcode, 0..6u64, body)
}

#[test]
fn random_requests_get_sound_replies_and_change_only_what_they_may() {
    for read_only in [false, true] {
        let site = Site::new();
        std::fs::create_dir(site.path("dir")).unwrap();
        std::os::unix::fs::symlink("../secret", site.path("up")).unwrap();
        let before = (site.surroundings(), snapshot(&site.share()));
        let (_server, mut guest) = site.serve_with(|it| (it.read_only, it.dax) = (read_only, true));
        for name in ["file", "dir", "up"].repeat(100) {
            guest.node(name);
        }
        guest.open_path("file", if read_only { READ_ONLY } else { READ_WRITE });
        guest.open_path("dir", READ_ONLY);
        run(5000, &mut guest, requests(), |guest, (opcode, node, body)| {
            match guest.send(&guest.message(opcode, node, &[&body])) {
                0 => assert!([2, 36, 41, 42].contains(&opcode), "only these have no reply"),
                written => drop(guest.reply(written)),
            }
        });
        assert_eq!(site.surroundings(), before.0);
        assert_eq!(snapshot(&site.share()) == before.1, read_only);
    }
}

#[test]
fn random_chains_come_back() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(|options| options.read_only = true);
    let address = select(&[REQUEST, REPLY, SEAM - 8, RAM - 8, RAM, u64::MAX - 4][..]);
    let len = select(&[0, 1, 15, 16, 40, 64, 80, 4096, u32::MAX][..]);
    let chains = (requests(), any::<u32>(), vec((address, len, 0..8u16, 0..5u16), 5));
    run(3000, &mut guest, chains, |guest, ((opcode, node, body), claimed, descriptors)| {
        guest.store(REQUEST, &guest.message(opcode, node, &[&body]));
        guest.store(REQUEST, (claimed >> (claimed % 32)).as_slice());
        for (index, (address, len, flags, next)) in (0..).zip(descriptors) {
            guest.rings[1].describe(index, Descriptor::new(address, len, flags, next));
        }
        guest.rings[1].publish(0);
        assert_eq!(guest.rings[1].next_used().0, 0);
    });
}

#[test]
fn sizes_are_checked_against_the_buffers() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let fh = guest.open_path("file", READ_WRITE);
    assert_eq!(guest.read(fh, 0, u32::MAX), Err(Errno::INVAL));
    assert_eq!(guest.read(fh, u64::MAX, 1), Err(Errno::INVAL));
    let write = WriteIn { fh, size: 1 << 30, ..Default::default() };
    let message = guest.message(Opcode::Write as u32, 0, &[write.as_slice()]);
    let written = guest.send(&message);
    assert_eq!(guest.reply(written), Err(Errno::INVAL));
    let far = Readable(1 << 40, 1 << 30);
    let written = guest.exchange(&[Readable(REQUEST, message.len()), far, Writable(REPLY, 24)]);
    assert_eq!(guest.reply(written), Err(Errno::INVAL));
    assert_eq!(site.text("file"), "contents");
}

#[test]
fn a_broken_queue_is_reported_and_works_after_a_reset() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let breakages: [fn(&mut Guest); 3] = [
        |guest| guest.rings[1].advance(1000),
        |guest| guest.rings[1].publish(1000),
        |guest| guest.frontend.set_vring_num(1, 3).unwrap(),
    ];
    for breakage in breakages {
        breakage(&mut guest);
        guest.rings[1].await_error();
        guest.reset();
        assert_eq!(guest.lookup(ROOT, "file").unwrap().attr.size, 8);
    }
}
