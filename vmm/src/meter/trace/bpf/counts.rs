//! The memory in which the programs count, and what its words mean.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::arch::exit_reasons::{EPT_MISCONFIG, EPT_VIOLATION, Numbering};
use crate::meter::regions::RegionMap;
use crate::stats::{Counts, Samples};

/// One vCPU's counts, on cache lines of their own. Only programs that run on its thread write them.
#[repr(C, align(64))]
pub(super) struct VcpuCounts {
    /// 1 from an EPT violation's exit until the page fault tracepoint has given its address.
    pub(super) awaits_address: AtomicU64,
    /// The violations whose address never came.
    pub(super) lost_addresses: AtomicU64,
    /// Violations in the order of [`RegionMap::NAMES`].
    pub(super) violations: [AtomicU64; RegionMap::NAMES.len()],
    /// Exits by their index in the processor's [`Numbering`].
    pub(super) exits: [AtomicU64; Numbering::LEN],
}

impl VcpuCounts {
    /// Names the counts. `total` is KVM's own count of the vCPU's exits, read before.
    pub(super) fn to_samples(
        &self,
        numbering: &Numbering,
        shows_misconfigurations: bool,
        total: Option<u64>,
    ) -> Samples {
        let read = |word: &AtomicU64| word.load(Ordering::Relaxed);
        let mut exits = Counts::new();
        for (index, count) in (0..).zip(self.exits.iter().map(read)) {
            if count > 0 {
                *exits.entry(numbering.name(index).into()).or_default() += count;
            }
        }
        // The kernel skips a program on a CPU where it has preempted another user of BPF.
        let lost_exits = total.unwrap_or(0).saturating_sub(exits.values().sum());

        let regions = RegionMap::NAMES.map(String::from);
        let mut violations: Counts =
            regions.into_iter().zip(self.violations.iter().map(read)).collect();
        if !shows_misconfigurations && exits.contains_key(EPT_VIOLATION) {
            let on_mmio = violations.insert(RegionMap::MMIO.into(), 0).unwrap_or(0);
            *exits.entry(EPT_MISCONFIG.into()).or_default() += on_mmio;
            exits.insert(EPT_VIOLATION.into(), violations.values().sum());
        }
        Samples {
            lost: lost_exits + read(&self.lost_addresses),
            exits,
            ept_violations: Some(violations),
            time_ns: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::host::Virtualization;

    /// An AMD vCPU with five nested page faults, of which three were on MMIO.
    fn five_faults(shows_misconfigurations: bool, total: u64) -> Samples {
        let numbering = Numbering::of(Virtualization::Svm).unwrap();
        let counts = VcpuCounts {
            awaits_address: 0.into(),
            lost_addresses: 0.into(),
            violations: [2, 0, 0, 3].map(AtomicU64::new),
            exits: [const { AtomicU64::new(0) }; Numbering::LEN],
        };
        counts.exits[usize::from(numbering.violation)].store(5, Ordering::Relaxed);
        counts.to_samples(numbering, shows_misconfigurations, Some(total))
    }

    #[test]
    fn doorbells_are_no_violations_on_zen_4_which_reports_them_as_such() {
        let samples = five_faults(false, 5);
        assert_eq!([samples.exits[EPT_VIOLATION], samples.exits[EPT_MISCONFIG]], [2, 3]);
        assert_eq!(samples.ept_violations.unwrap()["mmio"], 0);
        assert_eq!(five_faults(true, 5).exits, [(EPT_VIOLATION.into(), 5)].into());
    }

    #[test]
    fn exits_that_only_kvm_has_counted_are_lost() {
        assert_eq!([4, 5, 7].map(|total| five_faults(true, total).lost), [0, 0, 2]);
    }
}
