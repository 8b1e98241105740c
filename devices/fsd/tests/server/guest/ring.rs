//! The driver's side of a split virtqueue.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VringConfigData};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

/// Where the frontend claims to have mapped the guest's memory.
pub(super) const FRONTEND_BASE: u64 = 0x7000_0000_0000;

const SIZE: u16 = 256;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const SPAN: u16 = 0x4000;

/// An address and a length.
#[derive(Clone, Copy, Debug)]
pub enum Buffer {
    Readable(u64, usize),
    Writable(u64, usize),
}

pub struct Ring {
    ram: GuestMemoryMmap,
    base: u64,
    offered: u16,
    seen: u16,
    kick: EventFd,
    call: EventFd,
    error: EventFd,
    /// How long to watch for a reply before asking for an interrupt.
    pub spin: Duration,
}

impl Ring {
    pub(super) fn start(index: usize, ram: &GuestMemoryMmap, frontend: &mut Frontend) -> Self {
        let ring = Self::at_position(index, ram, (0, 0));
        ram.write_slice(&[0; SPAN as usize], GuestAddress(ring.base)).unwrap();
        ring.hand_over(index, 0, frontend);
        ring
    }

    /// How many chains the driver has offered, and how many it has seen come back.
    pub(super) fn position(&self) -> (u16, u16) {
        (self.offered, self.seen)
    }

    pub(super) fn at_position(index: usize, ram: &GuestMemoryMmap, position: (u16, u16)) -> Self {
        let (offered, seen) = position;
        let base = index as u64 * u64::from(SPAN);
        let [kick, call, error] = [(); 3].map(|()| EventFd::new(EFD_CLOEXEC).unwrap());
        let spin = Duration::ZERO;
        Self { ram: ram.clone(), base, offered, seen, kick, call, error, spin }
    }

    /// Has the server go on with the request at `next_available`.
    pub(super) fn hand_over(&self, index: usize, next_available: u16, frontend: &mut Frontend) {
        let Self { base, kick, call, error, .. } = self;
        let addresses = VringConfigData {
            queue_max_size: SIZE,
            queue_size: SIZE,
            desc_table_addr: FRONTEND_BASE + base,
            avail_ring_addr: FRONTEND_BASE + base + AVAILABLE,
            used_ring_addr: FRONTEND_BASE + base + USED,
            ..Default::default()
        };
        frontend.set_vring_num(index, SIZE).unwrap();
        frontend.set_vring_addr(index, &addresses).unwrap();
        frontend.set_vring_base(index, next_available).unwrap();
        frontend.set_vring_call(index, call).unwrap();
        frontend.set_vring_err(index, error).unwrap();
        frontend.set_vring_kick(index, kick).unwrap();
        frontend.set_vring_enable(index, true).unwrap();
    }

    /// Offers a chain in the descriptors from `head` on.
    pub fn offer(&mut self, head: u16, buffers: &[Buffer]) {
        for (count, (index, buffer)) in (head..).zip(buffers).enumerate() {
            let (address, len, write) = match *buffer {
                Buffer::Readable(address, len) => (address, len, 0),
                Buffer::Writable(address, len) => (address, len, 2),
            };
            let flags = write | u16::from(count + 1 < buffers.len());
            self.describe(index, Descriptor::new(address, len as u32, flags, index + 1));
        }
        self.publish(head);
    }

    pub fn describe(&self, index: u16, descriptor: Descriptor) {
        self.ram.write_obj(descriptor, self.at(16 * u64::from(index))).unwrap();
    }

    pub fn publish(&mut self, head: u16) {
        let slot = AVAILABLE + 4 + 2 * u64::from(self.offered % SIZE);
        self.ram.write_obj(head, self.at(slot)).unwrap();
        self.advance(1);
    }

    /// Claims that there are `count` more requests.
    pub fn advance(&mut self, count: u16) {
        self.offered = self.offered.wrapping_add(count);
        self.set(AVAILABLE + 2, self.offered);
        fence(Ordering::SeqCst);
        if self.get(USED) == 0 {
            self.kick.write(1).unwrap();
        }
    }

    /// How many chains the server has given back.
    pub fn used_index(&self) -> u16 {
        self.get(USED + 2)
    }

    pub fn has_used(&self) -> bool {
        self.used_index() != self.seen
    }

    /// Waits for a chain to come back. Returns its head, and how much was written.
    pub fn next_used(&mut self) -> (u32, u32) {
        let start = Instant::now();
        while !self.has_used() && start.elapsed() < self.spin {}
        while !self.has_used() {
            self.set(AVAILABLE, 0);
            fence(Ordering::SeqCst);
            if !self.has_used() {
                wait(&self.call);
            }
            self.set(AVAILABLE, 1);
        }
        let slot = self.at(USED + 4 + 8 * u64::from(self.seen % SIZE));
        self.seen = self.seen.wrapping_add(1);
        self.ram.read_obj::<[u32; 2]>(slot).unwrap().into()
    }

    pub fn await_error(&self) {
        wait(&self.error);
    }

    fn get(&self, offset: u64) -> u16 {
        self.ram.load(self.at(offset), Ordering::Acquire).unwrap()
    }

    fn set(&self, offset: u64, value: u16) {
        self.ram.store(value, self.at(offset), Ordering::Release).unwrap();
    }

    fn at(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.base + offset)
    }
}

fn wait(event: &EventFd) {
    // SAFETY: `event` outlives the borrow.
    let fd = unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) };
    let limit = Timespec { tv_sec: 180, tv_nsec: 0 };
    let ready = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit));
    assert_eq!(ready, Ok(1), "the server never answered");
    event.read().unwrap();
}
