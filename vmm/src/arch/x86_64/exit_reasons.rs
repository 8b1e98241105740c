//! One set of names for Intel's and AMD's exit reasons.

pub(crate) const IO: &str = "io";
pub(crate) const EPT_VIOLATION: &str = "ept_violation";
pub(crate) const EPT_MISCONFIG: &str = "ept_misconfig";
const OTHER: &str = "other";

// The values of the tracepoint's `isa`.
const VMX: u64 = 1;
const SVM: u64 = 2;

/// The fields of the `kvm_exit` tracepoint from which [`name`] tells an exit's reason.
pub(crate) const TRACEPOINT_FIELDS: [&str; 4] = ["isa", "exit_reason", "info1", "intr_info"];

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
    const NMI_TYPE: u64 = 2;
    match reason & 0xffff {
        0 if interruption >> 8 & 7 == NMI_TYPE => "nmi",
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
    const RESERVED_BIT_SET: u64 = 1 << 3;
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
        // KVM sets a reserved bit in the entries of pages that it knows to be MMIO.
        0x400 if info1 & RESERVED_BIT_SET != 0 => EPT_MISCONFIG,
        0x400 => EPT_VIOLATION,
        0x401 | 0x402 => "apic",
        0xffff_ffff => "failed_entry",
        _ => OTHER,
    }
}

#[cfg(test)]
#[path = "exit_reasons_test.rs"]
mod tests;
