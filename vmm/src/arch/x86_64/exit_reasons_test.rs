//! Checks the numbers against the kernel's headers, by the names that those give them.

use std::collections::BTreeMap;
use std::fs;

use super::*;

/// Our name, Intel's in `asm/vmx.h` and AMD's in `asm/svm.h`.
const NAMES: &[(&str, &str, &str)] = &[
    (
        "apic",
        "TPR_BELOW_THRESHOLD APIC_ACCESS EOI_INDUCED APIC_WRITE",
        "AVIC_INCOMPLETE_IPI AVIC_UNACCELERATED_ACCESS",
    ),
    ("bus_lock", "BUS_LOCK", ""),
    ("cache_flush", "INVD WBINVD", "INVD WBINVD"),
    ("cpuid", "CPUID", "CPUID"),
    (
        "cr_access",
        "CR_ACCESS",
        "READ_CR0 READ_CR8 WRITE_CR0 WRITE_CR4 CR0_SEL_WRITE CR4_WRITE_TRAP",
    ),
    ("descriptor_table", "GDTR_IDTR LDTR_TR", "IDTR_READ TR_WRITE"),
    ("dr_access", "DR_ACCESS", "READ_DR0 WRITE_DR7"),
    ("ept_misconfig", "EPT_MISCONFIG", ""),
    ("ept_violation", "EPT_VIOLATION", "NPF"),
    ("exception", "EXCEPTION_NMI", "EXCP_BASE LAST_EXCP SWINT ICEBP"),
    ("failed_entry", "INVALID_STATE MSR_LOAD_FAIL MCE_DURING_VMENTRY", ""),
    ("hlt", "HLT", "HLT"),
    ("hypercall", "VMCALL", "VMMCALL"),
    ("init", "INIT_SIGNAL SIPI_SIGNAL", "INIT"),
    ("interrupt", "EXTERNAL_INTERRUPT", "INTR"),
    ("interrupt_window", "INTERRUPT_WINDOW", "VINTR"),
    ("io", "IO_INSTRUCTION", "IOIO"),
    ("msr", "MSR_READ MSR_WRITE", "MSR EFER_WRITE_TRAP"),
    ("mwait", "MWAIT_INSTRUCTION MONITOR_INSTRUCTION UMWAIT TPAUSE", "MONITOR MWAIT MWAIT_COND"),
    (
        "nested_virtualization",
        "VMCLEAR VMLAUNCH VMPTRLD VMPTRST VMREAD VMRESUME VMWRITE VMOFF VMON INVEPT INVVPID VMFUNC",
        "VMRUN VMLOAD VMSAVE STGI CLGI SKINIT INVLPGA",
    ),
    ("nmi", "", "NMI"),
    ("nmi_window", "NMI_WINDOW", "IRET"),
    ("notify", "NOTIFY", ""),
    ("pause", "PAUSE_INSTRUCTION", "PAUSE"),
    ("pml_full", "PML_FULL", ""),
    ("preemption_timer", "PREEMPTION_TIMER", ""),
    ("rdpmc", "RDPMC", "RDPMC"),
    ("rdrand", "RDRAND RDSEED", ""),
    ("rdtsc", "RDTSC RDTSCP", "RDTSC RDTSCP"),
    ("sgx", "ENCLS", ""),
    ("single_step", "MONITOR_TRAP_FLAG", ""),
    ("smi", "", "SMI RSM"),
    ("task_switch", "TASK_SWITCH", "TASK_SWITCH"),
    ("tlb_flush", "INVLPG INVPCID", "INVLPG INVPCID"),
    ("triple_fault", "TRIPLE_FAULT", "SHUTDOWN"),
    ("xstate", "XSETBV XSAVES XRSTORS", "XSETBV"),
];

/// Only headers from Linux 6.0 on have it.
const RECENT: &str = "NOTIFY";

fn defines(header: &str, prefix: &str) -> BTreeMap<String, u64> {
    let read = |dir| fs::read_to_string(format!("/usr/include/{dir}asm/{header}"));
    let text = read("x86_64-linux-gnu/").or_else(|_| read("")).expect("install linux-libc-dev");
    let define = |line: &str| {
        let mut words = line.strip_prefix("#define")?.split_whitespace();
        let name = words.next()?.strip_prefix(prefix)?;
        let value = words.next()?;
        let hex = value.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16));
        Some((name.to_owned(), hex.unwrap_or_else(|| value.parse()).ok()?))
    };
    text.lines().filter_map(define).collect()
}

fn name(isa: u64, reason: u64) -> &'static str {
    super::name([isa, reason, 0, 0])
}

#[test]
fn every_intel_reason_in_the_header_has_the_right_name() {
    let mut header = defines("vmx.h", "EXIT_REASON_");
    for (ours, theirs, _) in NAMES {
        for theirs in theirs.split_whitespace() {
            match header.remove(theirs) {
                Some(number) => assert_eq!(name(VMX, number), *ours, "{theirs}"),
                None => assert_eq!(theirs, RECENT),
            }
        }
    }
    header.retain(|_, number| (7..=75).contains(number));
    assert_eq!(header, BTreeMap::new(), "these have no name");
}

#[test]
fn amd_reasons_have_the_same_names() {
    let header = defines("svm.h", "SVM_EXIT_");
    for (ours, _, theirs) in NAMES {
        for theirs in theirs.split_whitespace() {
            assert_eq!(name(SVM, header[theirs]), *ours, "{theirs}");
        }
    }
}

#[test]
fn details_tell_apart_what_shares_a_number() {
    assert_eq!(super::name([SVM, 0x400, 0x1_0000_000d, 0]), EPT_MISCONFIG);
    assert_eq!(super::name([SVM, 0x400, 0x1_0000_0006, 0]), EPT_VIOLATION);
    assert_eq!(super::name([VMX, 0, 0, 0x8000_0202]), "nmi");
    assert_eq!(name(VMX, 1 << 26 | 48), EPT_VIOLATION);
}

#[test]
fn the_indexes_of_a_table_have_the_same_names() {
    let names = |virtualization| {
        let numbering = Numbering::of(virtualization).unwrap();
        let indexes =
            [numbering.violation, numbering.variant.number, Numbering::VARIANT, Numbering::LAST];
        indexes.map(|index| numbering.name(index))
    };
    assert_eq!(names(Virtualization::Vmx), [EPT_VIOLATION, "exception", "nmi", OTHER]);
    assert_eq!(
        names(Virtualization::Svm),
        [EPT_VIOLATION, EPT_VIOLATION, EPT_MISCONFIG, "failed_entry"]
    );
}
