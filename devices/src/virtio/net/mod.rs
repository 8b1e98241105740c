//! virtio-net (5.1), on a tap interface of the host's.
//!
//! Each pair of queues has a thread, in `worker.rs`, and a queue of the tap. To follow a frame, read
//! `transmit.rs` or `receive.rs`. The tap speaks virtio's own header, so frames pass unparsed, and
//! the host's kernel checks what the guest claims in them. Only an interface with a metadata
//! service looks at their destinations, in `metadata.rs`.

mod buffers;
mod control;
mod lane;
mod link;
mod metadata;
mod offload;
mod open;
mod receive;
mod tap;
mod transmit;
mod waiter;
mod worker;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use control::Control;
use lane::Lane;
use metadata::{Answers, Filter, Metadata};
pub use offload::Offloads;
pub use open::{Pairs, TapError};
use receive::Receiver;
pub use tap::Tap;
use transmit::Transmitter;
pub use turnstile_mmds as mmds;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::{Role, Threads};
use waiter::Waiter;
use worker::Pair;

use super::timer::USE_TIMERS;
use super::{Features, QueueThread, Ring, Spawner, VirtioDevice, simple};
use crate::counters::QueueCounters;
use crate::rate_limit::{Limiter, Limits};

/// The length of the header before each frame (5.1.6).
const HEADER_LEN: usize = size_of::<virtio_net_hdr_v1>();

/// The longest frame: virtio's header, Ethernet's with a VLAN tag, and the longest IPv6 packet.
const MAX_FRAME: usize = HEADER_LEN + 18 + 40 + 65_535;

/// The MTU that a driver assumes unless it is told.
const DEFAULT_MTU: u16 = 1500;

const SET_UP_TAP: Rule = Rule::Ioctls(&[libc::TUNSETOFFLOAD, libc::TUNSETQUEUE]);

/// The system calls of [`Tap::adopt`], of a duplicate of its queue, and of [`Net::serve_metadata`].
const ADOPT_TAP: Rule = Rule::All(&[
    SET_UP_TAP,
    Rule::Ioctls(&[libc::TUNGETIFF, libc::TUNSETVNETHDRSZ, libc::FIONBIO]),
    Rule::Ioctls(&[libc::SIOCGIFHWADDR as libc::Ioctl, libc::SIOCGIFMTU as libc::Ioctl]),
    Rule::ArgumentIn(Sysno::socketpair, 0, &[libc::AF_UNIX]),
    Rule::ArgumentIn(Sysno::fcntl, 1, &[libc::F_GETFD, libc::F_DUPFD_CLOEXEC]),
    Rule::Calls(&[Sysno::fstat, Sysno::read, Sysno::eventfd2]),
]);

/// The system calls of a network interface.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[
        SERVE_QUEUES,
        USE_TIMERS,
        Rule::Calls(&[Sysno::readv, Sysno::writev, Sysno::ppoll]),
        SET_UP_TAP,
    ],
    activate: &[SET_UP_TAP, Rule::Calls(&[Sysno::timerfd_create])],
    open: &[ADOPT_TAP],
    ..DevicePolicy::NONE
};

/// How a network device behaves, apart from its tap.
#[derive(Clone, Debug)]
pub struct NetOptions {
    /// Names the device and its threads.
    pub name: String,
    /// The guest's address, unless there is a [`Tap::required_mac`].
    pub mac: [u8; 6],
    /// Limits on frames towards the guest, over all queues.
    pub receive_limits: Limits,
    /// Limits on frames from the guest, over all queues.
    pub transmit_limits: Limits,
}

/// What a snapshot holds of the device. Activation sets the offloads on the new tap, and a frame
/// that waits for a buffer is lost, as on any network.
#[derive(Serialize, Deserialize)]
struct SavedNet {
    /// The address in the configuration space. A driver reads it once, and PID 1 knows the
    /// interface by it, so it stays when a clone takes another.
    mac: [u8; 6],
    /// How many pairs of queues the driver has asked for on the control queue.
    pairs_in_use: u16,
}

/// A virtio network device. Its queues are receive and transmit in turn, and with several pairs a
/// control queue comes last (5.1.2).
pub struct Net {
    name: String,
    tap: Arc<Tap>,
    receive_limiter: Arc<Limiter>,
    transmit_limiter: Arc<Limiter>,
    metadata: Option<Arc<Metadata>>,
    config: Vec<u8>,
    counters: Vec<Arc<QueueCounters>>,
    threads: Threads,
    /// The thread of each pair of queues, in order.
    workers: Vec<QueueThread<Pair>>,
    control: Option<QueueThread<Vec<Ring>>>,
    /// The receivers of a suspended device, each of which may hold a frame.
    suspended: VecDeque<Receiver>,
    /// What serves the other end of a [`Tap::socket`]. It is dropped after the threads.
    peer: Option<Box<dyn Send>>,
}

impl Net {
    /// Makes a device with a pair of queues for each of `tap`'s. No thread runs until the driver
    /// is ready.
    pub fn new(tap: Tap, options: NetOptions, threads: Threads) -> Self {
        let now = Instant::now();
        let pairs = tap.pairs();
        let mac = tap.required_mac().unwrap_or(options.mac);
        log::debug!(
            "{}: {pairs} queue pairs, MTU {}, {:x?}",
            options.name,
            tap.mtu(),
            tap.offloads()
        );
        // 5.1.4. The status means nothing without its feature.
        let status = 0;
        let words = [status, pairs, tap.mtu()].map(u16::to_le_bytes);
        Self {
            name: options.name,
            tap: Arc::new(tap),
            receive_limiter: Arc::new(Limiter::new(options.receive_limits, now)),
            transmit_limiter: Arc::new(Limiter::new(options.transmit_limits, now)),
            metadata: None,
            config: [&mac, words.as_flattened()].concat(),
            counters: (0..2 * pairs + u16::from(pairs > 1)).map(|_| Arc::default()).collect(),
            threads,
            workers: Vec::new(),
            control: None,
            suspended: VecDeque::new(),
            peer: None,
        }
    }

    /// Keeps what serves the other end of a [`Tap::socket`] for as long as the device exists.
    pub fn keep_peer(&mut self, peer: impl Send + 'static) {
        self.peer = Some(Box::new(peer));
    }

    /// Has the device answer the guest's requests for metadata, from its next activation on.
    pub fn serve_metadata(
        &mut self,
        store: mmds::Store,
        settings: mmds::Settings,
    ) -> io::Result<()> {
        log::debug!("{}: serves metadata, {settings:?}", self.name);
        self.metadata = Some(Arc::new(Metadata::new(store, settings)?));
        Ok(())
    }

    fn serve_pair(
        &mut self,
        index: u16,
        rings: (Ring, Ring),
        accepted: Features,
    ) -> io::Result<()> {
        let (receive, transmit) = rings;
        let answers = if index == 0 { self.metadata.clone().map(Answers::new) } else { None };
        let new_receiver = || Receiver::new(accepted, Arc::clone(&self.receive_limiter), answers);
        let receiver = self.suspended.pop_front().unwrap_or_else(new_receiver);
        let filter = self.metadata.clone().map(Filter::new);
        let transmitter = Transmitter::new(&transmit, Arc::clone(&self.transmit_limiter), filter);
        let pair = Pair {
            tap: self.tap.queue(index),
            transmit: Lane::new(transmit, transmitter),
            receive: Lane::new(receive, receiver),
        };
        let spawner = self.spawner(&format!("q{index}"));
        let waiter = Waiter::new()?;
        self.workers.push(QueueThread::spawn(&spawner, |stop| pair.run(waiter, stop))?);
        Ok(())
    }

    fn spawner(&self, suffix: &str) -> Spawner {
        Spawner::new(&self.threads, format!("{}-{suffix}", self.name), Role::Device(&POLICY))
    }
}

impl VirtioDevice for Net {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> Features {
        (self.tap.offloads().features())
            .with(VIRTIO_NET_F_MAC)
            .with(VIRTIO_NET_F_MRG_RXBUF)
            .with_if(VIRTIO_NET_F_MTU, self.tap.mtu() != DEFAULT_MTU)
            .with_if(VIRTIO_NET_F_CTRL_VQ, self.tap.pairs() > 1)
            .with_if(VIRTIO_NET_F_MQ, self.tap.pairs() > 1)
    }

    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        vec![
            ("-rx", Arc::clone(&self.receive_limiter)),
            ("-tx", Arc::clone(&self.transmit_limiter)),
        ]
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.config)
    }

    fn activate(&mut self, accepted: Features, mut rings: Vec<Ring>) -> io::Result<()> {
        let mut take = |index| rings.extract_if(.., |ring| ring.index() == index).next();
        // The control queue follows the pairs that the driver knows of (5.1.2).
        let known = if accepted.has(VIRTIO_NET_F_MQ) { self.tap.pairs() } else { 1 };
        let control = if accepted.has(VIRTIO_NET_F_CTRL_VQ) { take(2 * known) } else { None };
        let is_resuming = !self.suspended.is_empty();
        let mut served = 0;
        while served < known
            && let Some(pair) = take(2 * served).zip(take(2 * served + 1))
        {
            self.serve_pair(served, pair, accepted)?;
            served += 1;
        }
        if served == 0 {
            return Err(io::Error::other("the driver did not enable the first pair of queues"));
        }
        if let Some(ring) = control {
            let model = Arc::new(Control { tap: Arc::clone(&self.tap), pairs: served });
            self.control =
                Some(simple::spawn(&self.spawner("ctl"), model, Arc::default(), vec![ring])?);
        }
        if is_resuming { Ok(()) } else { self.tap.set_offloads(Offloads::accepted_in(accepted)) }
    }

    /// The tap keeps its offloads and queues, and holds the frames that come meanwhile.
    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        let mut rings = self.control.take().and_then(QueueThread::suspend).unwrap_or_default();
        for pair in self.workers.drain(..).filter_map(QueueThread::suspend) {
            rings.extend([pair.receive.ring, pair.transmit.ring]);
            self.suspended.push_back(pair.receive.direction);
        }
        Ok(rings)
    }

    fn save(&self) -> io::Result<serde_json::Value> {
        let mac = std::array::from_fn(|index| self.config[index]);
        Ok(serde_json::to_value(SavedNet { mac, pairs_in_use: self.tap.pairs_in_use() })?)
    }

    fn restore(&mut self, state: serde_json::Value) -> io::Result<()> {
        let SavedNet { mac, pairs_in_use } = serde_json::from_value(state)?;
        let pairs = self.tap.pairs();
        if !(1..=pairs).contains(&pairs_in_use) {
            let message = format!("the guest uses {pairs_in_use} pairs of queues, of {pairs}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.config[..mac.len()].copy_from_slice(&mac);
        self.tap.steer_to(pairs_in_use)
    }

    fn reset(&mut self) {
        if !self.workers.is_empty() || !self.suspended.is_empty() {
            self.workers.clear();
            self.control = None;
            self.suspended.clear();
            if let Some(metadata) = &self.metadata {
                metadata.reset();
            }
            // This fails if the tap has been deleted, which the next activation reports.
            let _ = self.tap.reset();
        }
    }
}
