//! KVM's memory slots: what lies behind the guest's addresses, and the log of what it writes.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use turnstile_devices::GuestRam;
use turnstile_devices::page_set::{PAGE_SIZE, PageSet};
use turnstile_devices::window::Window;

use crate::memory::{WindowRequest, Windows};

#[derive(Default)]
pub(super) struct Slots {
    /// Each slot, by its first guest address.
    taken: BTreeMap<u64, Slot>,
    /// The numbers of slots that have been deleted.
    released: Vec<u32>,
    is_logging: bool,
}

struct Slot {
    region: kvm_userspace_memory_region,
    /// The numbers of the slot's pages, if it holds RAM.
    pages: Option<Range<usize>>,
}

impl Slots {
    /// Gives the guest the first `boot_bytes` of `ram`, and the windows.
    ///
    /// # Safety
    ///
    /// All of those must stay mapped for as long as `vm` is open.
    pub(super) unsafe fn new(
        vm: &VmFd,
        ram: &GuestRam,
        boot_bytes: u64,
        windows: &Windows,
    ) -> io::Result<Self> {
        let mut slots = Self::default();
        let boot_pages = usize::try_from(boot_bytes).map_err(io::Error::other)? / PAGE_SIZE;
        // SAFETY: the caller vouches for the RAM and the windows.
        unsafe {
            slots.add_ram(vm, ram, 0..boot_pages)?;
            for (request, window) in windows.iter() {
                slots.add_window(vm, window, request)?;
            }
        }
        Ok(slots)
    }

    /// # Safety
    ///
    /// As for [`Self::add`].
    pub(super) unsafe fn add_ram(
        &mut self,
        vm: &VmFd,
        ram: &GuestRam,
        pages: Range<usize>,
    ) -> io::Result<()> {
        let flags = if self.is_logging { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        for span in ram.spans(pages) {
            let range = span.address.0..span.address.0 + span.byte_len() as u64;
            // SAFETY: the caller vouches for the RAM.
            unsafe { self.add(vm, range, span.host, flags, Some(span.pages)) }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::add`].
    pub(super) unsafe fn add_window(
        &mut self,
        vm: &VmFd,
        window: &Window,
        request: &WindowRequest,
    ) -> io::Result<()> {
        let flags = match request {
            WindowRequest::Pmem { read_only: true, .. } => KVM_MEM_READONLY,
            _ => 0,
        };
        // SAFETY: the caller vouches for the window.
        unsafe { self.add(vm, window.guest_range(), window.host_start(), flags, None) }
    }

    /// Puts the memory at `host` behind `range`. KVM refuses a range that overlaps another.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped for as long as the slot exists.
    pub(super) unsafe fn add(
        &mut self,
        vm: &VmFd,
        range: Range<u64>,
        host: *mut u8,
        flags: u32,
        pages: Option<Range<usize>>,
    ) -> io::Result<()> {
        let next = u32::try_from(self.taken.len()).map_err(io::Error::other)?;
        let region = kvm_userspace_memory_region {
            slot: self.released.last().copied().unwrap_or(next),
            flags,
            guest_phys_addr: range.start,
            memory_size: range.end - range.start,
            userspace_addr: host as u64,
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { vm.set_user_memory_region(region) }?;
        log::debug!("memory slot {} has the guest addresses {range:#x?}", region.slot);
        self.released.pop();
        self.taken.insert(range.start, Slot { region, pages });
        Ok(())
    }

    /// Deletes the slot that starts at the guest address `start`.
    pub(super) fn remove(&mut self, vm: &VmFd, start: u64) -> io::Result<()> {
        let region = self.taken.get(&start).ok_or(io::ErrorKind::NotFound)?.region;
        let empty = kvm_userspace_memory_region { memory_size: 0, ..region };
        // SAFETY: the call gives the guest no memory.
        unsafe { vm.set_user_memory_region(empty) }?;
        self.taken.remove(&start);
        self.released.push(region.slot);
        Ok(())
    }

    pub(super) fn ram(&self) -> Vec<Range<usize>> {
        self.taken.values().filter_map(|slot| slot.pages.clone()).collect()
    }

    pub(super) fn start_dirty_log(&mut self, vm: &VmFd) -> io::Result<()> {
        for slot in self.taken.values_mut().filter(|slot| slot.pages.is_some()) {
            slot.region.flags = KVM_MEM_LOG_DIRTY_PAGES;
            // SAFETY: the slot has had this memory all along.
            unsafe { vm.set_user_memory_region(slot.region) }?;
        }
        self.is_logging = true;
        Ok(())
    }

    pub(super) fn take_dirty_log(&self, vm: &VmFd, dirty: &PageSet) -> io::Result<()> {
        for Slot { region, pages } in self.taken.values() {
            let Some(pages) = pages else { continue };
            let log = vm.get_dirty_log(region.slot, pages.len() * PAGE_SIZE)?;
            dirty.insert_bitmap(pages.start, &log);
        }
        Ok(())
    }
}
