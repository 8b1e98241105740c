//! What devices count.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One virtio device that Turnstile serves itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// The device's kind and number, such as `disk0`.
    pub id: String,
    /// The sum over the device's queues.
    #[serde(flatten)]
    pub total: Traffic,
    /// Accesses to the device's registers, doorbells apart. Each is an exit that Turnstile serves.
    pub register_accesses: u64,
    /// What the latest error was, on the first queue that has had one.
    pub last_error: Option<String>,
    /// For a disk that has been used, an estimate of the distinct bytes read since the VM started.
    #[serde(default)]
    pub working_set_bytes: Option<u64>,
    /// Each queue.
    pub queues: Vec<Traffic>,
}

/// One device of the host's that the guest drives. Its requests never reach Turnstile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Passthrough {
    /// The device's kind and number, such as `vfio0`.
    pub id: String,
    /// The device's PCI address on the host.
    pub address: String,
    /// Whether the device came from a pool, open and reset.
    pub pooled: bool,
    /// Accesses to the device's configuration space. Each is an exit that Turnstile serves.
    pub config_accesses: u64,
    /// Such accesses to the device's BARs: the first to each, and those to its MSI-X table.
    pub register_accesses: u64,
    /// The interrupts that the host's kernel has relayed, as `msix`, `msi` and `intx`. One that an
    /// IOMMU posts straight to a running vCPU is not among them, and costs no exit.
    pub interrupts: Option<BTreeMap<String, u64>>,
}

/// What went through a queue, or through all the queues of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Requests completed, with or without an error.
    pub requests: u64,
    /// Bytes delivered to the guest.
    pub bytes_read: u64,
    /// Bytes accepted from the guest.
    pub bytes_written: u64,
    /// Flushes completed.
    pub flushes: u64,
    /// Requests that would have blocked their queue, and were served in the background.
    pub deferred: u64,
    /// Requests that waited for a rate limit.
    pub throttled: u64,
    /// The time during which any request of a queue waits for a rate limit. A wait counts in full
    /// when it begins.
    #[serde(default)]
    pub throttled_ns: u64,
    /// Doorbell writes by the guest, each of which is an exit.
    pub notifications: u64,
    /// Interrupts raised.
    pub interrupts: u64,
    /// Requests that failed, and times that the guest broke a ring.
    pub errors: u64,
    /// Notifications, and for a whole device its register accesses too, over requests. It is `None`
    /// without requests. The exits that an interrupt causes cannot be traced to a device.
    pub exits_per_request: Option<f64>,
    /// The time from taking a request off the ring to putting it back.
    pub latency: Latency,
    /// For a disk, that time for each `read`, `write` and `flush` that succeeded, without any wait
    /// for a rate limit.
    #[serde(default)]
    pub latency_by_operation: BTreeMap<String, Latency>,
}

/// A histogram of durations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// The sum of the durations.
    pub total_ns: u64,
    /// The buckets that are not empty, in rising order.
    pub buckets: Vec<Bucket>,
}

/// The durations from half of a bound up to that bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bucket {
    /// The bound, a power of two.
    pub below_ns: u64,
    /// How many durations there are.
    pub count: u64,
}

impl Latency {
    /// How many durations there are.
    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|bucket| bucket.count).fold(0, u64::saturating_add)
    }

    /// The lowest bound under which `percent` of the durations lie, if there are any.
    pub fn bound_ns(&self, percent: u8) -> Option<u64> {
        let total: u128 = self.buckets.iter().map(|bucket| u128::from(bucket.count)).sum();
        let mut seen = 0;
        let bucket = self.buckets.iter().find(|bucket| {
            seen += u128::from(bucket.count);
            100 * seen >= total * u128::from(percent)
        });
        bucket.map(|bucket| bucket.below_ns)
    }
}

/// One shared directory. Its kicks and interrupts pass between KVM and its server, uncounted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Share {
    /// The share's kind and number, such as `fs0`.
    pub id: String,
    /// What the guest mounts.
    pub tag: String,
    /// Accesses to the device's registers, doorbells apart.
    pub register_accesses: u64,
    /// FUSE requests by name, such as `read`. Only Turnstile's own server reports them.
    pub operations: Option<BTreeMap<String, Operation>>,
    /// The data that those requests moved. Only Turnstile's own server reports it.
    #[serde(default)]
    pub data: Option<ShareData>,
}

/// The data of a share's reads and writes. What the guest maps through DAX is not among it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShareData {
    /// What the guest may keep of the data: the share's option `never`, `auto`, `timed` or `always`.
    pub cache: String,
    /// Bytes delivered to the guest.
    pub bytes_read: u64,
    /// Bytes accepted from the guest.
    pub bytes_written: u64,
    /// An estimate of the distinct bytes read since the VM started.
    pub working_set_bytes: u64,
}

/// One kind of FUSE request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Operation {
    /// How many requests were served.
    pub count: u64,
    /// How many of them failed. A lookup of a name that does not exist is one.
    pub errors: u64,
    /// The time from taking a request off its queue to writing the reply.
    pub latency: Latency,
}
