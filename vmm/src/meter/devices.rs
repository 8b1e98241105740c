//! Reads the counters of devices.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use turnstile_devices::counters::{DeviceCounters, Histogram, QueueCounters};
use turnstile_devices::vfio;
use turnstile_devices::virtio::balloon::{self, GuestStatistics};
use turnstile_devices::working_set::WorkingSet;
use turnstile_fsd::{Cache, Server, Transfers};
use turnstile_sys as sys;
use turnstile_sys::threads::CpuTime;

use crate::stats::{
    Balloon, Bucket, Device, GuestMemory, Latency, Operation, Passthrough, Share, ShareData,
    Traffic,
};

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
    pub(crate) balloon: Option<Balloon>,
    /// The CPU time of each share's server, under the name that it has among the threads.
    pub(crate) servers: Vec<(String, CpuTime)>,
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

pub(crate) struct BalloonProbe {
    pub(crate) counters: Arc<DeviceCounters>,
    pub(crate) status: Arc<Mutex<balloon::Status>>,
}

impl Probe for Arc<DeviceCounters> {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        stats.devices.push(Device {
            id,
            total: Traffic::default(),
            register_accesses: self.register_accesses.get(),
            last_error: self.queues.iter().find_map(|queue| queue.last_error()),
            working_set_bytes: working_set_bytes(self),
            queues: self.queues.iter().map(|queue| traffic(queue)).collect(),
        });
    }
}

impl Probe for ShareProbe {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        let by_name = |server: &Server| server.operations().into_iter().map(operation).collect();
        match self.server.as_ref().map(Server::cpu_time) {
            Some(Ok(time)) => stats.servers.push((format!("{id}-server"), time)),
            Some(Err(error)) => log::debug!("{id}: cannot read its server's CPU time: {error}"),
            None => {}
        }
        stats.shares.push(Share {
            id,
            tag: self.tag.clone(),
            register_accesses: self.counters.register_accesses.get(),
            operations: self.server.as_ref().map(by_name),
            data: self.server.as_ref().map(share_data),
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

impl Probe for BalloonProbe {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        self.counters.report(id, stats);
        let balloon::Status { size, guest, .. } = *sys::lock(&self.status);
        stats.balloon = Some(Balloon {
            target_bytes: u64::from(size.target_pages) * balloon::PAGE_BYTES,
            actual_bytes: u64::from(size.actual_pages) * balloon::PAGE_BYTES,
            guest: guest.map(guest_memory),
        });
    }
}

impl Probe for Box<dyn Probe> {
    fn report(&self, id: String, stats: &mut DeviceStats) {
        self.as_ref().report(id, stats);
    }
}

fn guest_memory(reported: GuestStatistics) -> GuestMemory {
    GuestMemory {
        total_bytes: reported.total_bytes,
        free_bytes: reported.free_bytes,
        available_bytes: reported.available_bytes,
        cache_bytes: reported.cache_bytes,
        swapped_in_bytes: reported.swapped_in_bytes,
        swapped_out_bytes: reported.swapped_out_bytes,
        major_faults: reported.major_faults,
        minor_faults: reported.minor_faults,
        oom_kills: reported.oom_kills,
        hugetlb_allocations: reported.hugetlb_allocations,
        hugetlb_failures: reported.hugetlb_failures,
        allocation_stalls: reported.allocation_stalls,
        async_scanned_bytes: reported.async_scanned_bytes,
        direct_scanned_bytes: reported.direct_scanned_bytes,
        async_reclaimed_bytes: reported.async_reclaimed_bytes,
        direct_reclaimed_bytes: reported.direct_reclaimed_bytes,
    }
}

fn operation(served: turnstile_fsd::Operation) -> (String, Operation) {
    let latency = latency(served.total_ns, served.latency);
    (served.name.into(), Operation { count: served.count, errors: served.errors, latency })
}

fn share_data(server: &Server) -> ShareData {
    let cache = match server.cache() {
        Cache::Never => "never",
        Cache::Auto => "auto",
        Cache::Timed => "timed",
        Cache::Always => "always",
    };
    let Transfers { bytes_read, bytes_written, working_set_bytes, .. } = server.transfers();
    let working_set_bytes = working_set_bytes.min(bytes_read);
    ShareData { cache: cache.into(), bytes_read, bytes_written, working_set_bytes }
}

fn working_set_bytes(device: &DeviceCounters) -> Option<u64> {
    let disk_queues = device.queues.iter().filter_map(|queue| queue.disk.get());
    let sketches: Vec<_> = disk_queues.map(|disk| &disk.working_set).collect();
    if sketches.is_empty() {
        return None;
    }
    let bytes_read = device.queues.iter().map(|queue| queue.bytes_read.get()).sum();
    Some(WorkingSet::estimate_bytes(&sketches).min(bytes_read))
}

fn traffic(queue: &QueueCounters) -> Traffic {
    Traffic {
        requests: queue.requests.get(),
        bytes_read: queue.bytes_read.get(),
        bytes_written: queue.bytes_written.get(),
        flushes: queue.flushes.get(),
        deferred: queue.deferred.get(),
        throttled: queue.throttled.get(),
        throttled_ns: queue.throttled_ns.get(),
        notifications: queue.notifications.get(),
        interrupts: queue.interrupts.get(),
        errors: queue.errors.get(),
        exits_per_request: None,
        latency: latency(queue.latency.total_ns(), queue.latency.counts()),
        latency_by_operation: latency_by_operation(queue),
    }
}

fn latency_by_operation(queue: &QueueCounters) -> BTreeMap<String, Latency> {
    let Some(disk) = queue.disk.get() else { return BTreeMap::new() };
    [("read", &disk.reads), ("write", &disk.writes), ("flush", &disk.flushes)]
        .map(|(name, times)| (name.into(), latency(times.total_ns(), times.counts())))
        .into()
}

fn latency(total_ns: u64, counts: [u64; Histogram::BUCKETS]) -> Latency {
    let buckets = (0..).zip(counts).filter(|(_, count)| *count > 0);
    Latency {
        total_ns,
        buckets: buckets.map(|(bits, count)| Bucket { below_ns: 1 << bits, count }).collect(),
    }
}
