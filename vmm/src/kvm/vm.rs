//! One KVM virtual machine: its interrupt routes and eventfds. `slots.rs` has its memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, IoEventAddress, Kvm, NoDatamatch, VmFd};
use turnstile_devices::GuestRam;
use turnstile_devices::bus::Space;
use turnstile_devices::hypervisor::{Doorbell, Gsi, Hypervisor, MsiMessage};
use turnstile_sys::{self as sys, Event};

use super::slots::Slots;
use crate::arch;
use crate::error::{Context, Error};
use crate::memory::Windows;

/// KVM_MAX_IRQ_ROUTES.
const MAX_ROUTES: u32 = 4096;

pub(crate) struct KvmVm {
    pub(crate) fd: VmFd,
    msi: Mutex<MsiRoutes>,
    pub(super) slots: Mutex<Slots>,
    /// KVM allows one VFIO device, which is made for the first group.
    pub(super) vfio_device: Mutex<Option<DeviceFd>>,
    /// KVM reaches into the memory for as long as a vCPU can run.
    pub(crate) memory: GuestRam,
}

struct MsiRoutes {
    unused: Range<u32>,
    released: Vec<Gsi>,
    messages: BTreeMap<Gsi, MsiMessage>,
}

impl KvmVm {
    /// The guest gets the first `boot_bytes` of `memory`. The rest is for it to plug.
    pub(crate) fn new(
        kvm: &Kvm,
        memory: &GuestRam,
        boot_bytes: u64,
        windows: &Windows,
    ) -> Result<Self, Error> {
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.context("create a KVM virtual machine")?,
            }
        };
        // Memory comes first: once the interrupt controllers exist, each slot waits milliseconds
        // for a grace period that their creation began.
        // SAFETY: `Self` keeps `memory`, which owns the mappings of the RAM and of the windows.
        let slots = unsafe { Slots::new(&fd, memory, boot_bytes, windows) }
            .context("give the guest its memory")?;
        arch::set_up_vm(&fd)?;
        let msi = MsiRoutes {
            unused: arch::FIRST_MSI_GSI..MAX_ROUTES,
            released: Vec::new(),
            messages: BTreeMap::new(),
        };
        Ok(Self {
            fd,
            msi: Mutex::new(msi),
            slots: Mutex::new(slots),
            vfio_device: Mutex::default(),
            memory: memory.clone(),
        })
    }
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

fn ioevent_address(doorbell: Doorbell) -> IoEventAddress {
    match doorbell.space {
        Space::Memory => IoEventAddress::Mmio(doorbell.address),
        Space::Ports => IoEventAddress::Pio(doorbell.address),
    }
}

impl Hypervisor for KvmVm {
    fn attach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()> {
        let address = ioevent_address(doorbell);
        Ok(match doorbell.value {
            Some(value) => self.fd.register_ioevent(event.eventfd(), &address, value),
            None => self.fd.register_ioevent(event.eventfd(), &address, NoDatamatch),
        }?)
    }

    fn detach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()> {
        let address = ioevent_address(doorbell);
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
        let mut routes = arch::pin_routes();
        routes.extend(msi.messages.iter().map(msi_route));
        let table = KvmIrqRouting::from_entries(&routes).map_err(io::Error::other)?;
        Ok(self.fd.set_gsi_routing(&table)?)
    }

    fn attach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()> {
        Ok(self.fd.register_irqfd(event.eventfd(), gsi.0)?)
    }

    fn detach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()> {
        Ok(self.fd.unregister_irqfd(event.eventfd(), gsi.0)?)
    }
}
