//! What KVM needs for a VM on x86, beside its memory: above all the interrupt controllers.

use kvm_bindings::*;
use kvm_ioctls::VmFd;

use super::layout;
use crate::error::{Context, Error};

/// The interrupt lines below this one are pins of the I/O APIC.
pub(crate) const FIRST_MSI_GSI: u32 = layout::IO_APIC_PINS as u32;

const PIC_PINS: u32 = 8;

pub(crate) fn set_up_vm(vm: &VmFd) -> Result<(), Error> {
    // KVM would back an AMD guest's counters with the host's perf events, whatever CPUID says.
    let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
    let no_counters = kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() };
    if let Err(error) = vm.enable_cap(&no_counters) {
        // KVM refuses before Linux 5.18, and where it has no counters to give.
        log::debug!("KVM does not disable the guest's performance counters: {error}");
    }
    vm.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
    vm.create_irq_chip().context("create the interrupt controllers")?;
    // A kernel on hardware-reduced ACPI never programs the PIC, which unmasked would deliver
    // interrupts as exceptions 0 to 7.
    let mut master = kvm_irqchip { chip_id: KVM_IRQCHIP_PIC_MASTER, ..Default::default() };
    master.chip.pic = kvm_pic_state { imr: 0xff, elcr_mask: 0xf8, ..Default::default() };
    Ok(vm.set_irqchip(&master).context("mask the PIC")?)
}

/// The routes that KVM starts with, which a new table must repeat.
pub(crate) fn pin_routes() -> Vec<kvm_irq_routing_entry> {
    let mut routes = Vec::new();
    for (irqchip, lines) in [
        (KVM_IRQCHIP_IOAPIC, 0..FIRST_MSI_GSI),
        (KVM_IRQCHIP_PIC_MASTER, 0..PIC_PINS),
        (KVM_IRQCHIP_PIC_SLAVE, PIC_PINS..2 * PIC_PINS),
    ] {
        for (pin, gsi) in (0..).zip(lines) {
            let mut route =
                kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_IRQCHIP, ..Default::default() };
            route.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
            routes.push(route);
        }
    }
    routes
}
