//! A guest with one network device, on `tap0` in a namespace of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use turnstile_devices::counters::QueueCounters;
use turnstile_devices::rate_limit::Limits;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::net::{Net, NetOptions, Pairs, Tap};
use turnstile_devices::virtio::{Features, VirtioDevice};
use turnstile_sys::threads::Threads;
use vm_memory::{Address, Bytes, GuestAddress};

pub use super::host::{Frame, Wire, enter_namespace, ip};

pub const F_GUEST_CSUM: u32 = 1;
pub const F_MTU: u32 = 3;
pub const F_GUEST_TSO4: u32 = 7;
pub const F_GUEST_TSO6: u32 = 8;
pub const F_MRG_RXBUF: u32 = 15;
pub const F_MQ: u32 = 22;
pub const F_EVENT_IDX: u32 = 29;

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;
pub const OUTGOING: GuestAddress = GuestAddress(0x10_0000);
pub const INCOMING: GuestAddress = GuestAddress(0x40_0000);

pub struct NetRig {
    pub guest: Guest,
    pub queues: Vec<DriverQueue>,
    pub wire: Wire,
    pub counters: Vec<Arc<QueueCounters>>,
    pub threads: Threads,
    /// No other test's device has it.
    pub name: String,
}

/// Where the receive buffer with this head lies.
fn slot(queue: usize, head: u16) -> GuestAddress {
    INCOMING.unchecked_add((queue as u64) << 19 | u64::from(head) << 12)
}

impl NetRig {
    /// One pair of queues, started with all features.
    pub fn new(via: Via) -> Self {
        Self::with(via, |_| {})
    }

    pub fn with(via: Via, configure: impl FnOnce(&mut NetOptions)) -> Self {
        enter_namespace();
        ip("tuntap add tap0 mode tap");
        let mut rig = Self::on(Tap::open("tap0", Pairs::UpTo(8)).unwrap(), via, configure);
        rig.start::<2>(&[]);
        rig
    }

    /// Brings `tap0` up, and leaves the device to be started.
    pub fn on(tap: Tap, via: Via, configure: impl FnOnce(&mut NetOptions)) -> Self {
        static DEVICES: AtomicU32 = AtomicU32::new(0);
        // Only now that it has a carrier does this take effect at once.
        ip("link set tap0 up");
        let name = format!("net{}", DEVICES.fetch_add(1, Ordering::Relaxed));
        let receive_limits = Limits::default();
        let transmit_limits = Limits::default();
        let mut options =
            NetOptions { name: name.clone(), mac: MAC, receive_limits, transmit_limits };
        configure(&mut options);
        let threads = Threads::default();
        let net = Net::new(tap, options, threads.clone());
        let counters = net.queue_counters().to_vec();
        let wire = Wire::on("tap0");
        Self { guest: Guest::new(net, via), queues: Vec::new(), wire, counters, threads, name }
    }

    /// Resets the device, and starts `N` queues with all features but those `declined`.
    pub fn start<const N: usize>(&mut self, declined: &[u32]) {
        let declined: u64 = declined.iter().map(|bit| 1 << bit).sum();
        let features = self.guest.offered().0 & !declined;
        self.queues = self.guest.start_with::<N>(Features(features)).into();
    }

    /// Gives a receive queue `count` buffers of up to 4 KiB.
    pub fn post(&mut self, queue: usize, count: u16, len: u32) {
        for _ in 0..count {
            let address = slot(queue, self.queues[queue].next_head());
            self.queues[queue].submit(&[Buffer::writable(address, len)]);
        }
    }

    /// The next frame in the buffers that were posted, if there is one, and how many it took.
    pub fn poll(&mut self, queue: usize) -> Option<(Frame, u16)> {
        let mut next = || {
            let used = self.queues[queue].poll()?;
            let mut bytes = vec![0; used.len as usize];
            self.guest.memory.read_slice(&mut bytes, slot(queue, used.head)).unwrap();
            Some(bytes)
        };
        let mut bytes = next()?;
        let count = u16::from_le_bytes([bytes[10], bytes[11]]);
        for _ in 1..count {
            bytes.extend(next().expect("only part of a frame was visible"));
        }
        Some((Frame { header: bytes[..10].try_into().unwrap(), bytes: bytes[12..].into() }, count))
    }

    #[track_caller]
    pub fn receive(&mut self) -> (Frame, u16) {
        turnstile_devices::testing::eventually(|| self.poll(RECEIVE))
    }

    /// Puts `frame` at [`OUTGOING`], and returns its length with the header.
    pub fn stage(&self, frame: &Frame) -> u32 {
        let bytes = [&frame.header[..], &[0, 0], &frame.bytes].concat();
        self.guest.memory.write_slice(&bytes, OUTGOING).unwrap();
        bytes.len().try_into().unwrap()
    }

    /// Waits until the device is done with it.
    pub fn transmit(&mut self, queue: usize, frame: &Frame) {
        let len = self.stage(frame);
        let head = self.queues[queue].submit(&[Buffer::readable(OUTGOING, len)]);
        assert_eq!(self.queues[queue].wait().head, head);
    }

    /// Passes a frame each way on the first pair, which has no receive buffers yet.
    pub fn assert_works(&mut self) {
        let frame = Frame::new(1, 200);
        self.transmit(TRANSMIT, &frame);
        while self.wire.receive() != frame {}
        self.post(RECEIVE, 1, 2048);
        self.wire.send(&frame);
        assert_eq!(self.receive(), (frame, 1));
    }
}
