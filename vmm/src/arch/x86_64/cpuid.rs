//! The processor that the guest sees: the host's features, as one socket of cores with one thread
//! each. Leaves are those of the Intel SDM 2A and of AMD's APM 3, appendix E.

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

/// What decides a VM's leaves, beside those that KVM supports.
pub(super) struct Options {
    pub(super) cpus: u8,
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
                set(&mut leaf.eax, 14..=25, if is_shared { (1 << id_bits) - 1 } else { 0 });
                if leaf.function == CACHES {
                    set(&mut leaf.eax, 26..=31, (1 << id_bits) - 1);
                }
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                if leaf.index == 0 {
                    leaves.extend(topology(leaf.function, cpus, id_bits));
                }
                continue;
            }
            KVM_FEATURES if !options.has_async_page_faults => leaf.eax &= !ASYNC_PAGE_FAULTS,
            // KVM leaves the processor's name empty.
            function if BRAND.contains(&function) => {
                let host = __cpuid(function);
                leaf = Leaf { eax: host.eax, ebx: host.ebx, ecx: host.ecx, edx: host.edx, ..leaf };
            }
            // No SVM either, and no performance counters.
            AMD_FEATURES => leaf.ecx &= !(1 << 2 | 1 << 23),
            AMD_SIZES if !is_intel => {
                set(&mut leaf.ecx, 0..=7, cpus - 1);
                set(&mut leaf.ecx, 12..=15, id_bits);
            }
            PERFORMANCE_MONITORING
            | AMD_PERFORMANCE_MONITORING
            | AMD_TOPOLOGY
            | AMD_TOPOLOGY_V2 => {
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    xsave::restrict(&mut leaves, options.xsave_len);
    leaves
}

/// Makes `leaves` those of the vCPU whose APIC ID, and core, is `id`.
pub(super) fn set_apic_id(leaves: &mut [Leaf], id: u8) {
    for leaf in leaves {
        match leaf.function {
            FEATURES => set(&mut leaf.ebx, 24..=31, id.into()),
            TOPOLOGY | TOPOLOGY_V2 => leaf.edx = id.into(),
            AMD_TOPOLOGY => (leaf.eax, leaf.ebx) = (id.into(), id.into()),
            _ => {}
        }
    }
}

/// The thread level, the core level, and the end of the list.
fn topology(function: u32, cpus: u32, id_bits: u32) -> [Leaf; 3] {
    [(0, 1, 0, 1), (1, 2, id_bits, cpus), (2, 0, 0, 0)].map(|(index, kind, shift, count)| Leaf {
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

    const OPTIONS: Options =
        Options { cpus: 6, has_deadline_timer: true, has_async_page_faults: true, xsave_len: 4096 };

    /// The leaves of vCPU 4 of 6, on a host where every bit is set.
    fn leaf_on(vendor: &[u8; 4], function: u32, index: u32) -> Leaf {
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
        let mut leaves = for_vm(&supported, &OPTIONS);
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
