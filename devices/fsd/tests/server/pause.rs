//! A VMM that pauses stops each queue, and later starts it where it stopped.

use std::thread;
use std::time::Duration;

use libc::{F_RDLCK, F_WRLCK};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use vhost::vhost_user::VhostUserFrontend;

use crate::guest::Buffer::{Readable, Writable};
use crate::guest::*;
use crate::locks::{Process, assert_all_wait, host_file, next_answer, set, start_waiting};
use crate::site::Site;

/// Several times the longest interval at which a waiting request is tried again.
const QUIET_TIME: Duration = Duration::from_millis(100);

/// Runs `meanwhile`, after which the server must leave every byte of the guest's memory alone.
fn assert_memory_stays(guest: &Guest, meanwhile: impl FnOnce()) {
    let before = guest.load(0, RAM as usize);
    meanwhile();
    thread::sleep(QUIET_TIME);
    assert!(guest.load(0, RAM as usize) == before, "the server wrote to a paused guest");
}

#[test]
fn requests_in_flight_are_answered_before_the_stop_and_the_others_after_the_restart() {
    const REQUESTS: u16 = 100;
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let fh = guest.open_path("file", READ_WRITE);
    // Each of these writes waits for the disk, so the pool serves it.
    let flags = libc::O_SYNC.cast_unsigned();
    for number in 0..REQUESTS {
        let write = WriteIn { fh, offset: number.into(), size: 1, flags, ..Default::default() };
        let message = guest.message(Opcode::Write as u32, 0, &[write.as_slice(), b"x"]);
        let place = REQUEST + 256 * u64::from(number);
        guest.store(place, &message);
        let chain = [Readable(place, message.len()), Writable(place + 128, 24)];
        guest.rings[1].offer(2 * number, &chain);
    }
    let mut answers = vec![guest.rings[1].next_used()];

    let positions = guest.pause();
    assert_eq!(guest.rings[1].used_index(), positions[1]);
    assert_memory_stays(&guest, || ());

    guest.resume(&positions);
    answers.extend((1..REQUESTS).map(|_| guest.rings[1].next_used()));
    answers.sort_unstable();
    assert!(answers.into_iter().eq((0..REQUESTS).map(|number| (2 * u32::from(number), 24))));
    assert_eq!(site.text("file"), "x".repeat(REQUESTS.into()));
}

#[test]
fn a_request_that_arrives_during_the_pause_is_served_after_it() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let positions = guest.pause();
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_memory_stays(&guest, || ());
    assert!(!guest.rings[1].has_used());
    guest.resume(&positions);
    assert_eq!(next_answer(&mut guest), (2, 0));
}

#[test]
fn a_wait_for_a_lock_outlasts_pauses_and_ends_only_after_a_restart() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_all_wait(&mut guest);
    let positions = guest.pause();
    guest.resume(&positions);
    assert_all_wait(&mut guest);

    let positions = guest.pause();
    assert_memory_stays(&guest, || flock(&host, FlockOperation::Unlock).unwrap());
    assert!(!guest.rings[1].has_used());
    guest.resume(&positions);
    assert_eq!(next_answer(&mut guest), (2, 0));
    assert_eq!(flock(&host, FlockOperation::NonBlockingLockExclusive), Err(Errno::AGAIN));
}

#[test]
fn a_wait_for_a_lock_is_forgotten_when_the_driver_resets_its_queues() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_all_wait(&mut guest);

    guest.reset();
    flock(&host, FlockOperation::Unlock).unwrap();
    thread::sleep(QUIET_TIME);
    assert!(!guest.rings[1].has_used());
    assert_eq!(flock(&host, FlockOperation::NonBlockingLockExclusive), Ok(()));
}

#[test]
fn files_locks_and_mappings_outlast_a_pause_but_not_a_reset_or_a_new_mount() {
    let ends: [fn(&mut Guest); 2] = [
        |guest| _ = guest.mount(),
        |guest| {
            guest.frontend.reset_device().unwrap();
            guest.reset();
        },
    ];
    for end in ends {
        let site = Site::new();
        let (_server, mut guest) = site.serve_with(|options| options.dax = true);
        let window_messages = |guest: &Guest| guest.window.lock().unwrap().messages.len();
        let lock_on_host = || fcntl_lock(host_file(&site), FlockOperation::NonBlockingLockShared);
        let (_, removed) = guest.create(ROOT, "removed").unwrap();
        guest.write(removed, 0, b"kept").unwrap();
        guest.unlink(ROOT, "removed").unwrap();
        let process = Process::open(&mut guest, 1, READ_WRITE);
        set(&mut guest, process.range(F_WRLCK, 0, 9)).unwrap();
        let node = guest.node("file");
        guest.map(node, (0, 0), 4096, false).unwrap();

        let positions = guest.pause();
        assert_eq!(lock_on_host(), Err(Errno::AGAIN));
        guest.resume(&positions);
        assert_eq!(guest.read(removed, 0, 4).unwrap(), b"kept");
        assert_eq!(lock_on_host(), Err(Errno::AGAIN));
        assert_eq!(window_messages(&guest), 1, "nothing has been unmapped");

        end(&mut guest);
        assert_eq!(guest.read(removed, 0, 4), Err(Errno::BADF));
        assert_eq!(lock_on_host(), Ok(()));
        guest.mount();
        assert_eq!(window_messages(&guest), 2, "the window has been emptied");
    }
}
