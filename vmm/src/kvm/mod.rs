//! One KVM virtual machine: its memory slots, interrupt controllers and eventfds.

mod direct;
pub(crate) mod stats;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use direct::Direct;
pub(crate) use direct::KnownGroup;
use kvm_bindings::*;
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use turnstile_devices::GuestRam;
use turnstile_devices::hypervisor::{Doorbell, Gsi, Hypervisor, MsiMessage};
use turnstile_sys::{self as sys, Event};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::arch::layout;
use crate::error::{Context, Error};
use crate::memory::Windows;

/// KVM_MAX_IRQ_ROUTES.
const MAX_ROUTES: u32 = 4096;
const PIC_PINS: u32 = 8;

pub(crate) struct KvmVm {
    pub(crate) fd: VmFd,
    msi: Mutex<MsiRoutes>,
    direct: Direct,
    /// KVM reaches into it for as long as a vCPU can run.
    pub(crate) memory: GuestRam,
}

struct MsiRoutes {
    unused: Range<u32>,
    released: Vec<Gsi>,
    messages: BTreeMap<Gsi, MsiMessage>,
}

impl KvmVm {
    pub(crate) fn new(kvm: &Kvm, memory: &GuestRam, windows: &Windows) -> Result<Self, Error> {
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.context("create a KVM virtual machine")?,
            }
        };
        // Memory comes first: once the interrupt controllers exist, each slot waits milliseconds
        // for a grace period that their creation began.
        let ram = memory.iter().map(|region| {
            (region.start_addr().0..region.last_addr().0 + 1, region.as_ptr(), false)
        });
        let windows = windows
            .all()
            .map(|(window, _, read_only)| (window.guest_range(), window.host_start(), read_only));
        for (slot, (range, host, read_only)) in (0..).zip(ram.chain(windows)) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: if read_only { KVM_MEM_READONLY } else { 0 },
                guest_phys_addr: range.start,
                memory_size: range.end - range.start,
                userspace_addr: host as u64,
            };
            // SAFETY: the ranges do not overlap, and `memory`, which `Self` keeps, owns them all.
            unsafe { fd.set_user_memory_region(slot) }.context("give the guest its memory")?;
        }
        // KVM would back an AMD guest's counters with the host's perf events, whatever CPUID says.
        // It refuses this before Linux 5.18, and where it has no counters to give.
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        let _ = fd.enable_cap(&kvm_enable_cap {
            cap: KVM_CAP_PMU_CAPABILITY,
            args,
            ..Default::default()
        });
        fd.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
        create_interrupt_controllers(&fd).context("create the interrupt controllers")?;
        let msi = MsiRoutes {
            unused: layout::IO_APIC_PINS.into()..MAX_ROUTES,
            released: Vec::new(),
            messages: BTreeMap::new(),
        };
        Ok(Self { fd, msi: Mutex::new(msi), direct: Direct::default(), memory: memory.clone() })
    }
}

fn create_interrupt_controllers(fd: &VmFd) -> io::Result<()> {
    fd.create_irq_chip()?;
    // A kernel on hardware-reduced ACPI never programs the PIC, which unmasked would deliver
    // interrupts as exceptions 0 to 7.
    let mut master = kvm_irqchip { chip_id: KVM_IRQCHIP_PIC_MASTER, ..Default::default() };
    master.chip.pic = kvm_pic_state { imr: 0xff, elcr_mask: 0xf8, ..Default::default() };
    Ok(fd.set_irqchip(&master)?)
}

/// The routes that KVM starts with, which a new table must repeat.
fn pin_routes() -> impl Iterator<Item = kvm_irq_routing_entry> {
    let pins = [
        (KVM_IRQCHIP_IOAPIC, 0..layout::IO_APIC_PINS.into()),
        (KVM_IRQCHIP_PIC_MASTER, 0..PIC_PINS),
        (KVM_IRQCHIP_PIC_SLAVE, PIC_PINS..2 * PIC_PINS),
    ];
    pins.into_iter().flat_map(|(irqchip, lines)| {
        (0..).zip(lines).map(move |(pin, gsi)| {
            let mut route =
                kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_IRQCHIP, ..Default::default() };
            route.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
            route
        })
    })
}

fn msi_route((Gsi(gsi), message): (&Gsi, &MsiMessage)) -> kvm_irq_routing_entry {
    let mut route =
        kvm_irq_routing_entry { gsi: *gsi, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
    route.u.msi = kvm_irq_routing_msi {
        address_lo: (message.address & 0xffff_ffff) as u32,
        address_hi: (message.address >> 32) as u32,
        data: message.data,
        ..Default::default()
    };
    route
}

impl Hypervisor for KvmVm {
    fn attach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()> {
        let address = IoEventAddress::Mmio(doorbell.address.0);
        Ok(match doorbell.value {
            Some(value) => self.fd.register_ioevent(event.eventfd(), &address, value),
            None => self.fd.register_ioevent(event.eventfd(), &address, NoDatamatch),
        }?)
    }

    fn detach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()> {
        let address = IoEventAddress::Mmio(doorbell.address.0);
        Ok(match doorbell.value {
            Some(value) => self.fd.unregister_ioevent(event.eventfd(), &address, value),
            None => self.fd.unregister_ioevent(event.eventfd(), &address, NoDatamatch),
        }?)
    }

    fn allocate_msi(&self) -> io::Result<Gsi> {
        let mut msi = sys::lock(&self.msi);
        let gsi = msi.released.pop().or_else(|| msi.unused.next().map(Gsi));
        gsi.ok_or_else(|| io::Error::other("KVM has no interrupt routes left"))
    }

    fn release_msi(&self, gsi: Gsi) {
        let mut msi = sys::lock(&self.msi);
        msi.messages.remove(&gsi);
        msi.released.push(gsi);
    }

    fn route_msi(&self, gsi: Gsi, message: MsiMessage) -> io::Result<()> {
        let mut msi = sys::lock(&self.msi);
        msi.messages.insert(gsi, message);
        let routes: Vec<_> = pin_routes().chain(msi.messages.iter().map(msi_route)).collect();
        Ok(self
            .fd
            .set_gsi_routing(&KvmIrqRouting::from_entries(&routes).map_err(io::Error::other)?)?)
    }

    fn attach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()> {
        Ok(self.fd.register_irqfd(event.eventfd(), gsi.0)?)
    }

    fn detach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()> {
        Ok(self.fd.unregister_irqfd(event.eventfd(), gsi.0)?)
    }
}
