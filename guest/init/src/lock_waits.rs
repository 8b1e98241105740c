//! Lets a signal end a wait for a lock in a share.
//!
//! Linux's virtio-fs driver never sends `FUSE_INTERRUPT`, so such a wait outlasts even SIGKILL. But
//! the signal shows: the thread moves from state S to state D (`request_wait_answer` in
//! fs/fuse/dev.c). This looks for those threads, and has Turnstile's server answer them `EINTR`. No
//! other thread may get that answer, which would reach it as the kernel's own error 512.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::fs::getxattr;

use crate::background::{self, Place};
use crate::sysfs::entries;

/// The server takes a read of one of these xattrs as a request. The first name ends with a thread's
/// ID, and gives the number of the request in which that waits. The second ends with that number.
const FIND_WAIT: &str = "trusted.turnstile.lock_wait.";
const INTERRUPT: &str = "trusted.turnstile.interrupt.";

const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(5);
/// The sleep is this many times as long as the last search, which many threads make slow.
const SLEEP_PER_SEARCH: u32 = 50;

const VIRTIO_ID_FS: &str = "0x001a\n";
const PF_KTHREAD: u64 = 0x20_0000;

/// Does nothing in a guest without shares.
pub fn watch(place: Place) -> Result<()> {
    let is_share = |device: PathBuf| {
        fs::read_to_string(device.join("device")).is_ok_and(|id| id == VIRTIO_ID_FS)
    };
    if !entries("/sys/bus/virtio/devices").any(is_share) {
        return Ok(());
    }
    background::spawn(place, c"turnstile-locks", run).context("cannot watch for waits for locks")
}

fn run() {
    let mut kernel_threads = HashSet::new();
    let mut interval = MIN_INTERVAL;
    loop {
        thread::sleep(interval);
        let start = Instant::now();
        kernel_threads = search(&kernel_threads);
        interval = (start.elapsed() * SLEEP_PER_SEARCH).clamp(MIN_INTERVAL, MAX_INTERVAL);
    }
}

/// Interrupts each wait that has been signalled. Returns the kernel's threads, which are most of an
/// idle guest's, so that the next search can skip them.
fn search(known_kernel_threads: &HashSet<PathBuf>) -> HashSet<PathBuf> {
    let mut kernel_threads = HashSet::new();
    for process in entries("/proc").filter(|path| id_of(path).is_some()) {
        if known_kernel_threads.contains(&process) {
            kernel_threads.insert(process);
            continue;
        }
        for task in entries(process.join("task")) {
            let Some(status) = Status::of(&task) else { continue };
            if status.is_kernel_thread {
                kernel_threads.insert(process.clone());
            } else if status.is_uninterruptible {
                interrupt(&task);
            }
        }
    }
    kernel_threads
}

/// Gives up if the thread does not wait in Turnstile's server, or no longer does.
fn interrupt(task: &Path) -> Option<()> {
    let fd = descriptor_being_locked(&fs::read_to_string(task.join("syscall")).ok()?)?;
    let file = task.join(format!("fd/{fd}"));
    let mut number = [0; 20];
    let len = getxattr(&file, format!("{FIND_WAIT}{}", id_of(task)?), &mut number[..]).ok()?;
    let request = str::from_utf8(&number[..len]).ok()?;
    // Only now is it certain that the state belongs to this request, if that is still waiting.
    if Status::of(task)?.is_uninterruptible {
        getxattr(&file, format!("{INTERRUPT}{request}"), &mut [0; 1][..]).ok()?;
    }
    Some(())
}

/// Reads a task's `syscall` file: the call's number, and then its arguments in hexadecimal.
fn descriptor_being_locked(syscall: &str) -> Option<u32> {
    /// `fcntl`, `flock` and `fcntl64` of a 32-bit program.
    const CALLS_32: [i64; 3] = [55, 143, 221];
    let mut words = syscall.split(' ');
    let call: i64 = words.next()?.parse().ok()?;
    if call != libc::SYS_flock && call != libc::SYS_fcntl && !CALLS_32.contains(&call) {
        return None;
    }
    u32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()
}

struct Status {
    is_uninterruptible: bool,
    is_kernel_thread: bool,
}

impl Status {
    fn of(task: &Path) -> Option<Self> {
        // The name before the last parenthesis may hold any bytes.
        let stat = fs::read(task.join("stat")).ok()?;
        let mut fields =
            str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
        let state = fields.next()?;
        let flags: u64 = fields.nth(5)?.parse().ok()?;
        Some(Self { is_uninterruptible: state == "D", is_kernel_thread: flags & PF_KTHREAD != 0 })
    }
}

fn id_of(task: &Path) -> Option<u32> {
    task.file_name()?.to_str()?.parse().ok()
}
