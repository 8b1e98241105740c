//! Firecracker's static templates, each of which makes a few kinds of host look like one processor.

use std::arch::x86_64::__cpuid;

use kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
use serde::{Deserialize, Serialize};

use super::features::{self, Place};
use super::{Bitmap, CpuTemplate, LeafModifier, MsrModifier, Register, RegisterModifier};

/// The values of `cpu_template` in Firecracker's machine configuration.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StaticCpuTemplate {
    C3,
    T2,
    T2S,
    T2CL,
    T2A,
    /// A template for Arm hosts, which is known only to be refused by name.
    V1N1,
    #[default]
    None,
}

struct Preset {
    vendor: &'static str,
    /// The name and the signature of each processor that the template is known to be safe on.
    hosts: &'static [(&'static str, u32)],
    /// The family, model and stepping that the guest sees.
    signature: u32,
    /// Lists of names from `features.rs`.
    hides: &'static [&'static str],
    shows: &'static str,
    arch_capabilities: Option<Bitmap<64>>,
}

const INTEL: &str = "GenuineIntel";
const AMD: &str = "AuthenticAMD";

/// The bits of EAX in leaf 1 that are not reserved.
const SIGNATURE_MASK: u32 = 0x0fff_3fff;
const IVY_BRIDGE: u32 = 0x3_06e4;
const HASWELL: u32 = 0x3_06f2;
const SKYLAKE: (&str, u32) = ("Skylake", 0x5_0654);
const CASCADE_LAKE: (&str, u32) = ("Cascade Lake", 0x5_0657);
const ICE_LAKE: (&str, u32) = ("Ice Lake", 0x6_06a6);
const MILAN: (&str, u32) = ("Milan", 0xa0_0f11);

const HIDDEN_BY_ALL: &str = "dtes64 monitor ds_cpl vmx tm2 cid sdbg xtpr pdcm pn dts acpi ss tm pbe \
    sgx sgx_lc hle rtm cqm rdt_a mpx bndregs bndcsr rdseed adx clflushopt clwb intel_pt sha_ni umip \
    pku ospke pkru la57 rdpid xsavec xgetbv1 xsaves 3dnowprefetch pdpe1gb \
    avx512f avx512dq avx512ifma avx512pf avx512er avx512cd avx512bw avx512vl avx512vbmi avx512_vnni \
    avx512_vpopcntdq avx512_4vnniw avx512_4fmaps opmask zmm_hi256 hi16_zmm";
const NEW_IN_HASWELL: &str = "fma movbe bmi1 bmi2 avx2 invpcid abm";
const HIDDEN_BY_T2: &str = "smx est dca ia64 pcommit gfni vaes vpclmulqdq fsrm mwaitx wbnoinvd \
    avx512_vbmi2 avx512_bitalg avx512_vp2intersect";
/// T2CL and T2A hide these, to offer the same instructions on both vendors' processors.
const AMD_EXTENSIONS: &str = "sse4a misalignsse mmxext fxsr_opt";

// IA32_ARCH_CAPABILITIES says which side channels a processor lacks, and what it has against them.
const ARCH_CAPABILITIES: u32 = 0x10a;
const RDCL_NO: u64 = 1 << 0;
const IBRS_ALL: u64 = 1 << 1;
const RSBA: u64 = 1 << 2;
const SKIP_L1D_FLUSH: u64 = 1 << 3;
const SSB_NO: u64 = 1 << 4;
const MDS_NO: u64 = 1 << 5;
const PSCHANGE_MC_NO: u64 = 1 << 6;
const TSX_CTRL: u64 = 1 << 7;
const TAA_NO: u64 = 1 << 8;
const PACKAGE_CONTROLS: u64 = 1 << 10;
const ENERGY_FILTERING: u64 = 1 << 11;
/// SBDR_SSDP_NO, FBSDP_NO and PSDP_NO.
const MMIO_STALE_DATA_NO: u64 = 0b111 << 13;
const FB_CLEAR: u64 = 1 << 17;
const RRSBA: u64 = 1 << 19;
const PBRSB_NO: u64 = 1 << 24;
const GDS_NO: u64 = 1 << 26;
const RFDS_NO: u64 = 1 << 27;
const RFDS_CLEAR: u64 = 1 << 28;

/// T2S shows exactly these, so that a guest that moves from Cascade Lake to Skylake stays protected.
#[rustfmt::skip]
const SET_BY_T2S: u64 = RSBA | SKIP_L1D_FLUSH | PSCHANGE_MC_NO | PACKAGE_CONTROLS | ENERGY_FILTERING
    | FB_CLEAR | RRSBA | GDS_NO | RFDS_NO;

/// T2CL shows these as the host has them, and no others.
#[rustfmt::skip]
const KEPT_BY_T2CL: u64 = RDCL_NO | IBRS_ALL | RSBA | SKIP_L1D_FLUSH | SSB_NO | MDS_NO
    | PSCHANGE_MC_NO | TSX_CTRL | TAA_NO | MMIO_STALE_DATA_NO | FB_CLEAR | RRSBA | PBRSB_NO | GDS_NO
    | RFDS_NO | RFDS_CLEAR;

const T2: Preset = Preset {
    vendor: INTEL,
    hosts: &[SKYLAKE, CASCADE_LAKE, ICE_LAKE],
    signature: HASWELL,
    hides: &[HIDDEN_BY_ALL, HIDDEN_BY_T2],
    shows: "mce mtrr erms",
    arch_capabilities: None,
};

const C3: Preset = Preset {
    signature: IVY_BRIDGE,
    hides: &[HIDDEN_BY_ALL, NEW_IN_HASWELL],
    shows: "mce mtrr",
    ..T2
};

const T2S: Preset = Preset {
    hosts: &[SKYLAKE, CASCADE_LAKE],
    arch_capabilities: Some(Bitmap { mask: u64::MAX, value: SET_BY_T2S }),
    ..T2
};

const T2CL: Preset = Preset {
    hosts: &[CASCADE_LAKE, ICE_LAKE],
    hides: &[HIDDEN_BY_ALL, HIDDEN_BY_T2, AMD_EXTENSIONS, "amd_mmx amd_fxsr"],
    arch_capabilities: Some(Bitmap { mask: !KEPT_BY_T2CL, value: 0 }),
    ..T2
};

const T2A: Preset = Preset {
    vendor: AMD,
    hosts: &[MILAN],
    hides: &[HIDDEN_BY_ALL, HIDDEN_BY_T2, AMD_EXTENSIONS, "svm clzero"],
    shows: "mce mtrr erms xsaveerptr ibrs_preferred ibrs_same_mode no_lmsle",
    ..T2
};

impl StaticCpuTemplate {
    /// The changes that this template makes, or why it does not suit this host.
    pub fn template(self) -> Result<CpuTemplate, String> {
        let leaf = __cpuid(0);
        let vendor = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
        self.template_on(&String::from_utf8_lossy(vendor.as_flattened()), __cpuid(1).eax)
    }

    /// As [`Self::template`], for a host with this vendor's string and this EAX in CPUID leaf 1.
    pub fn template_on(self, vendor: &str, signature: u32) -> Result<CpuTemplate, String> {
        let preset = match self {
            Self::C3 => C3,
            Self::T2 => T2,
            Self::T2S => T2S,
            Self::T2CL => T2CL,
            Self::T2A => T2A,
            Self::V1N1 => return Err("V1N1 is for Arm processors, and this host is x86-64".into()),
            Self::None => return Ok(CpuTemplate::default()),
        };
        if vendor != preset.vendor {
            let wanted = preset.vendor;
            return Err(format!(
                "{self:?} is for {wanted} processors, and this host's is {vendor}"
            ));
        }
        if !preset.hosts.iter().any(|(_, known)| *known == signature & SIGNATURE_MASK) {
            let names: Vec<_> = preset.hosts.iter().map(|(name, _)| *name).collect();
            return Err(format!(
                "{self:?} is for {}, and this host's processor has the signature {signature:#x}",
                names.join(" or ")
            ));
        }
        preset.expand()
    }
}

impl Preset {
    fn expand(&self) -> Result<CpuTemplate, String> {
        let mut template = CpuTemplate::default();
        let signature = Bitmap { mask: SIGNATURE_MASK.into(), value: self.signature.into() };
        add(&mut template.cpuid_modifiers, (1, 0, Register::Eax), signature);
        let hidden = self.hides.join(" ");
        for (names, value) in [(hidden.as_str(), 0), (self.shows, 1)] {
            for name in names.split(' ') {
                let (place, bit) =
                    features::find(name).ok_or_else(|| format!("no feature is named `{name}`"))?;
                let bitmap = Bitmap { mask: 1 << bit, value: value << bit };
                add(&mut template.cpuid_modifiers, place, bitmap);
            }
        }
        if let Some(bitmap) = self.arch_capabilities {
            template.msr_modifiers.push(MsrModifier { addr: ARCH_CAPABILITIES, bitmap });
        }
        Ok(template)
    }
}

/// Keeps one modifier for each register, since a snapshot holds the template as JSON.
fn add(leaves: &mut Vec<LeafModifier>, (leaf, subleaf, register): Place, bitmap: Bitmap<32>) {
    let new = RegisterModifier { register, bitmap };
    let Some(known) = leaves.iter_mut().find(|it| (it.leaf, it.subleaf) == (leaf, subleaf)) else {
        let flags = if matches!(leaf, 7 | 0xd) { KVM_CPUID_FLAG_SIGNIFCANT_INDEX } else { 0 };
        return leaves.push(LeafModifier { leaf, subleaf, flags, modifiers: vec![new] });
    };
    match known.modifiers.iter_mut().find(|it| it.register == register) {
        Some(modifier) => {
            modifier.bitmap.mask |= bitmap.mask;
            modifier.bitmap.value |= bitmap.value;
        }
        None => known.modifiers.push(new),
    }
}
