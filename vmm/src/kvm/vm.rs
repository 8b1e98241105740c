//! One KVM virtual machine: its memory slots, interrupt routes and eventfds.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, IoEventAddress, Kvm, NoDatamatch, VmFd};
use turnstile_devices::GuestRam;
use turnstile_devices::bus::Space;
use turnstile_devices::hypervisor::{Doorbell, Gsi, Hypervisor, MsiMessage};
use turnstile_devices::page_set::PageSet;
use turnstile_sys::{self as sys, Event};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::arch;
use crate::error::{Context, Error};
use crate::memory::{WindowRequest, Windows};

/// KVM_MAX_IRQ_ROUTES.
const MAX_ROUTES: u32 = 4096;

pub(crate) struct KvmVm {
    pub(crate) fd: VmFd,
    msi: Mutex<MsiRoutes>,
    /// The guest address of each memory slot that holds a BAR of a passed-through device.
    pub(super) bar_slots: Mutex<BTreeMap<u32, u64>>,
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
    pub(crate) fn new(kvm: &Kvm, memory: &GuestRam, windows: &Windows) -> Result<Self, Error> {
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.context("create a KVM virtual machine")?,
            }
        };
        // Memory comes first: once the interrupt controllers exist, each slot waits milliseconds
        // for a grace period that their creation began.
        let mut slots = Vec::new();
        for region in memory.iter() {
            slots.push((region.start_addr().0..region.last_addr().0 + 1, region.as_ptr(), 0));
        }
        for (request, window) in windows.iter() {
            let flags = match request {
                WindowRequest::Pmem { read_only: true, .. } => KVM_MEM_READONLY,
                _ => 0,
            };
            slots.push((window.guest_range(), window.host_start(), flags));
        }
        for (slot, (range, host, flags)) in (0..).zip(slots) {
            log::debug!(
                "memory slot {slot} has the guest addresses {:#x}..{:#x}",
                range.start,
                range.end
            );
            // SAFETY: `memory`, which `Self` keeps, owns all these mappings.
            unsafe { set_memory_slot(&fd, slot, range, host, flags) }
                .context("give the guest its memory")?;
        }
        arch::set_up_vm(&fd)?;
        let msi = MsiRoutes {
            unused: arch::FIRST_MSI_GSI..MAX_ROUTES,
            released: Vec::new(),
            messages: BTreeMap::new(),
        };
        Ok(Self {
            fd,
            msi: Mutex::new(msi),
            bar_slots: Mutex::default(),
            vfio_device: Mutex::default(),
            memory: memory.clone(),
        })
    }

    /// Has KVM note the pages of RAM that the guest writes. From then on it maps them 4 KiB at a time.
    pub(crate) fn start_dirty_log(&self) -> io::Result<()> {
        for (slot, span) in (0..).zip(self.memory.spans(0..usize::MAX)) {
            let range = span.address.0..span.address.0 + span.byte_len() as u64;
            // SAFETY: the slot has had this memory all along.
            unsafe { set_memory_slot(&self.fd, slot, range, span.host, KVM_MEM_LOG_DIRTY_PAGES) }?;
        }
        Ok(())
    }

    /// Moves KVM's notes to `dirty`.
    pub(crate) fn take_dirty_log(&self, dirty: &PageSet) -> io::Result<()> {
        for (slot, span) in (0..).zip(self.memory.spans(0..usize::MAX)) {
            dirty.insert_bitmap(span.pages.start, &self.fd.get_dirty_log(slot, span.byte_len())?);
        }
        Ok(())
    }
}

/// Puts the memory at `host` behind the guest addresses `range`. An empty range deletes the slot.
/// KVM refuses a range that overlaps another.
///
/// # Safety
///
/// The memory must stay mapped for as long as the slot exists.
pub(super) unsafe fn set_memory_slot(
    vm: &VmFd,
    slot: u32,
    range: Range<u64>,
    host: *mut u8,
    flags: u32,
) -> io::Result<()> {
    let region = kvm_userspace_memory_region {
        slot,
        flags,
        guest_phys_addr: range.start,
        memory_size: range.end - range.start,
        userspace_addr: host as u64,
    };
    // SAFETY: the caller vouches for the memory.
    Ok(unsafe { vm.set_user_memory_region(region) }?)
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
