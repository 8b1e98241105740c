//! One KVM virtual machine: its memory, interrupt routes and eventfds.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, IoEventAddress, Kvm, NoDatamatch, VmFd};
use turnstile_devices::GuestRam;
use turnstile_devices::bus::Space;
use turnstile_devices::hypervisor::{Doorbell, Gsi, Hypervisor, MsiMessage};
use turnstile_devices::page_set::PageSet;
use turnstile_devices::window::Window;
use turnstile_sys::{self as sys, Event};
use vm_memory::GuestAddress;

use super::slots::Slots;
use crate::arch;
use crate::error::{Context, Error};
use crate::memory::{WindowRequest, Windows};

/// KVM_MAX_IRQ_ROUTES.
const MAX_ROUTES: u32 = 4096;

pub(crate) struct KvmVm {
    pub(crate) fd: VmFd,
    msi: Mutex<MsiRoutes>,
    pub(super) slots: Mutex<Slots>,
    /// KVM allows one VFIO device, which is made for the first file.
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

    /// Lets the guest reach RAM that it has plugged.
    pub(crate) fn add_ram(&self, range: Range<u64>) -> io::Result<()> {
        let len = usize::try_from(range.end - range.start).map_err(io::Error::other)?;
        for pages in self.memory.pages_at(GuestAddress(range.start), len) {
            // SAFETY: `self` keeps the RAM mapped.
            unsafe { sys::lock(&self.slots).add_ram(&self.fd, &self.memory, pages) }?;
        }
        Ok(())
    }

    /// Lets the guest, and the devices' system calls, reach the window of a device that joins it.
    pub(crate) fn add_window(
        &self,
        window: &Arc<Window>,
        request: &WindowRequest,
    ) -> io::Result<()> {
        self.memory.add_window(Arc::clone(window));
        // SAFETY: the RAM, which `self` keeps, has the window now.
        unsafe { sys::lock(&self.slots).add_window(&self.fd, window, request) }
    }

    /// Takes away the RAM, the window or the BAR that starts at the guest address `start`.
    pub(crate) fn remove_slot(&self, start: u64) -> io::Result<()> {
        sys::lock(&self.slots).remove(&self.fd, start)
    }

    /// The pages of RAM that the guest can reach, in ascending order.
    pub(crate) fn ram_in_slots(&self) -> Vec<Range<usize>> {
        sys::lock(&self.slots).ram()
    }

    /// Has KVM note the pages of RAM that the guest writes, and the devices those that they write. From
    /// then on KVM maps them 4 KiB at a time. No device may be at work.
    pub(crate) fn start_dirty_log(&self) -> io::Result<()> {
        sys::lock(&self.slots).start_dirty_log(&self.fd)?;
        self.memory.dirty_log();
        Ok(())
    }

    /// Moves KVM's notes to `dirty`.
    pub(crate) fn take_dirty_log(&self, dirty: &PageSet) -> io::Result<()> {
        sys::lock(&self.slots).take_dirty_log(&self.fd, dirty)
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
