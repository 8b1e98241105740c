//! A fake VMM and guest, for the tests and the benchmark.

mod fuse;
mod ring;
mod snapshot;
mod window;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::fs::MemfdFlags;
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

pub use self::fuse::*;
pub use self::ring::{Buffer, Ring};
pub use self::snapshot::Snapshot;
pub use self::window::Window;

pub const RAM: u64 = 16 << 20;
/// The memory table has two regions, which meet here.
pub const SEAM: u64 = 12 << 20;
/// Where requests and replies usually go.
pub const REQUEST: u64 = 1 << 20;
pub const REPLY: u64 = 4 << 20;

pub struct Guest {
    pub frontend: Frontend,
    pub ram: GuestMemoryMmap,
    /// The high-priority queue comes first.
    pub rings: Vec<Ring>,
    /// The queue that requests take.
    pub queue: usize,
    /// The user and group that requests come from.
    pub user: (u32, u32),
    pub window: Arc<Mutex<Window>>,
    pub window_size: Option<u64>,
}

impl Guest {
    /// Connects, starts every queue and mounts.
    pub fn new(server: UnixStream) -> Self {
        let mut guest = Self::connect(server);
        let queues = 0..guest.frontend.get_queue_num().unwrap().try_into().unwrap();
        let start = |index| Ring::start(index, &guest.ram, &mut guest.frontend);
        guest.rings = queues.map(start).collect();
        guest.mount();
        guest
    }

    /// The guest has no queues yet.
    pub fn connect(server: UnixStream) -> Self {
        let mut frontend = Frontend::from_stream(server, 1);
        frontend.set_owner().unwrap();
        let features = frontend.get_features().unwrap();
        frontend.set_features(features & !(1 << VIRTIO_RING_F_EVENT_IDX)).unwrap();
        let protocol = frontend.get_protocol_features().unwrap();
        frontend.set_protocol_features(protocol).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        let window = Arc::default();
        let mut window_size = None;
        if protocol.contains(Protocol::SHMEM) {
            Window::attach(&window, &mut frontend);
            window_size = Some(frontend.get_shmem_config().unwrap().memory_sizes[0]);
        }
        let ram = share_memory(&frontend);
        frontend.get_queue_num().unwrap();
        Self { frontend, ram, rings: Vec::new(), queue: 1, user: (0, 0), window, window_size }
    }

    /// Stops every queue and starts it afresh, as when a driver resets the device.
    pub fn reset(&mut self) {
        for index in 0..self.rings.len() {
            self.frontend.get_vring_base(index).unwrap();
            self.rings[index] = Ring::start(index, &self.ram, &mut self.frontend);
        }
    }

    /// Stops every queue, and returns where each has stopped.
    pub fn pause(&mut self) -> Vec<u16> {
        let stop = |index| self.frontend.get_vring_base(index).unwrap().try_into().unwrap();
        (0..self.rings.len()).map(stop).collect()
    }

    pub fn resume(&mut self, positions: &[u16]) {
        for (index, ring) in self.rings.iter().enumerate() {
            ring.hand_over(index, positions[index], &mut self.frontend);
        }
    }

    /// Sends one chain, and returns how much the server wrote into it.
    pub fn exchange(&mut self, buffers: &[Buffer]) -> u32 {
        self.rings[self.queue].offer(0, buffers);
        self.rings[self.queue].next_used().1
    }

    pub fn store(&self, address: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn load(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }
}

fn share_memory(frontend: &Frontend) -> GuestMemoryMmap {
    let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(RAM).unwrap();
    let region = |start, end| VhostUserMemoryRegionInfo {
        guest_phys_addr: start,
        memory_size: end - start,
        userspace_addr: ring::FRONTEND_BASE + start,
        mmap_offset: start,
        mmap_handle: file.as_raw_fd(),
    };
    frontend.set_mem_table(&[region(SEAM, RAM), region(0, SEAM)]).unwrap();
    let all = (GuestAddress(0), RAM.try_into().unwrap(), Some(FileOffset::new(file, 0)));
    GuestMemoryMmap::from_ranges_with_files([all]).unwrap()
}

/// A test's `main` is not ours to write, so this runs before it.
#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_CHILD: extern "C" fn() = {
    extern "C" fn entry() {
        turnstile_fsd::serve_if_child();
    }
    entry
};
