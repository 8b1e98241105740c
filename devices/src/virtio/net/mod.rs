//! virtio-net (5.1), on a tap interface of the host's.
//!
//! Each pair of queues has a thread, in `worker.rs`, and a queue of the tap. To follow a frame, read
//! `transmit.rs` or `receive.rs`. The tap speaks virtio's own header, so frames pass unparsed, and
//! the host's kernel checks what the guest claims in them.

mod buffers;
mod control;
mod link;
mod offload;
mod open;
mod receive;
mod tap;
mod transmit;
mod worker;

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use offload::Offloads;
pub use open::{Pairs, TapError};
use receive::Receiver;
pub use tap::Tap;
use transmit::Transmitter;
use turnstile_sys::threads::{Role, Threads};
use worker::{Lane, Worker};

use super::sleep::QueueThread;
use super::{Features, Ring, VirtioDevice};
use crate::counters::QueueCounters;
use crate::rate_limit::{Limiter, Limits};

/// The length of the header before each frame (5.1.6).
const HEADER_LEN: usize = size_of::<virtio_net_hdr_v1>();

/// That header, Ethernet's with a VLAN tag, IPv6's, and the most that it can announce.
const LARGEST_FRAME: usize = HEADER_LEN + 18 + 40 + 65_535;

/// What a driver assumes unless it is told.
const USUAL_MTU: u16 = 1500;

/// How a network device behaves, apart from its tap.
#[derive(Clone, Debug)]
pub struct NetOptions {
    /// Names the threads.
    pub name: String,
    /// The guest's address, unless there is a [`Tap::required_mac`].
    pub mac: [u8; 6],
    /// Limits on frames towards the guest, over all queues.
    pub receive_limits: Limits,
    /// Limits on frames from the guest, over all queues.
    pub transmit_limits: Limits,
}

/// A virtio network device. Its queues are receive and transmit in turn, and with several pairs a
/// control queue comes last (5.1.2).
pub struct Net {
    name: String,
    tap: Arc<Tap>,
    receive_limiter: Arc<Limiter>,
    transmit_limiter: Arc<Limiter>,
    config: Vec<u8>,
    counters: Vec<Arc<QueueCounters>>,
    threads: Threads,
    workers: Vec<QueueThread>,
}

impl Net {
    /// Makes a device with a pair of queues for each of `tap`'s. No thread runs until the driver
    /// is ready.
    pub fn new(tap: Tap, options: NetOptions, threads: Threads) -> Self {
        let (now, pairs) = (Instant::now(), tap.pairs());
        // 5.1.4. The status means nothing without its feature.
        let (mac, status) = (tap.required_mac().unwrap_or(options.mac), 0);
        let words = [status, pairs, tap.mtu()].map(u16::to_le_bytes);
        Self {
            name: options.name,
            tap: Arc::new(tap),
            receive_limiter: Arc::new(Limiter::new(options.receive_limits, now)),
            transmit_limiter: Arc::new(Limiter::new(options.transmit_limits, now)),
            config: [&mac, words.as_flattened()].concat(),
            counters: (0..2 * pairs + u16::from(pairs > 1)).map(|_| Arc::default()).collect(),
            threads,
            workers: Vec::new(),
        }
    }

    fn serve_pair(&mut self, pair: u16, rings: (Ring, Ring), accepted: Features) -> io::Result<()> {
        let (receive, transmit) = rings;
        let receiver = Receiver::new(accepted, Arc::clone(&self.receive_limiter));
        let transmitter = Transmitter::new(&transmit, Arc::clone(&self.transmit_limiter));
        // In this order, what the host answers at once is received in the same round.
        let lanes = [Lane::new(transmit, transmitter), Lane::new(receive, receiver)];
        let (worker, name) =
            (Worker::new(self.tap.queue(pair), lanes), format!("{}-q{pair}", self.name));
        self.workers
            .push(QueueThread::spawn(&self.threads, name, Role::Net, |stop| worker.run(stop))?);
        Ok(())
    }
}

impl VirtioDevice for Net {
    #[expect(clippy::cast_possible_truncation, reason = "device IDs are small")]
    fn device_id(&self) -> u16 {
        VIRTIO_ID_NET as u16
    }

    fn features(&self) -> Features {
        (self.tap.offloads().features())
            .with(VIRTIO_NET_F_MAC)
            .with(VIRTIO_NET_F_MRG_RXBUF)
            .with_if(VIRTIO_NET_F_MTU, self.tap.mtu() != USUAL_MTU)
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
        let control = take(2 * known).filter(|_| accepted.has(VIRTIO_NET_F_CTRL_VQ));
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
            let (tap, name) = (Arc::clone(&self.tap), format!("{}-ctl", self.name));
            self.workers.push(QueueThread::answering(
                &self.threads,
                name,
                Role::Net,
                ring,
                None,
                move |chain, counters| control::answer(chain, &tap, served, counters),
            )?);
        }
        self.tap.set_offloads(Offloads::accepted_in(accepted))
    }

    fn reset(&mut self) {
        if !self.workers.is_empty() {
            self.workers.clear();
            // This fails if the tap has been deleted, which the next activation reports.
            let _ = self.tap.reset();
        }
    }
}
