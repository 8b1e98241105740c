//! The processor that the guest sees: the host's features, as one socket of cores with one or two
//! threads each. Leaves are those of the Intel SDM 2A and of AMD's APM 3, appendix E.
//!
//! The guest gets KVM's paravirtual EOI, IPIs, TLB flush, steal time and spinlocks. Its own halt
//! polling stays off: the host's KVM polls already, and only the host can see that another thread
//! wants the core.

use std::arch::x86_64::__cpuid;
use std::ops::RangeInclusive;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

use super::xsave;

const FEATURES: u32 = 1;
const CACHES: u32 = 4;
const PERFORMANCE_MONITORING: u32 = 0xa;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const KVM_FEATURES: u32 = 0x4000_0001;
const AMD_FEATURES: u32 = 0x8000_0001;
const BRAND: RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_PERFORMANCE_MONITORING: u32 = 0x8000_0022;
const AMD_TOPOLOGY_V2: u32 = 0x8000_0026;

/// KVM_FEATURE_ASYNC_PF, and its variants ASYNC_PF_VMEXIT and ASYNC_PF_INT.
const ASYNC_PAGE_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;

/// The bit in ECX of AMD's features without which a guest ignores AMD's leaves of caches and topology.
const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;

/// What decides a VM's leaves, beside those that KVM supports.
pub(super) struct Options {
    pub(super) cpus: u8,
    /// 1 or 2. The threads of a core have consecutive APIC IDs.
    pub(super) threads_per_core: u8,
    pub(super) has_deadline_timer: bool,
    /// Whether the guest may run another task while the host fetches a page.
    pub(super) has_async_page_faults: bool,
    /// The bytes of state that KVM keeps for each vCPU.
    pub(super) xsave_len: u32,
}

/// The leaves of every vCPU, from those that KVM supports.
pub(super) fn for_vm(supported: &[Leaf], options: &Options) -> Vec<Leaf> {
    let cpus = u32::from(options.cpus);
    let id_bits = cpus.next_power_of_two().ilog2();
    let threads = u32::from(options.threads_per_core);
    let is_intel =
        supported.iter().any(|leaf| leaf.function == 0 && leaf.ebx.to_le_bytes() == *b"Genu");
    let mut leaves = Vec::new();
    for &(mut leaf) in supported {
        match leaf.function {
            FEATURES => {
                set(&mut leaf.ebx, 16..=23, if is_intel { 1 << id_bits } else { cpus });
                set(&mut leaf.edx, 28..=28, (cpus > 1).into());
                // No VMX: nested virtualization is a wide way into the host's kernel.
                set(&mut leaf.ecx, 5..=5, 0);
                set(&mut leaf.ecx, 24..=24, options.has_deadline_timer.into());
                // A hypervisor is present.
                set(&mut leaf.ecx, 31..=31, 1);
            }
            CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                let is_shared = leaf.eax >> 5 & 7 >= 3;
                set(&mut leaf.eax, 14..=25, if is_shared { 1 << id_bits } else { threads } - 1);
                if leaf.function == CACHES {
                    set(&mut leaf.eax, 26..=31, (1 << id_bits) / threads - 1);
                }
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                if leaf.index == 0 {
                    leaves.extend(topology(leaf.function, cpus, threads, id_bits));
                }
                continue;
            }
            KVM_FEATURES if !options.has_async_page_faults => leaf.eax &= !ASYNC_PAGE_FAULTS,
            // KVM leaves the processor's name empty.
            function if BRAND.contains(&function) => {
                let host = __cpuid(function);
                leaf = Leaf { eax: host.eax, ebx: host.ebx, ecx: host.ecx, edx: host.edx, ..leaf };
            }
            AMD_FEATURES => {
                // No SVM either, and no performance counters.
                leaf.ecx &= !(1 << 2 | 1 << 23);
                if threads > 1 && supported.iter().any(|leaf| leaf.function == AMD_TOPOLOGY) {
                    leaf.ecx |= TOPOLOGY_EXTENSIONS;
                }
            }
            AMD_TOPOLOGY => {
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, (threads - 1) << 8, 0, 0)
            }
            AMD_SIZES if !is_intel => {
                set(&mut leaf.ecx, 0..=7, cpus - 1);
                set(&mut leaf.ecx, 12..=15, id_bits);
            }
            PERFORMANCE_MONITORING | AMD_PERFORMANCE_MONITORING | AMD_TOPOLOGY_V2 => {
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    xsave::restrict(&mut leaves, options.xsave_len);
    leaves
}

/// Makes `leaves` those of the vCPU whose APIC ID is `id`.
pub(super) fn set_apic_id(leaves: &mut [Leaf], id: u8) {
    for leaf in leaves {
        match leaf.function {
            FEATURES => set(&mut leaf.ebx, 24..=31, id.into()),
            TOPOLOGY | TOPOLOGY_V2 => leaf.edx = id.into(),
            AMD_TOPOLOGY => {
                let threads = (leaf.ebx >> 8 & 0xff) + 1;
                leaf.eax = id.into();
                set(&mut leaf.ebx, 0..=7, u32::from(id) / threads);
            }
            _ => {}
        }
    }
}

/// The thread level, the core level, and the end of the list.
fn topology(function: u32, cpus: u32, threads: u32, id_bits: u32) -> [Leaf; 3] {
    let levels = [(0, 1, threads.ilog2(), threads), (1, 2, id_bits, cpus), (2, 0, 0, 0)];
    levels.map(|(index, kind, shift, count)| Leaf {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: shift,
        ebx: count,
        ecx: kind << 8 | index,
        ..Default::default()
    })
}

fn set(register: &mut u32, bits: RangeInclusive<u32>, value: u32) {
    let mask = u32::MAX >> (31 - bits.end() + bits.start()) << bits.start();
    *register = *register & !mask | value << bits.start() & mask;
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPTIONS: Options = Options {
        cpus: 6,
        threads_per_core: 1,
        has_deadline_timer: true,
        has_async_page_faults: true,
        xsave_len: 4096,
    };

    /// The leaves of vCPU 4 of 6, on a host where every bit is set.
    fn leaf_on(vendor: &[u8; 4], function: u32, index: u32) -> Leaf {
        leaf_with(&OPTIONS, vendor, function, index)
    }

    fn leaf_with(options: &Options, vendor: &[u8; 4], function: u32, index: u32) -> Leaf {
        let full = |function, index, eax| Leaf {
            function,
            index,
            eax,
            ebx: !0,
            ecx: !0,
            edx: !0,
            ..Default::default()
        };
        let cache = |level: u32| !0xff | level << 5 | 3;
        let mut supported = vec![Leaf { ebx: u32::from_le_bytes(*vendor), ..Default::default() }];
        supported.extend(
            [FEATURES, TOPOLOGY, AMD_FEATURES, AMD_SIZES, AMD_TOPOLOGY].map(|it| full(it, 0, !0)),
        );
        supported.extend([full(CACHES, 0, cache(2)), full(CACHES, 1, cache(3))]);
        let mut leaves = for_vm(&supported, options);
        set_apic_id(&mut leaves, 4);
        leaves.into_iter().find(|leaf| (leaf.function, leaf.index) == (function, index)).unwrap()
    }

    #[test]
    fn intel_shows_one_socket_of_cores_that_share_the_last_cache_alone() {
        let leaf = |function, index| leaf_on(b"Genu", function, index);
        assert_eq!(leaf(FEATURES, 0).ebx >> 16, 0x0408);
        let threads = leaf(TOPOLOGY, 0);
        let cores = leaf(TOPOLOGY, 1);
        assert_eq!((threads.eax, threads.ebx, threads.ecx, threads.edx), (0, 1, 0x100, 4));
        assert_eq!((cores.eax, cores.ebx, cores.ecx, cores.edx), (3, 6, 0x201, 4));
        assert_eq!([0, 1].map(|index| leaf(CACHES, index).eax >> 14), [7 << 12, 7 << 12 | 7]);
    }

    #[test]
    fn amd_shows_the_same() {
        let leaf = |function| leaf_on(b"Auth", function, 0);
        assert_eq!(leaf(AMD_SIZES).ecx & 0xf0ff, 0x3005);
        let topology = leaf(AMD_TOPOLOGY);
        assert_eq!((topology.eax, topology.ebx, topology.ecx), (4, 4, 0));
    }

    #[test]
    fn with_smt_two_threads_share_a_core_and_its_caches() {
        let options = Options { threads_per_core: 2, ..OPTIONS };
        let intel = |function, index| leaf_with(&options, b"Genu", function, index);
        let levels = [0, 1].map(|index| intel(TOPOLOGY, index)).map(|leaf| (leaf.eax, leaf.ebx));
        assert_eq!(levels, [(1, 2), (3, 6)]);
        assert_eq!([0, 1].map(|index| intel(CACHES, index).eax >> 14), [3 << 12 | 1, 3 << 12 | 7]);
        let amd = leaf_with(&options, b"Auth", AMD_TOPOLOGY, 0);
        assert_eq!((amd.eax, amd.ebx), (4, 0x102));
    }

    #[test]
    fn a_tile_configuration_without_its_data_does_not_reach_the_guest() {
        let offered = Leaf { function: 0xd, eax: 0x2_02e7, ..Default::default() };
        assert_eq!(for_vm(&[offered], &OPTIONS)[0].eax, 0x2e7);
    }

    #[test]
    fn nested_virtualization_and_performance_counters_are_hidden() {
        assert_eq!(leaf_on(b"Genu", FEATURES, 0).ecx, !(1 << 5));
        assert_eq!(leaf_on(b"Auth", AMD_FEATURES, 0).ecx, !(1 << 2 | 1 << 23));
    }
}
