//! The state of one vCPU.

use std::collections::BTreeMap;
use std::io;

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use super::shadow_stack;
use crate::arch::x86_64::cpu::CpuModel;
use crate::arch::x86_64::host::virtualization;
use crate::arch::x86_64::msrs;
use crate::arch::x86_64::vectors::Vectors;
use crate::stats::host::Virtualization;

/// The bit in a task state segment's type that says that it is in use.
const TSS_BUSY: u8 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SavedVcpu {
    mp_state: u32,
    registers: kvm_regs,
    special_registers: kvm_sregs,
    debug_registers: kvm_debugregs,
    xcrs: kvm_xcrs,
    shadow_stack_pointer: Option<u64>,
    /// The XSAVE area in the standard format, without the zeroes at its end.
    xsave: Vec<u8>,
    msrs: BTreeMap<u32, u64>,
    local_apic: kvm_lapic_state,
    events: kvm_vcpu_events,
}

impl SavedVcpu {
    /// # Safety
    ///
    /// `model` must have created `vcpu`.
    pub(super) unsafe fn read(vcpu: &VcpuFd, model: &CpuModel) -> io::Result<Self> {
        // This comes first, as KVM acts on a pending INIT or SIPI here, which changes the rest.
        let mp_state = vcpu.get_mp_state()?.mp_state;
        // SAFETY: the model has restricted the vCPU's CPUID to that length.
        let Vectors(mut xsave) = unsafe { Vectors::of(vcpu, model.xsave_len) }?;
        xsave.truncate(xsave.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
        let special_registers = vcpu.get_sregs()?;
        Ok(Self {
            mp_state,
            registers: vcpu.get_regs()?,
            special_registers,
            shadow_stack_pointer: shadow_stack::read(vcpu, &special_registers),
            debug_registers: vcpu.get_debug_regs()?,
            xcrs: vcpu.get_xcrs()?,
            xsave,
            // A timer that expires between these two is then in both, and not in neither.
            msrs: msrs::read(vcpu, &model.msrs)?,
            local_apic: vcpu.get_lapic()?,
            // This comes last, as the other reads may change what is pending.
            events: vcpu.get_vcpu_events()?,
        })
    }

    pub(super) fn write_registers(&self, vcpu: &VcpuFd, model: &CpuModel) -> io::Result<()> {
        vcpu.set_mp_state(kvm_mp_state { mp_state: self.mp_state }).context("set the run state")?;
        vcpu.set_regs(&self.registers).context("set the registers")?;
        vcpu.set_sregs(&self.special_registers_for_host()).context("set the special registers")?;
        vcpu.set_xcrs(&self.xcrs).context("set XCR0")?;
        Vectors::load(vcpu, &self.xsave, model.xsave_len).context("set the XSAVE state")?;
        Ok(vcpu.set_debug_regs(&self.debug_registers).context("set the debug registers")?)
    }

    /// AMD's processors keep the task register without its busy bit, which KVM adds when it is read
    /// (`svm_get_segment` in Linux). With that bit, QEMU's emulation of one denies programs every port.
    fn special_registers_for_host(&self) -> kvm_sregs {
        let mut registers = self.special_registers;
        if matches!(virtualization(), Virtualization::Svm) {
            registers.tr.type_ &= !TSS_BUSY;
        }
        registers
    }

    /// The special registers must have been written, since they have the APIC's mode.
    pub(super) fn write_timers_and_events(&self, vcpu: &VcpuFd) -> io::Result<()> {
        // KVM ignores a deadline unless the APIC's timer is in that mode already.
        vcpu.set_lapic(&self.local_apic).context("set the local APIC")?;
        msrs::write(vcpu, &self.msrs)?;
        if let Some(pointer) = self.shadow_stack_pointer {
            shadow_stack::write(vcpu, pointer).context("set the shadow stack pointer")?;
        }
        // Writing the registers would drop a pending exception, so this comes last.
        Ok(vcpu.set_vcpu_events(&self.events).context("set the pending events")?)
    }
}
