//! What vCPUs count.

use serde::{Deserialize, Serialize};

use super::Counts;

/// Exits from the guest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exits {
    /// All of them, whether KVM or Turnstile served them.
    pub total: Option<u64>,
    /// The same by reason. A reason that is not listed did not occur.
    pub by_reason: Option<Counts>,
    /// The time from each exit to the next entry, by reason. That of `hlt` is idle time.
    pub time_ns_by_reason: Option<Counts>,
    /// Those that KVM passed on to Turnstile, as `io` and `mmio`.
    pub to_vmm: Counts,
    /// Samples of the tracepoints that the kernel dropped. Each count that the tracepoints give
    /// may be short by up to so many.
    pub lost_samples: Option<u64>,
}

/// Accesses to guest addresses that the host had not mapped. Misconfigurations are not among them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EptViolations {
    /// All of them.
    pub total: u64,
    /// The same by what lies at the address: `ram`, `dax`, `pmem` or `mmio`.
    pub by_region: Counts,
}

/// One vCPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vcpu {
    /// Counts from 0.
    pub id: u32,
    /// Its exits.
    pub exits: Exits,
    /// Its EPT violations.
    pub ept_violations: Option<EptViolations>,
    /// KVM's own counters for it.
    pub kvm: Option<Counts>,
    /// What the tracepoints have delivered.
    pub samples: Option<Samples>,
}

/// The samples that arrived. Once some are lost these are lower bounds, but the difference over a
/// span without a loss is exact again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Samples {
    /// How many did not arrive.
    pub lost: u64,
    /// Exits by reason.
    pub exits: Counts,
    /// EPT violations by region.
    pub ept_violations: Option<Counts>,
    /// Time by reason.
    pub time_ns: Option<Counts>,
}
