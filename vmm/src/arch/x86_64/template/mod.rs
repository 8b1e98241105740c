//! CPU templates: changes to the CPUID leaves and the MSRs with which a guest starts, in the JSON of
//! Firecracker's `PUT /cpu-config`.

mod features;
mod json;
mod presets;

use std::collections::BTreeSet;
use std::io;

use kvm_bindings::kvm_cpuid_entry2 as Leaf;
use kvm_ioctls::{Kvm, VcpuFd};
pub use presets::StaticCpuTemplate;
use serde::{Deserialize, Serialize};

use super::msrs;
use crate::error::Error;

/// Changes to the processor that a guest sees. The default changes nothing.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CpuTemplate {
    #[serde(with = "json::kvm_capabilities")]
    kvm_capabilities: Vec<Capability>,
    #[serde(deserialize_with = "json::cpuid_modifiers")]
    cpuid_modifiers: Vec<LeafModifier>,
    #[serde(deserialize_with = "json::msr_modifiers")]
    msr_modifiers: Vec<MsrModifier>,
}

/// A `KVM_CAP_*` number that is put on the list of those that the host must have, or taken off it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Capability {
    number: u32,
    is_required: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct LeafModifier {
    #[serde(deserialize_with = "json::leaf", serialize_with = "json::write_number")]
    leaf: u32,
    #[serde(deserialize_with = "json::subleaf", serialize_with = "json::write_number")]
    subleaf: u32,
    /// Replaces KVM's flags for the leaf, of which bit 0 says that the subleaf matters.
    #[serde(deserialize_with = "json::flags")]
    flags: u32,
    #[serde(deserialize_with = "json::modifiers")]
    modifiers: Vec<RegisterModifier>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RegisterModifier {
    #[serde(deserialize_with = "json::register")]
    register: Register,
    #[serde(with = "json::bitmap")]
    bitmap: Bitmap<32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct MsrModifier {
    #[serde(deserialize_with = "json::addr", serialize_with = "json::write_number")]
    addr: u32,
    #[serde(with = "json::bitmap")]
    bitmap: Bitmap<64>,
}

/// Gives the bits of `mask` in a register those of `value`, which has no other bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Bitmap<const BITS: u32> {
    mask: u64,
    value: u64,
}

impl<const BITS: u32> Bitmap<BITS> {
    fn apply(self, register: u64) -> u64 {
        register & !self.mask | self.value
    }
}

impl CpuTemplate {
    pub(super) fn check_capabilities(&self, kvm: &Kvm) -> Result<(), Error> {
        let mut required = BTreeSet::new();
        for capability in &self.kvm_capabilities {
            if capability.is_required {
                required.insert(capability.number);
            } else {
                required.remove(&capability.number);
            }
        }
        match required.into_iter().find(|&number| kvm.check_extension_raw(number.into()) <= 0) {
            Some(number) => {
                let problem = format!("this host's KVM lacks the capability {number}");
                Err(Error::setting("kvm_capabilities", problem))
            }
            None => Ok(()),
        }
    }

    /// Changes the leaves that KVM supports. The vendor stays, since the topology's leaves depend on it.
    pub(super) fn modify_leaves(&self, leaves: &mut [Leaf]) -> Result<(), Error> {
        for &LeafModifier { leaf, subleaf, flags, ref modifiers } in &self.cpuid_modifiers {
            let Some(entry) =
                leaves.iter_mut().find(|it| (it.function, it.index) == (leaf, subleaf))
            else {
                let problem =
                    format!("this host's KVM lacks the leaf {leaf:#x} with subleaf {subleaf:#x}");
                return Err(Error::setting("cpuid_modifiers", problem));
            };
            entry.flags = flags;
            for modifier in modifiers {
                let register = match modifier.register {
                    Register::Eax => &mut entry.eax,
                    _ if leaf == 0 => continue,
                    Register::Ebx => &mut entry.ebx,
                    Register::Ecx => &mut entry.ecx,
                    Register::Edx => &mut entry.edx,
                };
                *register = (modifier.bitmap.apply((*register).into()) & 0xffff_ffff) as u32;
            }
        }
        Ok(())
    }

    pub(super) fn msr_indices(&self) -> Vec<u32> {
        self.msr_modifiers.iter().map(|modifier| modifier.addr).collect()
    }

    /// `vcpu` must have its CPUID, by which KVM decides which MSRs it has and what they may hold.
    pub(super) fn modify_msrs(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let mut values = msrs::read(vcpu, &self.msr_indices())?;
        for &MsrModifier { addr, bitmap } in &self.msr_modifiers {
            let Some(value) = values.get_mut(&addr) else {
                let problem = format!("msr_modifiers: this host's KVM lacks the MSR {addr:#x}");
                return Err(io::Error::other(problem));
            };
            *value = bitmap.apply(*value);
        }
        msrs::write(vcpu, &values)
            .map_err(|error| io::Error::other(format!("msr_modifiers: {error}")))
    }
}
