//! virtio-blk (5.2).
//!
//! `worker.rs` takes the doorbell, on the queue's thread or on a vCPU. `queue.rs` follows a request
//! from there to the used ring. It calls on `request.rs` to parse it, on `layers/` to find
//! its data, and on `image.rs` to move that.

mod batching;
mod config;
mod disk;
mod format;
mod geometry;
mod image;
mod layers;
mod mapped;
mod mix;
mod open;
mod options;
mod queue;
mod request;
mod sigbus;
mod stall;
mod unaligned;
mod uring;
mod worker;

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use turnstile_sys::sandbox::rules::{MOVE_DOORBELLS, SERVE_QUEUES};
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::Threads;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use disk::Disk;
pub use format::{ForeignFormat, sniff_foreign_format};
pub use geometry::SECTOR_SIZE;
pub use image::Image;
pub use layers::{Format, Layer, Shape, Stack, copy_image, create_overlay};
pub use open::{OpenError, OpenOptions, open_image_file};
pub use options::{BlockOptions, Cache, Engine, SERIAL_LEN};
pub use sigbus::install_handler as allow_mapped_disks;
use uring::UringSlot;

use super::{Features, QueueThread, Ring, VirtioDevice, VirtioHandle};
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

/// Reads and writes through the page cache, notices a stall, and sets a batch's deadline.
const SERVE_CACHED: Rule = Rule::All(&[
    Rule::Calls(&[Sysno::preadv2, Sysno::pwritev2, Sysno::pwrite64, Sysno::lseek]),
    Rule::Calls(&[Sysno::getrusage, Sysno::timerfd_settime]),
    // The handler of a mapped image's SIGBUS returns through this call.
    Rule::Calls(&[Sysno::rt_sigreturn]),
]);

/// Copies images into a snapshot.
pub(super) const COPY_IMAGES: Rule = Rule::Calls(&[
    Sysno::copy_file_range,
    Sysno::pread64,
    Sysno::pwrite64,
    Sysno::lseek,
    Sysno::ftruncate,
]);

/// The system calls of a disk, whatever its layers.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[
        SERVE_QUEUES,
        SERVE_CACHED,
        MOVE_DOORBELLS,
        Rule::Calls(&[Sysno::pread64, Sysno::fdatasync, Sysno::fallocate, Sysno::ftruncate]),
        Rule::Calls(&[Sysno::io_uring_enter, Sysno::timerfd_create]),
        // IORING_REGISTER_FILES and IORING_REGISTER_ENABLE_RINGS
        Rule::ArgumentIn(Sysno::io_uring_register, 1, &[2, 12]),
    ],
    vcpu: &[SERVE_CACHED],
    open: &[Rule::Calls(&[Sysno::fstatfs])],
    // IORING_UNREGISTER_FILES
    close: &[Rule::ArgumentIn(Sysno::io_uring_register, 1, &[3])],
    save: &[COPY_IMAGES],
    ..DevicePolicy::NONE
};

/// A virtio block device.
pub struct Block {
    /// Each returns its ring, unless that is broken.
    workers: Vec<QueueThread<Option<Ring>>>,
    /// The io_uring of each queue. The rings are dropped before `disk`, whose image they hold open too.
    urings: Vec<UringSlot>,
    disk: Arc<Disk>,
    /// Whether each write is flushed.
    write_through: bool,
    counters: Vec<Arc<QueueCounters>>,
}

impl Block {
    /// Makes a disk of an [`Image`] or a [`Stack`]. No thread runs until the driver is ready.
    pub fn new(stack: impl Into<Stack>, options: BlockOptions, threads: Threads) -> Self {
        let limiter = Arc::new(Limiter::new(options.limits, Instant::now()));
        Self {
            workers: Vec::new(),
            urings: UringSlot::for_queues(&options),
            counters: (0..options.queues).map(|_| Arc::default()).collect(),
            disk: Disk::new(stack.into(), options, limiter, threads),
            write_through: false,
        }
    }

    /// The disk's layers.
    pub fn stack(&self) -> &Stack {
        &self.disk.stack
    }

    /// Has the disk behind `handle` serve the image at `path`, which may be the same file with
    /// another size. Any other file comes from `open`. The old image first gets all that was asked
    /// of it, and a flush.
    pub fn replace_image(
        handle: &VirtioHandle,
        path: &Path,
        open: impl FnOnce() -> io::Result<File>,
    ) -> Result<(), OpenError> {
        // A vCPU that touches a register waits during an update, so the slow steps come first.
        let old = handle.update(|block: &mut Self| Arc::clone(&block.disk))?;
        let not_plain = || io::Error::other("only a raw image without layers can be replaced");
        let image = old.stack.plain_image().ok_or_else(not_plain)?;
        let stack = Stack::from(image.open_successor(path, open)?);
        old.flush()?;
        let mut flushed = Ok(());
        let restarted = handle.update(|block: &mut Self| {
            let rings = block.suspend()?;
            flushed = block.disk.flush();
            if flushed.is_ok() {
                let limiter = Arc::clone(&old.limiter);
                for uring in &block.urings {
                    uring.release_image();
                }
                block.disk = Disk::new(stack, old.options.clone(), limiter, old.threads.clone());
            }
            block.start_workers(rings)
        })?;
        restarted.inspect_err(|error| handle.fail(error))?;
        Ok(flushed?)
    }

    fn start_workers(&mut self, rings: Vec<Ring>) -> io::Result<()> {
        for ring in rings {
            let uring = self.urings[usize::from(ring.index())].clone();
            self.workers.push(worker::spawn(ring, &self.disk, uring, self.write_through)?);
        }
        Ok(())
    }
}

impl VirtioDevice for Block {
    fn name(&self) -> &str {
        &self.disk.options.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> Features {
        let writable = !self.stack().shape().read_only;
        Features::default()
            .with(VIRTIO_BLK_F_SIZE_MAX)
            .with(VIRTIO_BLK_F_SEG_MAX)
            .with(VIRTIO_BLK_F_BLK_SIZE)
            .with(VIRTIO_BLK_F_TOPOLOGY)
            .with(VIRTIO_BLK_F_MQ)
            .with_if(VIRTIO_BLK_F_FLUSH, self.disk.options.cache == Cache::Writeback)
            .with_if(VIRTIO_BLK_F_RO, !writable)
            .with_if(VIRTIO_BLK_F_DISCARD, writable)
            .with_if(VIRTIO_BLK_F_WRITE_ZEROES, writable)
    }

    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        vec![("", Arc::clone(&self.disk.limiter))]
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        config::layout(self.stack().shape(), self.disk.options.queues).into()
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        // A driver that declines to flush is owed stable writes (5.2.6.2).
        self.write_through =
            self.features().has(VIRTIO_BLK_F_FLUSH) && !accepted.has(VIRTIO_BLK_F_FLUSH);
        self.start_workers(rings)
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        Ok(self.workers.drain(..).filter_map(QueueThread::suspend).flatten().collect())
    }

    fn reset(&mut self) {
        self.workers.clear();
    }
}
