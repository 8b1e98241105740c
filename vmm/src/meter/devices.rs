//! Reads the counters of devices.

use std::sync::Arc;

use turnstile_devices::counters::{DeviceCounters, Histogram, QueueCounters};
use turnstile_devices::vfio;
use turnstile_fsd::Server;

use crate::stats::{Bucket, Device, Latency, Operation, Passthrough, Share, Traffic};

/// The counters of one device. A virtio device needs no probe of its own: its [`DeviceCounters`] are one.
pub(crate) trait Probe: Send {
    /// Adds what the device has counted so far to `stats`.
    fn report(&self, id: String, stats: &mut DeviceStats);
}

/// What all devices have counted, in the lists that the statistics have.
#[derive(Default)]
pub(crate) struct DeviceStats {
    pub(crate) devices: Vec<Device>,
    pub(crate) shares: Vec<Share>,
    pub(crate) passthrough: Vec<Passthrough>,
}

pub(crate) struct ShareProbe {
    pub(crate) tag: String,
    pub(crate) counters: Arc<DeviceCounters>,
    /// The server is kept for its counts. It ends when the device hangs up, and is reaped with this.
    pub(crate) server: Option<Server>,
}

pub(crate) struct PassthroughProbe {
    pub(crate) pooled: bool,
    pub(crate) counters: Arc<vfio::Counters>,
}

impl Probe for Arc<DeviceCounters> {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        stats.devices.push(Device {
            id,
            total: Traffic::default(),
            register_accesses: self.register_accesses.get(),
            last_error: self.queues.iter().find_map(|queue| queue.last_error()),
            queues: self.queues.iter().map(|queue| traffic(queue)).collect(),
        });
    }
}

impl Probe for ShareProbe {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        let by_name = |server: &Server| server.operations().into_iter().map(operation).collect();
        stats.shares.push(Share {
            id,
            tag: self.tag.clone(),
            register_accesses: self.counters.register_accesses.get(),
            operations: self.server.as_ref().map(by_name),
        });
    }
}

impl Probe for PassthroughProbe {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        let interrupts = self.counters.interrupts();
        stats.passthrough.push(Passthrough {
            id,
            address: self.counters.address().to_string(),
            pooled: self.pooled,
            config_accesses: self.counters.config_accesses.get(),
            register_accesses: self.counters.register_accesses.get(),
            interrupts: interrupts.map(|all| all.map(|(kind, count)| (kind.into(), count)).into()),
        });
    }
}

impl Probe for Box<dyn Probe> {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        self.as_ref().report(id, stats);
    }
}

fn operation(served: turnstile_fsd::Operation) -> (String, Operation) {
    let latency = latency(served.total_ns, served.latency);
    (served.name.into(), Operation { count: served.count, errors: served.errors, latency })
}

fn traffic(queue: &QueueCounters) -> Traffic {
    Traffic {
        requests: queue.requests.get(),
        bytes_read: queue.bytes_read.get(),
        bytes_written: queue.bytes_written.get(),
        flushes: queue.flushes.get(),
        deferred: queue.deferred.get(),
        throttled: queue.throttled.get(),
        notifications: queue.notifications.get(),
        interrupts: queue.interrupts.get(),
        errors: queue.errors.get(),
        exits_per_request: None,
        latency: latency(queue.latency.total_ns(), queue.latency.counts()),
    }
}

fn latency(total_ns: u64, counts: [u64; Histogram::BUCKETS]) -> Latency {
    let buckets = (0..).zip(counts).filter(|(_, count)| *count > 0);
    Latency {
        total_ns,
        buckets: buckets.map(|(bits, count)| Bucket { below_ns: 1 << bits, count }).collect(),
    }
}
