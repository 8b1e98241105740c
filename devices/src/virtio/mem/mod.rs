//! virtio-mem (5.15): a range of addresses in which the guest plugs and unplugs blocks of RAM, until
//! it has as much as the host requests.
//!
//! Lowering the requested size forces nothing. A hostile guest can still touch the unplugged blocks
//! of a slot that is present, and can point a device at any block, so only the whole range bounds
//! the host's memory. Blocks stay plugged across a reset and a snapshot.

mod blocks;
mod request;
mod status;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use blocks::Blocks;
use request::Requests;
use serde::{Deserialize, Serialize};
pub use status::{Counts, RequestCounts, Status};
use turnstile_sys as sys;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::sandbox::{DevicePolicy, Rule};
use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::{Features, QueueThread, Ring, Spawner, VirtioDevice, simple};
use crate::counters::QueueCounters;

const VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE: u32 = 1;

/// The argument, a `kvm_userspace_memory_region`, has 32 bytes.
const KVM_SET_USER_MEMORY_REGION: libc::Ioctl = libc::_IOW::<[u8; 32]>(0xae, 0x46);

/// The system calls of virtio-mem. A reset leaves the blocks as they are, so no vCPU changes a slot.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[SERVE_QUEUES, Rule::Ioctls(&[KVM_SET_USER_MEMORY_REGION])],
    ..DevicePolicy::NONE
};

/// Shows parts of the device's range to the guest, or hides them. All are hidden at first.
pub trait MemorySlots: Send + Sync {
    /// Changes the one slot that `range` is. The callers are the device's thread, and the thread
    /// that restores the device.
    fn set_present(&self, range: Range<u64>, is_present: bool) -> io::Result<()>;
}

/// Where a [`Mem`]'s memory lies, and how it is divided.
#[derive(Clone, Debug)]
pub struct MemOptions {
    /// Names the device and its thread.
    pub name: String,
    /// The guest addresses, which are a region of the guest's RAM and a whole number of slots.
    pub range: Range<u64>,
    /// The unit in which the guest plugs memory: a power of two, and a page at least.
    pub block_bytes: u64,
    /// The unit in which memory is shown to the guest, a whole number of blocks.
    pub slot_bytes: u64,
}

/// A virtio-mem device. The guest's RAM must not be pinned for DMA.
pub struct Mem {
    options: MemOptions,
    blocks: Arc<Mutex<Blocks>>,
    status: Arc<Mutex<Status>>,
    counters: [Arc<QueueCounters>; 1],
    threads: Threads,
    thread: Option<QueueThread<Vec<Ring>>>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    range: Range<u64>,
    block_bytes: u64,
    requested_bytes: u64,
    usable_bytes: u64,
    is_active: bool,
    /// The runs of plugged blocks, by their numbers.
    plugged: Vec<Range<usize>>,
}

impl Mem {
    /// A device with nothing plugged or requested. Fails if the sizes do not fit each other.
    pub fn new(
        options: MemOptions,
        slots: Arc<dyn MemorySlots>,
        threads: Threads,
    ) -> io::Result<Self> {
        Ok(Self {
            blocks: Arc::new(Mutex::new(Blocks::new(&options, slots)?)),
            options,
            status: Arc::default(),
            counters: Default::default(),
            threads,
            thread: None,
        })
    }

    /// The status as it stands, which any thread may read.
    pub fn status(&self) -> Arc<Mutex<Status>> {
        Arc::clone(&self.status)
    }

    /// Asks the guest to plug or unplug blocks until it has `bytes`. The driver hears of it if this
    /// is called through [`VirtioHandle::update`](super::VirtioHandle::update).
    pub fn set_requested_bytes(&mut self, bytes: u64) -> io::Result<()> {
        let MemOptions { block_bytes, slot_bytes, .. } = self.options;
        let total = self.total_bytes();
        if bytes > total {
            return Err(invalid(format!("{bytes} bytes are more than the device's {total}")));
        }
        if !bytes.is_multiple_of(block_bytes) {
            return Err(invalid(format!("{bytes} bytes are not whole blocks of {block_bytes}")));
        }
        let mut status = sys::lock(&self.status);
        status.requested_bytes = bytes;
        // Only a request to unplug everything may shrink the usable region (5.15.4.2).
        status.usable_bytes = status.usable_bytes.max(bytes.next_multiple_of(slot_bytes));
        Ok(())
    }

    fn total_bytes(&self) -> u64 {
        self.options.range.end - self.options.range.start
    }

    fn start(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        // Any other driver may read unplugged blocks, and so those of an absent slot (5.15.3).
        if !accepted.has(VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE) {
            return Err(io::Error::other("the driver lacks VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE"));
        }
        let Some(ring) = rings.first() else { return Ok(()) };
        let ram = ring.memory().clone();
        let len = usize::try_from(self.total_bytes()).map_err(io::Error::other)?;
        if ram.get_slice(GuestAddress(self.options.range.start), len).is_err() {
            return Err(io::Error::other("the device's range is not a region of the guest's RAM"));
        }
        let requests = Requests { ram, blocks: Arc::clone(&self.blocks), status: self.status() };
        let spawner = Spawner::new(&self.threads, self.options.name.clone(), Role::Device(&POLICY));
        self.thread = Some(simple::spawn(&spawner, Arc::new(requests), Arc::default(), rings)?);
        Ok(())
    }
}

impl VirtioDevice for Mem {
    fn name(&self) -> &str {
        &self.options.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_MEM
    }

    fn features(&self) -> Features {
        Features::default().with(VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE)
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    /// See 5.15.4. The second word is the NUMA node, and padding.
    fn config(&self) -> Cow<'_, [u8]> {
        let status = sys::lock(&self.status);
        let words = [
            self.options.block_bytes,
            0,
            self.options.range.start,
            self.total_bytes(),
            status.usable_bytes,
            status.plugged_bytes,
            status.requested_bytes,
        ];
        words.map(u64::to_le_bytes).concat().into()
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        let started = self.start(accepted, rings);
        let mut status = sys::lock(&self.status);
        status.is_active = started.is_ok();
        status.counts.activation_failures += u64::from(started.is_err());
        started
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        Ok(self.thread.take().and_then(QueueThread::suspend).unwrap_or_default())
    }

    /// The blocks stay plugged, with their contents (5.15.5.2).
    fn reset(&mut self) {
        self.thread = None;
        sys::lock(&self.status).is_active = false;
    }

    fn save(&self) -> io::Result<serde_json::Value> {
        let Status { requested_bytes, usable_bytes, is_active, .. } = *sys::lock(&self.status);
        Ok(serde_json::to_value(Saved {
            range: self.options.range.clone(),
            block_bytes: self.options.block_bytes,
            requested_bytes,
            usable_bytes,
            is_active,
            plugged: sys::lock(&self.blocks).plugged_runs(),
        })?)
    }

    fn restore(&mut self, state: serde_json::Value) -> io::Result<()> {
        let saved: Saved = serde_json::from_value(state)?;
        if saved.range != self.options.range || saved.block_bytes != self.options.block_bytes {
            return Err(invalid("its memory had other addresses or another block size"));
        }
        if saved.usable_bytes > self.total_bytes() {
            return Err(invalid("its usable region is larger than its memory"));
        }
        self.set_requested_bytes(saved.requested_bytes)?;
        let mut blocks = sys::lock(&self.blocks);
        for run in saved.plugged {
            if !blocks.lies_within(&run, saved.usable_bytes) || blocks.count_plugged(&run) > 0 {
                return Err(invalid("its list of plugged blocks is damaged"));
            }
            blocks.plug(&run)?;
        }
        let mut status = sys::lock(&self.status);
        status.plugged_bytes = blocks.plugged_bytes();
        status.usable_bytes = status.usable_bytes.max(saved.usable_bytes);
        status.is_active = saved.is_active;
        Ok(())
    }
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem.into())
}
