//! virtio-blk (5.2).
//!
//! To follow a request from the doorbell to the used ring, read `worker.rs`, which calls on
//! `request.rs` to parse it and on `image.rs` to carry it out.

mod alignment;
mod config;
mod format;
mod handle;
mod image;
mod mapped;
mod open;
mod pool;
mod request;
mod sigbus;
mod stall;
mod unaligned;
mod uring;
mod worker;

use std::borrow::Cow;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

pub use format::{ForeignFormat, sniff_foreign_format};
use handle::WorkerHandle;
pub use image::Image;
use mapped::Mapped;
pub use open::{OpenError, OpenOptions};
use uring::Uring;

use turnstile_sys as sys;
use turnstile_sys::threads::Threads;

use super::{Features, Ring, VirtioDevice};
use crate::counters::QueueCounters;
use crate::rate_limit::{Limiter, Limits};

/// The unit of the guest's offsets and of the capacity, whatever the disk's own sectors are.
pub const SECTOR_SIZE: u64 = 512;

/// The longest serial number.
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

/// What a guest's flush does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cache {
    /// It reaches the host's storage.
    #[default]
    Writeback,
    /// Nothing, so a crash of the host can lose any write.
    Unsafe,
}

/// How requests are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Those that would block go to io_uring where that is quicker and allowed, or else to threads.
    #[default]
    Auto,
    /// They all go to threads.
    Threads,
    /// As `Auto`, but while reads are cached they are copied from a mapping of the image. The
    /// process gets a SIGBUS handler, which passes on what is not its own.
    Mmap,
}

/// How a disk behaves, apart from its image.
#[derive(Clone, Debug)]
pub struct BlockOptions {
    /// Names the threads.
    pub name: String,
    /// The answer to `GET_ID`, cut to [`SERIAL_LEN`] bytes.
    pub serial: Vec<u8>,
    /// The number of queues, each with a thread.
    pub queues: u16,
    /// What a flush does.
    pub cache: Cache,
    /// How requests are served.
    pub engine: Engine,
    /// Whether an idle queue may be polled for a moment.
    pub poll: bool,
    /// Limits on all requests.
    pub limits: Limits,
    /// Further limits on those that change the disk.
    pub write_limits: Limits,
}

impl BlockOptions {
    /// One queue and no limits, with `name` as the serial number.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            serial: name.into(),
            queues: 1,
            cache: Cache::default(),
            engine: Engine::default(),
            poll: true,
            limits: Limits::default(),
            write_limits: Limits::default(),
        }
    }
}

/// What the queues of one disk share.
struct Disk {
    /// By queue. Before the image, which they hold too.
    urings: Vec<Arc<Mutex<Option<Uring>>>>,
    image: Image,
    may_map: bool,
    options: BlockOptions,
    limiter: Arc<Limiter>,
    write_limiter: Limiter,
    threads: Threads,
    /// Cloned by each flush, discard and write of zeroes in flight, any of which holds up writes.
    obstacles: Arc<()>,
}

/// What changes with the image.
struct Serving {
    workers: Vec<WorkerHandle>,
    disk: Arc<Disk>,
    write_through: bool,
    /// Counts the changes of `disk`, whose size is in the configuration space.
    config_generation: u32,
}

/// A virtio block device.
pub struct Block {
    serving: Arc<Mutex<Serving>>,
    counters: Vec<Arc<QueueCounters>>,
}

/// The means to give a [`Block`] another image. It does not keep the device alive.
pub struct BlockHandle(Weak<Mutex<Serving>>);

impl Disk {
    fn new(
        image: Image,
        options: BlockOptions,
        limiter: Arc<Limiter>,
        threads: Threads,
    ) -> Arc<Self> {
        let queues = if options.engine == Engine::Threads { 0 } else { options.queues };
        Arc::new(Self {
            urings: (0..queues).map(|_| Arc::new(Mutex::new(Uring::new().ok()))).collect(),
            may_map: options.engine == Engine::Mmap && Mapped::prepare(&image),
            image,
            limiter,
            write_limiter: Limiter::new(options.write_limits, Instant::now()),
            options,
            threads,
            obstacles: Arc::default(),
        })
    }
}

impl Serving {
    fn start(&mut self, rings: Vec<Ring>) -> io::Result<()> {
        for ring in rings {
            self.workers.push(WorkerHandle::spawn(ring, &self.disk, self.write_through)?);
        }
        Ok(())
    }
}

impl Block {
    /// Makes a disk of `image`. No thread runs until the driver is ready.
    pub fn new(image: Image, options: BlockOptions, threads: Threads) -> Self {
        let counters = (0..options.queues).map(|_| Arc::default()).collect();
        let limiter = Arc::new(Limiter::new(options.limits, Instant::now()));
        let disk = Disk::new(image, options, limiter, threads);
        let serving =
            Serving { workers: Vec::new(), disk, write_through: false, config_generation: 0 };
        Self { serving: Arc::new(Mutex::new(serving)), counters }
    }

    /// Its own.
    pub fn tray(&self) -> BlockHandle {
        BlockHandle(Arc::downgrade(&self.serving))
    }

    fn disk(&self) -> Arc<Disk> {
        Arc::clone(&sys::lock(&self.serving).disk)
    }
}

impl BlockHandle {
    /// Serves the image at `path` from now on, and tells the driver its size. It may be the same
    /// file. The old one first gets all that was asked of it, and a flush.
    pub fn insert(&self, path: &Path) -> Result<(), OpenError> {
        let serving = self.0.upgrade().ok_or(io::Error::other("the VM has ended"))?;
        let mut serving = sys::lock(&serving);
        let old = Arc::clone(&serving.disk);
        let image = old.image.open_successor(path)?;
        let rings: Vec<_> = serving.workers.drain(..).filter_map(WorkerHandle::hand_over).collect();
        let flushed = if old.ignores_flush() { Ok(()) } else { old.image.flush() };
        if flushed.is_ok() {
            let (limiter, threads) = (Arc::clone(&old.limiter), old.threads.clone());
            serving.disk = Disk::new(image, old.options.clone(), limiter, threads);
            serving.config_generation = serving.config_generation.wrapping_add(1);
            rings.first().inspect(|ring| ring.announce_config());
        }
        Ok(serving.start(rings).and(flushed)?)
    }
}

impl VirtioDevice for Block {
    #[expect(clippy::cast_possible_truncation, reason = "device IDs are small")]
    fn device_id(&self) -> u16 {
        VIRTIO_ID_BLOCK as u16
    }

    fn features(&self) -> Features {
        let disk = self.disk();
        let writable = !disk.image.is_read_only();
        Features::default()
            .with(VIRTIO_BLK_F_SIZE_MAX)
            .with(VIRTIO_BLK_F_SEG_MAX)
            .with(VIRTIO_BLK_F_BLK_SIZE)
            .with(VIRTIO_BLK_F_TOPOLOGY)
            .with(VIRTIO_BLK_F_MQ)
            .with_if(VIRTIO_BLK_F_FLUSH, disk.options.cache == Cache::Writeback)
            .with_if(VIRTIO_BLK_F_RO, !writable)
            .with_if(VIRTIO_BLK_F_DISCARD, writable)
            .with_if(VIRTIO_BLK_F_WRITE_ZEROES, writable)
    }

    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        vec![("", Arc::clone(&self.disk().limiter))]
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        let disk = self.disk();
        config::layout(&disk.image, disk.options.queues).into()
    }

    fn config_generation(&self) -> u32 {
        sys::lock(&self.serving).config_generation
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        // A driver that declines to flush is owed stable writes (5.2.6.2).
        let write_through =
            self.features().has(VIRTIO_BLK_F_FLUSH) && !accepted.has(VIRTIO_BLK_F_FLUSH);
        let mut serving = sys::lock(&self.serving);
        serving.write_through = write_through;
        serving.start(rings)
    }

    fn reset(&mut self) {
        sys::lock(&self.serving).workers.clear();
    }
}
