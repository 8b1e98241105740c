//! A change of rate limits while a disk, the entropy device or pmem holds requests back.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::num::NonZeroU64;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tempfile::NamedTempFile;
use turnstile_devices::rate_limit::{Limiter, Limits, Rate};
use turnstile_devices::testing::{Buffer, Guest, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::block::{Block, BlockOptions, Image, OpenOptions};
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::virtio::rng::Rng;
use turnstile_devices::window::Window;
use turnstile_sys::sandbox::{Policy, Role, Sandbox};
use turnstile_sys::threads::Threads;
use vm_memory::GuestAddress;

/// Zeroes, which are a read of the first sector to a disk and a flush to pmem.
const HEADER: GuestAddress = GuestAddress(0x10_0000);
const DATA: GuestAddress = GuestAddress(0x20_0000);

fn a_week(requests: u64) -> Limits {
    let rate = Rate::new(NonZeroU64::new(requests).unwrap(), Duration::from_hours(7 * 24));
    Limits { bytes: None, operations: Some(rate) }
}

fn set_as_frontend(limiter: &Limiter, limits: Limits) {
    let sandbox = Sandbox::new(Some(Policy::default()), &[]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            sandbox.enter(Role::Frontend).unwrap();
            limiter.set(limits);
        });
    });
}

fn assert_follows_limits(device: impl VirtioDevice, request: &[Buffer]) {
    let counters = device.queue_counters()[0].clone();
    let (_, limiter) = device.limiters().remove(0);
    limiter.set(a_week(1));
    let guest = Guest::new(device, Via::Pci);
    let [mut queue] = guest.start();
    let heads = [(); 6].map(|()| queue.submit(request));
    assert_eq!(queue.wait().head, heads[0]);
    wait_until(|| counters.throttled.get() > 0);

    set_as_frontend(&limiter, a_week(2));
    let mut answered = [(); 2].map(|()| queue.wait().head);
    answered.sort_unstable();
    assert_eq!(answered, heads[1..3]);
    assert!(!limiter.admits(0), "those two were not charged");
    assert_eq!(counters.requests.get(), 3);

    set_as_frontend(&limiter, Limits::default());
    for _ in 3..6 {
        queue.wait();
    }
    assert_eq!((counters.requests.get(), counters.errors.get()), (6, 0));
}

fn image() -> (NamedTempFile, Image) {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.as_file().set_len(4096).unwrap();
    let image = Image::open(file.path(), OpenOptions::default()).unwrap();
    (file, image)
}

#[test]
fn a_disk_judges_waiting_requests_by_new_limits_at_once() {
    let (_file, image) = image();
    let disk = Block::new(image, BlockOptions::new("disk"), Threads::default());
    assert_follows_limits(disk, &[Buffer::readable(HEADER, 16), Buffer::writable(DATA, 513)]);
}

#[test]
fn entropy_judges_waiting_requests_by_new_limits_at_once() {
    assert_follows_limits(Rng::new("rng".into(), Threads::default()), &[Buffer::writable(DATA, 4)]);
}

#[test]
fn pmem_judges_waiting_requests_by_new_limits_at_once() {
    let (_file, image) = image();
    let window = Arc::new(Window::new(0..Pmem::ALIGNMENT).unwrap());
    let pmem = Pmem::new("pmem".into(), image, &window, None, Threads::default()).unwrap();
    assert_follows_limits(pmem, &[Buffer::readable(HEADER, 4), Buffer::writable(DATA, 4)]);
}
