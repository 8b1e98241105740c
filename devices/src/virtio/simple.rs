//! Devices whose requests are few: one thread answers those of every queue, one at a time.
//!
//! Such a device implements [`SimpleDevice`], and [`Simple`] makes a [`VirtioDevice`] of it.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::threads::{Role, Threads};

use super::chain::Chain;
use super::device::{Features, VirtioDevice};
use super::ring::Ring;
use super::thread::{EpollWaiter, QueueThread, Spawner, StopSignal};
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

/// The [`EpollWaiter`]'s source for a stop or new limits. Each doorbell's source is its ring's position.
const STOP: u16 = 63;

/// What sets one simple device apart. Its thread and the vCPUs share it.
pub trait SimpleDevice: Send + Sync + 'static {
    /// The device ID (5).
    const ID: u32;
    /// The device's system calls.
    const POLICY: &'static DevicePolicy;
    /// The number of queues, which is under 64.
    const QUEUES: usize = 1;
    /// Whether the device has a rate limit that its owner can set.
    const HAS_LIMITER: bool = false;

    /// The features of this kind of device.
    fn features(&self) -> Features {
        Features::default()
    }

    /// The device's configuration space (2.5).
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// See [`VirtioDevice::write_config`].
    fn write_config(&self, _offset: u64, _data: &[u8]) {}

    /// Carries out a request from queue number `queue`, and returns how many bytes it wrote.
    fn answer(&self, queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32;

    /// The bytes that the rate limit charges for an answer of `written` bytes.
    fn cost(&self, written: u32) -> u64 {
        written.into()
    }
}

/// A [`SimpleDevice`] with its thread, which runs while the driver is ready.
pub struct Simple<D> {
    name: String,
    model: Arc<D>,
    counters: Vec<Arc<QueueCounters>>,
    limiter: Arc<Limiter>,
    threads: Threads,
    thread: Option<QueueThread<Vec<Ring>>>,
}

impl<D: SimpleDevice> Simple<D> {
    /// `name` is that of the device and of its thread.
    pub fn with_model(name: String, model: D, threads: Threads) -> Self {
        let counters = (0..D::QUEUES).map(|_| Arc::default()).collect();
        let model = Arc::new(model);
        Self { name, model, counters, limiter: Arc::default(), threads, thread: None }
    }

    /// The part that answers requests.
    pub fn model(&self) -> &D {
        &self.model
    }
}

impl<D: SimpleDevice> VirtioDevice for Simple<D> {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        D::ID
    }

    fn features(&self) -> Features {
        self.model.features()
    }

    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        if D::HAS_LIMITER { vec![("", Arc::clone(&self.limiter))] } else { Vec::new() }
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        self.model.config().into()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        self.model.write_config(offset, data);
    }

    fn activate(&mut self, _accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        if !rings.is_empty() {
            let spawner = Spawner::new(&self.threads, self.name.clone(), Role::Device(D::POLICY));
            let model = Arc::clone(&self.model);
            self.thread = Some(spawn(&spawner, model, Arc::clone(&self.limiter), rings)?);
        }
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        Ok(self.thread.take().and_then(QueueThread::suspend).unwrap_or_default())
    }

    fn reset(&mut self) {
        self.thread = None;
    }
}

/// Starts a thread on which `model` answers the requests of `rings`, of which there is at least one.
pub(super) fn spawn(
    spawner: &Spawner,
    model: Arc<impl SimpleDevice>,
    limiter: Arc<Limiter>,
    mut rings: Vec<Ring>,
) -> io::Result<QueueThread<Vec<Ring>>> {
    let waiter = EpollWaiter::new()?;
    QueueThread::spawn(spawner, move |stop| {
        let mut worker = Worker { rings: &mut rings, waiter, stop, current: 0 };
        if let Err(error) = sys::catch_panic(|| worker.run(&*model, &limiter)) {
            worker.rings[worker.current].fail(&error);
        }
        rings
    })
}

struct Worker<'a> {
    rings: &'a mut [Ring],
    waiter: EpollWaiter,
    stop: &'a StopSignal,
    /// Which of `rings` has its turn, and so takes the blame for a failure.
    current: usize,
}

impl Worker<'_> {
    fn run(&mut self, model: &impl SimpleDevice, limiter: &Limiter) -> io::Result<()> {
        self.waiter.watch(self.stop.waker().fd(), STOP)?;
        limiter.wake_on_change(self.stop.waker());
        for (source, ring) in (0..).zip(&*self.rings) {
            self.waiter.watch(ring.doorbell(), source)?;
        }
        let mut chain = self.rings[0].new_chain();
        while !self.stop.is_requested() {
            let mut has_work = false;
            for index in 0..self.rings.len() {
                self.current = index;
                if self.rings[index].pop(&mut chain)? {
                    self.answer(model, limiter, &mut chain)?;
                }
                has_work |= self.rings[index].arm_doorbell();
            }
            if !has_work {
                self.sleep(None)?;
            }
        }
        Ok(())
    }

    /// Holds the answer back until the rate limit allows it, or until the thread must stop.
    fn answer(
        &mut self,
        model: &impl SimpleDevice,
        limiter: &Limiter,
        chain: &mut Chain,
    ) -> io::Result<()> {
        let arrived = Instant::now();
        let ring = &self.rings[self.current];
        let written = model.answer(ring.index(), chain, ring.counters());
        let mut reservation = limiter.reserve(model.cost(written), arrived);
        ring.counters().record_throttling(arrived, reservation.due);
        while Instant::now() < reservation.due && !self.stop.is_requested() {
            self.sleep(Some(reservation.due))?;
            limiter.renew(&mut reservation, Instant::now());
        }
        let ring = &mut self.rings[self.current];
        ring.counters().requests.add(1);
        ring.push(chain, written)?;
        ring.announce();
        ring.counters().latency.record(arrived.elapsed());
        Ok(())
    }

    fn sleep(&self, deadline: Option<Instant>) -> io::Result<()> {
        let ready = self.waiter.sleep(deadline.map(|deadline| deadline - Instant::now()))?;
        if ready.has(STOP) {
            self.stop.waker().take();
        }
        for (source, ring) in (0..).zip(&*self.rings) {
            if ready.has(source) {
                ring.take_kicks();
            }
        }
        Ok(())
    }
}
