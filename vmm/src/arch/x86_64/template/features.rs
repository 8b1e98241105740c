//! The names of the CPUID bits that the static templates change (Intel SDM 2A, and AMD's APM 3,
//! appendix E). Most are those of Linux's `/proc/cpuinfo`.

use super::Register::{self, *};

/// A leaf, its subleaf, and one of its registers.
pub(super) type Place = (u32, u32, Register);

#[rustfmt::skip]
const FEATURES: [(Place, &[(&str, u32)]); 10] = [
    ((1, 0, Ecx), &[
        ("dtes64", 2), ("monitor", 3), ("ds_cpl", 4), ("vmx", 5), ("smx", 6), ("est", 7),
        ("tm2", 8), ("cid", 10), ("sdbg", 11), ("fma", 12), ("xtpr", 14), ("pdcm", 15),
        ("dca", 18), ("movbe", 22),
    ]),
    ((1, 0, Edx), &[
        ("mce", 7), ("mtrr", 12), ("pn", 18), ("dts", 21), ("acpi", 22), ("ss", 27), ("tm", 29),
        ("ia64", 30), ("pbe", 31),
    ]),
    ((7, 0, Ebx), &[
        ("sgx", 2), ("bmi1", 3), ("hle", 4), ("avx2", 5), ("bmi2", 8), ("erms", 9),
        ("invpcid", 10), ("rtm", 11), ("cqm", 12), ("mpx", 14), ("rdt_a", 15), ("avx512f", 16),
        ("avx512dq", 17), ("rdseed", 18), ("adx", 19), ("avx512ifma", 21), ("pcommit", 22),
        ("clflushopt", 23), ("clwb", 24), ("intel_pt", 25), ("avx512pf", 26), ("avx512er", 27),
        ("avx512cd", 28), ("sha_ni", 29), ("avx512bw", 30), ("avx512vl", 31),
    ]),
    ((7, 0, Ecx), &[
        ("avx512vbmi", 1), ("umip", 2), ("pku", 3), ("ospke", 4), ("avx512_vbmi2", 6), ("gfni", 8),
        ("vaes", 9), ("vpclmulqdq", 10), ("avx512_vnni", 11), ("avx512_bitalg", 12),
        ("avx512_vpopcntdq", 14), ("la57", 16), ("rdpid", 22), ("sgx_lc", 30),
    ]),
    ((7, 0, Edx), &[
        ("avx512_4vnniw", 2), ("avx512_4fmaps", 3), ("fsrm", 4), ("avx512_vp2intersect", 8),
    ]),
    // The components of the XSAVE area.
    ((0xd, 0, Eax), &[
        ("bndregs", 3), ("bndcsr", 4), ("opmask", 5), ("zmm_hi256", 6), ("hi16_zmm", 7), ("pkru", 9),
    ]),
    ((0xd, 1, Eax), &[("xsavec", 1), ("xgetbv1", 2), ("xsaves", 3)]),
    ((0x8000_0001, 0, Ecx), &[
        ("svm", 2), ("abm", 5), ("sse4a", 6), ("misalignsse", 7), ("3dnowprefetch", 8),
        ("mwaitx", 29),
    ]),
    // AMD repeats MMX and FXSR of leaf 1 here.
    ((0x8000_0001, 0, Edx), &[
        ("mmxext", 22), ("amd_mmx", 23), ("amd_fxsr", 24), ("fxsr_opt", 25), ("pdpe1gb", 26),
    ]),
    ((0x8000_0008, 0, Ebx), &[
        ("clzero", 0), ("xsaveerptr", 2), ("wbnoinvd", 9), ("ibrs_preferred", 18),
        ("ibrs_same_mode", 19), ("no_lmsle", 20),
    ]),
];

/// The register that has the feature `name`, and its bit there.
pub(super) fn find(name: &str) -> Option<(Place, u32)> {
    FEATURES.iter().find_map(|(place, features)| {
        features.iter().find(|(known, _)| *known == name).map(|(_, bit)| (*place, *bit))
    })
}
