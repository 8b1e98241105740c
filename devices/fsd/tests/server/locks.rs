//! Locks hold against the host and against other guests.

use std::fs::File;
use std::time::{Duration, SystemTime};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::{Errno, Result};

use crate::guest::Buffer::{Readable, Writable};
use crate::guest::*;
use crate::site::Site;

const END: u64 = i64::MAX.cast_unsigned();

/// Where the requests that wait lie, each with its reply, out of the way of all others.
pub const WAITING: u64 = 8 << 20;

/// A process in the guest, whose ID is also its lock owner, with an open file.
#[derive(Clone, Copy)]
pub struct Process {
    id: u32,
    pub fh: u64,
}

impl Process {
    pub fn open(guest: &mut Guest, id: u32, flags: u32) -> Self {
        Self { id, fh: guest.open_path("file", flags) }
    }

    pub fn range(self, kind: i32, start: u64, end: u64) -> LkIn {
        let lk = FileLock { start, end, type_: kind.cast_unsigned(), pid: self.id };
        LkIn { fh: self.fh, owner: self.id.into(), lk, ..Default::default() }
    }

    pub fn flock(self, kind: i32) -> LkIn {
        LkIn { lk_flags: LK_FLOCK, ..self.range(kind, 0, END) }
    }

    pub fn close(self, guest: &mut Guest) {
        let request = FlushIn { fh: self.fh, lock_owner: self.id.into(), ..Default::default() };
        guest.call(Opcode::Flush, 0, &[request.as_slice()]).unwrap();
    }
}

pub fn set(guest: &mut Guest, request: LkIn) -> Result<()> {
    guest.call(Opcode::Setlk, 0, &[request.as_slice()]).map(drop)
}

/// The type, first byte, last byte and process of the lock that is in the way.
pub fn test(guest: &mut Guest, request: LkIn) -> (i32, u64, u64, u32) {
    let lk = parse::<LkOut>(&guest.call(Opcode::Getlk, 0, &[request.as_slice()]).unwrap()).lk;
    (lk.type_.cast_signed(), lk.start, lk.end, lk.pid)
}

/// Asks for a lock in the descriptors from `head` on, and does not wait for the reply.
pub fn start_waiting(guest: &mut Guest, head: u16, request: LkIn) {
    let message = guest.message(Opcode::Setlkw as u32, 0, &[request.as_slice()]);
    let place = WAITING + 256 * u64::from(head);
    guest.store(place, &message);
    guest.rings[1].offer(head, &[Readable(place, message.len()), Writable(place + 128, 16)]);
}

/// The head and the error of the next request to end its wait.
pub fn next_answer(guest: &mut Guest) -> (u32, i32) {
    let (head, written) = guest.rings[1].next_used();
    assert_eq!(written, 16);
    (head, -parse::<OutHeader>(&guest.load(WAITING + 256 * u64::from(head) + 128, 16)).error)
}

/// The queue has taken every request before this one, and has answered none of them.
pub fn assert_all_wait(guest: &mut Guest) {
    assert_eq!(guest.lookup(ROOT, "file").unwrap().attr.size, 8);
    assert!(!guest.rings[1].has_used());
}

pub fn host_file(site: &Site) -> File {
    File::options().read(true).write(true).open(site.path("file")).unwrap()
}

#[test]
fn one_of_two_guests_and_the_host_gets_a_lock_and_a_dead_guest_loses_it() {
    type HostLock = fn(&File, FlockOperation) -> Result<()>;
    let kinds: [(u32, HostLock); 2] =
        [(LK_FLOCK, |file, how| flock(file, how)), (0, |file, how| fcntl_lock(file, how))];
    for (lk_flags, lock_on_host) in kinds {
        let site = Site::new();
        let (first_server, mut first) = site.serve();
        let (_second_server, mut second) = site.serve();
        let [firsts, seconds] = [&mut first, &mut second].map(|guest| LkIn {
            lk_flags,
            ..Process::open(guest, 1, READ_WRITE).range(F_WRLCK, 0, END)
        });
        let host = host_file(&site);
        assert_eq!(set(&mut first, firsts), Ok(()));
        assert_eq!(set(&mut second, seconds), Err(Errno::AGAIN));
        assert_eq!(lock_on_host(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));

        drop(first_server);
        lock_on_host(&host, FlockOperation::NonBlockingLockShared).unwrap();
        start_waiting(&mut second, 2, seconds);
        assert_all_wait(&mut second);
        lock_on_host(&host, FlockOperation::Unlock).unwrap();
        assert_eq!(next_answer(&mut second), (2, 0));
        assert_eq!(lock_on_host(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));

        second.mount();
        assert_eq!(lock_on_host(&host, FlockOperation::NonBlockingLockExclusive), Ok(()));
    }
}

#[test]
fn a_process_keeps_its_ranges_across_descriptors_until_it_closes_one() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let reader = Process::open(&mut guest, 1, READ_ONLY);
    let writer = Process::open(&mut guest, 1, READ_WRITE);
    let other = Process::open(&mut guest, 2, READ_WRITE);
    set(&mut guest, reader.range(F_RDLCK, 0, 99)).unwrap();
    set(&mut guest, writer.range(F_WRLCK, 10, 19)).unwrap();
    assert_eq!(test(&mut guest, other.range(F_RDLCK, 0, END)), (F_WRLCK, 10, 19, 1));
    assert_eq!(test(&mut guest, writer.range(F_WRLCK, 0, END)).0, F_UNLCK);
    assert_eq!(set(&mut guest, other.range(F_WRLCK, 99, 100)), Err(Errno::AGAIN));
    assert_eq!(set(&mut guest, other.range(F_WRLCK, 100, END)), Ok(()));
    assert_eq!(set(&mut guest, other.range(F_WRLCK, 5, 4)), Err(Errno::INVAL));

    reader.close(&mut guest);
    assert_eq!(set(&mut guest, other.range(F_WRLCK, 0, 99)), Ok(()));
    // An open file description's locks have an owner that never closes anything.
    guest.release(other.fh);
    let host = host_file(&site);
    fcntl_lock(&host, FlockOperation::NonBlockingLockExclusive).unwrap();
    assert_eq!(test(&mut guest, writer.range(F_RDLCK, 3, 3)), (F_WRLCK, 0, END, 0));
}

#[test]
fn waiters_take_turns_and_a_circle_of_them_is_refused() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(|options| options.queues = 2);
    let [one, two, three] = [1, 2, 3].map(|id| Process::open(&mut guest, id, READ_WRITE));
    set(&mut guest, one.range(F_WRLCK, 1, 1)).unwrap();
    set(&mut guest, two.range(F_WRLCK, 2, 2)).unwrap();
    start_waiting(&mut guest, 2, one.range(F_WRLCK, 2, 2));
    start_waiting(&mut guest, 4, three.range(F_WRLCK, 2, 2));
    start_waiting(&mut guest, 6, two.range(F_WRLCK, 1, 1));
    assert_eq!(next_answer(&mut guest), (6, libc::EDEADLK));

    for (holder, next) in [(two, 2), (one, 4)] {
        guest.queue = 1;
        assert_all_wait(&mut guest);
        guest.queue = 2;
        holder.close(&mut guest);
        assert_eq!(next_answer(&mut guest), (next, 0));
    }
}

#[test]
fn a_wait_ends_when_it_is_interrupted() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_all_wait(&mut guest);
    guest.queue = 0;
    let interrupt = guest.message(Opcode::Interrupt as u32, 0, &[7u64.as_slice()]);
    assert_eq!(guest.send(&interrupt), 0);
    assert_eq!(next_answer(&mut guest), (2, libc::EINTR));

    guest.queue = 1;
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_eq!(guest.getxattr(ROOT, "trusted.turnstile.lock_wait.1", 20), Err(Errno::NODATA));
    assert_eq!(guest.getxattr(ROOT, "trusted.turnstile.lock_wait.0", 20).unwrap(), b"7");
    guest.getxattr(ROOT, "trusted.turnstile.interrupt.7", 1).unwrap();
    assert_eq!(next_answer(&mut guest), (2, libc::EINTR));
}

#[test]
fn waiters_leave_half_of_their_queue_free() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    // The ring has 256 entries. The server has read a chain's descriptors once it waits.
    for _ in 0..128 {
        start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    }
    assert_all_wait(&mut guest);
    start_waiting(&mut guest, 4, process.flock(F_RDLCK));
    assert_eq!(next_answer(&mut guest), (4, libc::ENOLCK));
}

#[test]
fn a_lock_shows_a_new_mtime_if_a_write_may_have_left_the_old_one() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_WRITE);
    let mut changes_with_lock = |mtime| {
        host_file(&site).set_modified(mtime).unwrap();
        let before = guest.attr("file").mtimensec;
        set(&mut guest, process.range(F_RDLCK, 0, END)).unwrap();
        guest.attr("file").mtimensec != before
    };
    assert!(!changes_with_lock(SystemTime::now() - Duration::from_secs(60)));
    // The guest has to look within one tick of the change, which a busy machine may not let it.
    assert!((0..1000).any(|_| changes_with_lock(SystemTime::now())));
}
