//! What vCPUs count.

use serde::{Deserialize, Serialize};

use super::Counts;

/// Exits from the guest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exits {
    /// All exits, whether KVM or Turnstile served them.
    pub total: Option<u64>,
    /// The exits by reason. A reason that is not listed did not occur.
    pub by_reason: Option<Counts>,
    /// The time from each exit to the next entry, by reason. That of `hlt` is idle time.
    pub time_ns_by_reason: Option<Counts>,
    /// The exits that KVM passed on to Turnstile, as `io` and `mmio`.
    pub to_vmm: Counts,
    /// Samples of the tracepoints that the kernel dropped. Each count that the tracepoints give
    /// may be short by up to so many.
    pub lost_samples: Option<u64>,
}

/// Accesses to guest addresses that the host had not mapped. Misconfigurations are not among them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EptViolations {
    /// All violations.
    pub total: u64,
    /// The violations by what lies at the address: `ram`, `dax`, `pmem` or `mmio`.
    pub by_region: Counts,
}

/// A range of guest addresses that has memory behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Region {
    /// `ram`, `dax` or `pmem`.
    pub name: String,
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
}

/// One vCPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vcpu {
    /// The vCPU's index, from 0.
    pub id: u32,
    /// The vCPU's exits.
    pub exits: Exits,
    /// The vCPU's EPT violations.
    pub ept_violations: Option<EptViolations>,
    /// KVM's own counters for the vCPU.
    pub kvm: Option<Counts>,
    /// What the tracepoints have delivered.
    pub samples: Option<Samples>,
}

/// The samples that arrived. Once some are lost these are lower bounds, but the difference over a
/// span without a loss is exact again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Samples {
    /// How many samples did not arrive.
    pub lost: u64,
    /// Exits by reason.
    pub exits: Counts,
    /// EPT violations by region.
    pub ept_violations: Option<Counts>,
    /// Time by reason.
    pub time_ns: Option<Counts>,
}
