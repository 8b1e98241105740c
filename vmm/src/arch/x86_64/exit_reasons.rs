//! One set of names for Intel's and AMD's exit reasons.

use crate::stats::host::Virtualization;

pub(crate) const IO: &str = "io";
pub(crate) const EPT_VIOLATION: &str = "ept_violation";
pub(crate) const EPT_MISCONFIG: &str = "ept_misconfig";
const OTHER: &str = "other";

// The values of the tracepoint's `isa`.
const VMX: u64 = 1;
const SVM: u64 = 2;

/// The fields of the `kvm_exit` tracepoint from which [`name`] tells an exit's reason.
pub(crate) const TRACEPOINT_FIELDS: [&str; 4] = ["isa", "exit_reason", "info1", "intr_info"];

// The positions of fields in `TRACEPOINT_FIELDS`.
pub(crate) const REASON: usize = 1;
const INFO1: usize = 2;
const INTR_INFO: usize = 3;

/// Intel's NMI is an exception of this type.
const NMI: Variant = Variant { number: 0, field: INTR_INFO, mask: 7 << 8, value: 2 << 8 };
/// KVM sets a reserved bit in the entries of pages that it knows to be MMIO, and AMD reports that.
const RESERVED_BIT: Variant = Variant { number: 0x400, field: INFO1, mask: 1 << 3, value: 1 << 3 };

/// Gives each of a vendor's exits an index in a table, for code that cannot call [`name`].
///
/// The index is the reason under [`Self::MASK`] up to [`Self::LAST`], or else [`Self::VARIANT`].
#[derive(Debug)]
pub(crate) struct Numbering {
    isa: u64,
    /// The index of an EPT violation.
    pub(crate) violation: u16,
    pub(crate) variant: Variant,
}

/// An exit that shares its `number` with another, and has `value` under `mask` in a `field`.
#[derive(Debug)]
pub(crate) struct Variant {
    pub(crate) number: u16,
    pub(crate) field: usize,
    pub(crate) mask: u16,
    pub(crate) value: u16,
}

impl Numbering {
    pub(crate) const MASK: u16 = 0xffff;
    /// The index of all higher numbers. The only one is AMD's -1, for a failed entry.
    pub(crate) const LAST: u16 = 0x410;
    /// The index of the vendor's one [`Variant`].
    pub(crate) const VARIANT: u16 = Self::LAST + 1;
    pub(crate) const LEN: usize = Self::VARIANT as usize + 1;

    /// A software KVM has none.
    pub(crate) fn of(virtualization: Virtualization) -> Option<&'static Self> {
        match virtualization {
            Virtualization::Vmx => Some(&Self { isa: VMX, violation: 48, variant: NMI }),
            Virtualization::Svm => {
                Some(&Self { isa: SVM, violation: 0x400, variant: RESERVED_BIT })
            }
            Virtualization::Software => None,
        }
    }

    pub(crate) fn name(&self, index: u16) -> &'static str {
        let mut fields = [self.isa, index.into(), 0, 0];
        if index == Self::LAST {
            fields[REASON] = u32::MAX.into();
        } else if index == Self::VARIANT {
            fields[REASON] = self.variant.number.into();
            fields[self.variant.field] = self.variant.value.into();
        }
        name(fields)
    }
}

impl Variant {
    fn is_shown_by(&self, field: u64) -> bool {
        field & u64::from(self.mask) == u64::from(self.value)
    }
}

/// Names an exit by the values of [`TRACEPOINT_FIELDS`].
pub(crate) fn name([isa, reason, info1, interruption]: [u64; 4]) -> &'static str {
    match isa {
        VMX => intel(reason, interruption),
        SVM => amd(reason, info1),
        _ => OTHER,
    }
}

/// Intel SDM 3D, appendix C. The upper half of the reason holds flags.
fn intel(reason: u64, interruption: u64) -> &'static str {
    match reason & 0xffff {
        0 if NMI.is_shown_by(interruption) => "nmi",
        0 => "exception",
        1 => "interrupt",
        2 => "triple_fault",
        3 | 4 => "init",
        5 | 6 => "smi",
        7 => "interrupt_window",
        8 => "nmi_window",
        9 => "task_switch",
        10 => "cpuid",
        12 => "hlt",
        13 | 54 => "cache_flush",
        14 | 58 => "tlb_flush",
        15 => "rdpmc",
        16 | 51 => "rdtsc",
        18 => "hypercall",
        19..=27 | 50 | 53 | 59 => "nested_virtualization",
        28 => "cr_access",
        29 => "dr_access",
        30 => IO,
        31 | 32 | 78 | 79 | 84 | 85 => "msr",
        33 | 34 | 41 => "failed_entry",
        36 | 39 | 67 | 68 => "mwait",
        37 => "single_step",
        40 => "pause",
        43..=45 | 56 => "apic",
        46 | 47 => "descriptor_table",
        48 => EPT_VIOLATION,
        49 => EPT_MISCONFIG,
        52 => "preemption_timer",
        55 | 63 | 64 => "xstate",
        57 | 61 => "rdrand",
        60 => "sgx",
        62 => "pml_full",
        74 => "bus_lock",
        75 => "notify",
        _ => OTHER,
    }
}

/// AMD APM 2, appendix C. `info1` is its EXITINFO1.
fn amd(reason: u64, info1: u64) -> &'static str {
    match reason {
        0x00..=0x1f | 0x65 | 0x90..=0x9f => "cr_access",
        0x20..=0x3f => "dr_access",
        0x40..=0x5f | 0x75 | 0x88 => "exception",
        0x60 => "interrupt",
        0x61 => "nmi",
        0x62 | 0x73 => "smi",
        0x63 => "init",
        0x64 => "interrupt_window",
        0x66..=0x6d => "descriptor_table",
        0x6e | 0x87 => "rdtsc",
        0x6f => "rdpmc",
        0x72 => "cpuid",
        // KVM intercepts IRET to learn when it may inject the next NMI.
        0x74 => "nmi_window",
        0x76 | 0x89 => "cache_flush",
        0x77 => "pause",
        0x78 | 0xa6 => "hlt",
        0x79 | 0xa2 => "tlb_flush",
        0x7a | 0x80 | 0x82..=0x86 => "nested_virtualization",
        0x7b => IO,
        0x7c | 0x8f => "msr",
        0x7d => "task_switch",
        0x7f => "triple_fault",
        0x81 => "hypercall",
        0x8a..=0x8c => "mwait",
        0x8d => "xstate",
        0xa5 => "bus_lock",
        0x400 if RESERVED_BIT.is_shown_by(info1) => EPT_MISCONFIG,
        0x400 => EPT_VIOLATION,
        0x401 | 0x402 => "apic",
        0xffff_ffff => "failed_entry",
        _ => OTHER,
    }
}

#[cfg(test)]
#[path = "exit_reasons_test.rs"]
mod tests;
