//! A guest with one disk.

use std::fs;
use std::sync::Arc;

use tempfile::NamedTempFile;
use turnstile_devices::counters::QueueCounters;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::block::{Block, BlockOptions, Image, OpenOptions, Stack};
use turnstile_sys::threads::Threads;
use vm_memory::{Bytes, GuestAddress};

pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const FLUSH: u32 = 4;
pub const GET_ID: u32 = 8;
pub const DISCARD: u32 = 11;
pub const WRITE_ZEROES: u32 = 13;

pub const OK: u8 = 0;
pub const IOERR: u8 = 1;
pub const UNSUPP: u8 = 2;

pub use crate::support::{DATA, HEADER, TABLE};

pub const SECTORS: u64 = 2048;
pub const STATUS: GuestAddress = GuestAddress(0x10_1000);

pub struct Rig {
    pub guest: Guest,
    pub queue: DriverQueue,
    pub image: NamedTempFile,
    pub counters: Vec<Arc<QueueCounters>>,
}

/// What a new image holds. No two nearby sectors are alike.
pub fn original() -> Vec<u8> {
    (0..=250).cycle().take(usize::try_from(SECTORS * 512).unwrap()).collect()
}

pub fn new_image(contents: &[u8]) -> NamedTempFile {
    // Not in /tmp, which may be a tmpfs without direct I/O or holes.
    let image = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&image, contents).unwrap();
    image
}

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}

impl Rig {
    pub fn new(via: Via) -> Self {
        Self::with(via, |_, _| {})
    }

    pub fn with(via: Via, configure: impl FnOnce(&mut OpenOptions, &mut BlockOptions)) -> Self {
        Self::on(new_image(&original()), via, configure)
    }

    pub fn on(
        image: NamedTempFile,
        via: Via,
        configure: impl FnOnce(&mut OpenOptions, &mut BlockOptions),
    ) -> Self {
        let mut open = OpenOptions::default();
        let mut options = BlockOptions::new("disk");
        configure(&mut open, &mut options);
        Self::start(Image::open(image.path(), open).unwrap().into(), image, via, options)
    }

    /// A disk of layers, whose files the test keeps itself.
    pub fn of(stack: Stack, options: BlockOptions) -> Self {
        Self::start(stack, new_image(&[]), Via::Mmio, options)
    }

    fn start(stack: Stack, image: NamedTempFile, via: Via, options: BlockOptions) -> Self {
        let block = Block::new(stack, options, Threads::default());
        let counters = block.queue_counters().to_vec();
        let guest = Guest::new(block, via);
        let [queue] = guest.start();
        Self { guest, queue, image, counters }
    }

    /// Sends a request with the usual framing, and returns its status.
    pub fn request(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> u8 {
        self.put(HEADER, &header(kind, sector));
        self.put(STATUS, &[0xff]);
        let chain =
            [&[Buffer::readable(HEADER, 16)], data, &[Buffer::writable(STATUS, 1)]].concat();
        let head = self.queue.submit(&chain);
        assert_eq!(self.queue.wait().head, head);
        self.get(STATUS, 1)[0]
    }

    pub fn read(&mut self, sector: u64, len: u32) -> Result<Vec<u8>, u8> {
        match self.request(READ, sector, &[Buffer::writable(DATA, len)]) {
            OK => Ok(self.get(DATA, len)),
            status => Err(status),
        }
    }

    pub fn send(&mut self, kind: u32, sector: u64, data: &[u8]) -> u8 {
        self.put(DATA, data);
        self.request(kind, sector, &[Buffer::readable(DATA, data.len().try_into().unwrap())])
    }

    /// A discard or a write of zeroes.
    pub fn clear(&mut self, kind: u32, sector: u64, sectors: u32, flags: u32) -> u8 {
        let range = [sector, u64::from(sectors) | u64::from(flags) << 32];
        self.send(kind, 0, &range.map(u64::to_le_bytes).concat())
    }

    pub fn put(&self, address: GuestAddress, bytes: &[u8]) {
        self.guest.memory.write_slice(bytes, address).unwrap();
    }

    pub fn get(&self, address: GuestAddress, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.guest.memory.read_slice(&mut bytes, address).unwrap();
        bytes
    }

    pub fn with_stack(&self, visit: impl FnOnce(&Stack)) {
        self.guest.handle.update(|block: &mut Block| visit(block.stack())).unwrap();
    }

    pub fn contents(&self) -> Vec<u8> {
        fs::read(&self.image).unwrap()
    }
}
