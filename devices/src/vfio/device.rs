//! An open device: its regions and its interrupts.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use turnstile_sys::Event;
use vfio_bindings::bindings::vfio::*;
use vm_memory::{FileOffset, MmapRegion};

use super::Error;
use super::error::failed_to;
use super::ioctl::{self, argsz, call};

/// Regions 0 to 5 are the BARs.
pub(super) const CONFIG: u8 = 7;

/// A device that this process may use.
#[derive(Debug)]
pub struct Device {
    file: File,
    /// Where each region is in the file.
    regions: Vec<Range<u64>>,
}

/// A kind of interrupt. A device uses one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Interrupt {
    Intx = VFIO_PCI_INTX_IRQ_INDEX,
    Msi = VFIO_PCI_MSI_IRQ_INDEX,
    Msix = VFIO_PCI_MSIX_IRQ_INDEX,
}

impl Device {
    /// Wraps a device that is open, which another process may have opened.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let region = |index| {
            let mut info = vfio_region_info {
                argsz: argsz::<vfio_region_info>(),
                index,
                ..Default::default()
            };
            // SAFETY: the call fills no more of `info` than its `argsz` says.
            unsafe { call(&fd, ioctl::DEVICE_GET_REGION_INFO, &raw mut info) }?;
            Ok(info.offset..info.offset + info.size)
        };
        let regions = (0..=CONFIG.into()).map(region).collect::<io::Result<_>>()?;
        Ok(Self { file: fd.into(), regions })
    }

    /// Fails unless the reset that the kernel tried on opening it has worked.
    pub fn check_reset(&self) -> Result<(), Error> {
        let mut info =
            vfio_device_info { argsz: argsz::<vfio_device_info>(), ..Default::default() };
        // SAFETY: the call fills no more of `info` than its `argsz` says.
        unsafe { call(self, ioctl::DEVICE_GET_INFO, &raw mut info) }
            .map_err(failed_to("describe it"))?;
        // vfio_pci_core_enable sets the flag to that outcome.
        if info.flags & VFIO_DEVICE_FLAGS_RESET == 0 { Err(Error::ResetFailed) } else { Ok(()) }
    }

    /// What fails reads as all ones, as on a real bus.
    pub(super) fn read(&self, region: u8, offset: u64, data: &mut [u8]) {
        let place = self.place(region, offset, data.len());
        if place.is_none_or(|place| self.file.read_exact_at(data, place).is_err()) {
            data.fill(0xff);
        }
    }

    pub(super) fn write(&self, region: u8, offset: u64, data: &[u8]) {
        if let Some(place) = self.place(region, offset, data.len()) {
            // A bus has no way to tell the guest of a write that failed.
            let _ = self.file.write_all_at(data, place);
        }
    }

    pub(super) fn region_len(&self, region: u8) -> u64 {
        self.regions.get(usize::from(region)).map_or(0, |range| range.end - range.start)
    }

    /// Maps whole pages of a BAR, if the kernel allows that. Only KVM may touch them: they fault
    /// while the device does not decode.
    pub(super) fn map(&self, bar: u8, pages: &Range<u64>) -> Option<MmapRegion> {
        let len = usize::try_from(pages.end - pages.start).ok()?;
        let file = FileOffset::new(self.file.try_clone().ok()?, self.place(bar, pages.start, len)?);
        let mapping = MmapRegion::from_file(file, len).ok()?;
        // SAFETY: the advice changes no contents. A forked child would keep the device open.
        unsafe { libc::madvise(mapping.as_ptr().cast(), len, libc::MADV_DONTFORK) };
        Some(mapping)
    }

    /// Has each vector from `first` on raise its event.
    pub(super) fn enable<'a>(
        &self,
        interrupt: Interrupt,
        first: usize,
        events: impl Iterator<Item = &'a Event>,
    ) -> io::Result<()> {
        let first = u32::try_from(first).map_err(io::Error::other)?;
        self.set_irqs(interrupt, VFIO_IRQ_SET_ACTION_TRIGGER, first, events)
    }

    pub(super) fn disable(&self, interrupt: Interrupt) -> io::Result<()> {
        self.set_irqs(interrupt, VFIO_IRQ_SET_ACTION_TRIGGER, 0, [].into_iter())
    }

    /// The kernel masks INTx each time that it fires. `served` then unmasks it.
    pub(super) fn unmask_intx_by(&self, served: &Event) -> io::Result<()> {
        self.set_irqs(Interrupt::Intx, VFIO_IRQ_SET_ACTION_UNMASK, 0, [served].into_iter())
    }

    fn set_irqs<'a>(
        &self,
        interrupt: Interrupt,
        action: u32,
        first: u32,
        events: impl Iterator<Item = &'a Event>,
    ) -> io::Result<()> {
        let fds: Vec<_> = events.map(|event| event.fd().as_raw_fd().cast_unsigned()).collect();
        let count = u32::try_from(fds.len()).map_err(io::Error::other)?;
        let data = if count == 0 { VFIO_IRQ_SET_DATA_NONE } else { VFIO_IRQ_SET_DATA_EVENTFD };
        // A `vfio_irq_set`, which is all 32-bit words.
        let head =
            [argsz::<vfio_irq_set>() + 4 * count, action | data, interrupt as u32, first, count];
        let mut set = [&head[..], &fds].concat();
        // SAFETY: the call reads as much of `set` as its first word says.
        match unsafe { call(self, ioctl::DEVICE_SET_IRQS, set.as_mut_ptr()) }? {
            0 => Ok(()),
            most => Err(io::Error::other(format!("the host has only {most} of {count} vectors"))),
        }
    }

    fn place(&self, region: u8, offset: u64, len: usize) -> Option<u64> {
        let is_inside = offset.checked_add(len as u64)? <= self.region_len(region);
        if is_inside { Some(self.regions.get(usize::from(region))?.start + offset) } else { None }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
