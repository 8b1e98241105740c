//! The state that KVM keeps for a VM and its vCPUs, as a snapshot has it.
//!
//! KVM's structures are stored as their bytes, which are part of Linux's stable interface.

mod clocks;
mod shadow_stack;
mod vcpu;

use std::io;
use std::time::Duration;

use kvm_bindings::*;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;
use vcpu::SavedVcpu;

use super::cpu::CpuModel;
use super::msrs;

/// KVM takes a difference of one part in so many for one of calibration, and does not scale.
const TSC_TOLERANCE: u32 = 4000;

const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedKvm {
    /// The function, the index, the flags and the four registers of each CPUID leaf.
    cpuid: Vec<[u32; 7]>,
    tsc_khz: u32,
    /// One value serves all vCPUs, so that their counters are equal after a restore.
    tsc: u64,
    kvmclock_ns: u64,
    interrupt_controllers: [Chip; 3],
    vcpus: Vec<SavedVcpu>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Chip(kvm_irqchip);

impl std::fmt::Debug for Chip {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Chip").field(&self.0.chip_id).finish()
    }
}

impl SavedKvm {
    /// `vcpus` must be out of the guest with their last exit complete.
    ///
    /// # Safety
    ///
    /// `model` must have created `vcpus`.
    pub(crate) unsafe fn read(vm: &VmFd, model: &CpuModel, vcpus: &[&VcpuFd]) -> io::Result<Self> {
        let mut saved = Vec::new();
        let mut latest: Option<(&VcpuFd, u64)> = None;
        for &vcpu in vcpus {
            // SAFETY: the caller vouches for the model.
            saved.push(unsafe { SavedVcpu::read(vcpu, model) }?);
            // The latest, so that no vCPU sees its counter go back.
            let tsc = msrs::read_tsc(vcpu)?;
            if latest.is_none_or(|(_, highest)| tsc > highest) {
                latest = Some((vcpu, tsc));
            }
        }
        let (latest, _) = latest.ok_or_else(|| io::Error::other("the VM has no vCPU"))?;
        let tsc_khz = latest.get_tsc_khz()?;
        let (tsc, kvmclock_ns) = clocks::read(vm, latest, tsc_khz)?;
        let mut chips = CHIPS.map(|chip_id| Chip(kvm_irqchip { chip_id, ..Default::default() }));
        for Chip(chip) in &mut chips {
            vm.get_irqchip(chip).context("read an interrupt controller")?;
        }
        let flatten = |leaf: &kvm_cpuid_entry2| {
            [leaf.function, leaf.index, leaf.flags, leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
        };
        let cpuid = model.leaves().iter().map(flatten).collect();
        Ok(Self { cpuid, tsc_khz, tsc, kvmclock_ns, interrupt_controllers: chips, vcpus: saved })
    }

    /// The same state, with kvm-clock later by `time`.
    pub(crate) fn with_clock_advanced(&self, time: Duration) -> Self {
        let nanos = time.as_nanos().try_into().unwrap_or(u64::MAX);
        Self { kvmclock_ns: self.kvmclock_ns.saturating_add(nanos), ..self.clone() }
    }

    pub(crate) fn vcpu_count(&self) -> usize {
        self.vcpus.len()
    }

    pub(crate) fn leaves(&self) -> Vec<kvm_cpuid_entry2> {
        let leaf = |&[function, index, flags, eax, ebx, ecx, edx]: &[u32; 7]| kvm_cpuid_entry2 {
            function,
            index,
            flags,
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        };
        self.cpuid.iter().map(leaf).collect()
    }

    /// Gives the state to new vCPUs. The clocks go on from where they were saved, so the guest's
    /// monotonic time does not jump.
    pub(crate) fn write(&self, vm: &VmFd, model: &CpuModel, vcpus: &[&VcpuFd]) -> io::Result<()> {
        for (vcpu, saved) in vcpus.iter().zip(&self.vcpus) {
            set_tsc_frequency(vm, vcpu, self.tsc_khz)?;
            saved.write_registers(vcpu, model)?;
        }
        // A timer's deadline is a value of the TSC, so the counters come before it.
        msrs::write_tsc(vcpus, self.tsc)?;
        if let Some(first) = vcpus.first() {
            clocks::set_kvmclock(vm, first, self.tsc_khz, (self.tsc, self.kvmclock_ns))?;
        }
        for (vcpu, saved) in vcpus.iter().zip(&self.vcpus) {
            saved.write_timers_and_events(vcpu)?;
        }
        // The I/O APIC delivers what it has pending at once, to the local APICs as they now are.
        for (chip_id, Chip(chip)) in CHIPS.into_iter().zip(&self.interrupt_controllers) {
            vm.set_irqchip(&kvm_irqchip { chip_id, ..*chip })
                .context("set an interrupt controller")?;
        }
        Ok(())
    }
}

/// Without scaling, KVM would accept a higher rate and make the counter jump to keep up with it.
fn set_tsc_frequency(vm: &VmFd, vcpu: &VcpuFd, khz: u32) -> io::Result<()> {
    let own = vcpu.get_tsc_khz()?;
    if own == khz {
        return Ok(());
    }
    let is_near = own.abs_diff(khz) <= own / TSC_TOLERANCE;
    let is_possible = is_near || khz > 0 && vm.check_extension(Cap::TscControl);
    if !is_possible || vcpu.set_tsc_khz(khz).is_err() {
        return Err(io::Error::other(format!(
            "the guest's TSC counts at {khz} kHz and this host's at {own}, which it cannot scale"
        )));
    }
    Ok(())
}
