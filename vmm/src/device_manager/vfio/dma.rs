//! The memory that a guest's real devices can reach.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_devices::GuestRam;
use turnstile_devices::vfio::Container;
use turnstile_devices::window::Window;
use turnstile_sys::threads::Threads;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::MIB;
use crate::memory::{self, Collapser};

#[derive(Clone)]
pub(crate) struct DmaRegions {
    pub(super) ram: GuestRam,
    /// The window of each pmem device that is mapped, and whether it is read-only.
    pub(super) pmem: Vec<(Arc<Window>, bool)>,
}

impl DmaRegions {
    /// The number of bytes that a container pins.
    pub(super) fn bytes(&self) -> u64 {
        let pmem = self.pmem.iter().map(|(window, _)| window.guest_range());
        self.ram.iter().map(|it| it.len()).chain(pmem.map(|it| it.end - it.start)).sum()
    }

    /// Allocates all of the RAM. Pinning would do that too, but on one thread, and pinned pages
    /// cannot be made huge.
    pub(super) fn populate(
        &self,
        threads: &Threads,
        collapser: Option<Collapser>,
    ) -> io::Result<()> {
        memory::populate(&self.ram, threads)?;
        if let Some(mut collapser) = collapser {
            collapser.scan();
        }
        Ok(())
    }

    fn ram_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.ram.iter().map(|it| it.start_addr().0..it.start_addr().0 + it.len())
    }

    /// Fails if some of the RAM lies beyond what the container's IOMMU translates.
    pub(super) fn check_width(&self, container: &Container) -> Result<(), String> {
        reserved_ram(container, self.ram_ranges()).map(drop)
    }

    /// A guest that is running uses all of its RAM, so a device that comes late must reach it all.
    pub(super) fn check_all_ram(&self, container: &Container) -> Result<(), String> {
        match reserved_ram(container, self.ram_ranges())?.first() {
            Some(hole) => Err(format!(
                "its IOMMU reserves {:#x} to {:#x}, which the guest uses as RAM; give it to the VM from \
                 the start",
                hole.start,
                hole.end - 1
            )),
            None => Ok(()),
        }
    }

    pub(super) fn map_pmem(&self, container: &Container) -> io::Result<()> {
        for (window, read_only) in &self.pmem {
            let range = window.guest_range();
            if let Some(hole) = container.iova_ranges()?.holes_in(&range).first() {
                return Err(io::Error::other(format!(
                    "the IOMMU does not translate {:#x} to {:#x}, where pmem lies; use --dma-map ram",
                    hole.start,
                    hole.end - 1
                )));
            }
            // SAFETY: this process never touches a window.
            unsafe { container.map(range, window.host_start(), !read_only) }?;
        }
        Ok(())
    }
}

/// The parts of `ram` that the IOMMU reserves. RAM beyond the IOMMU's width is refused, since the
/// guest would then be short of much of what it was to have.
pub(super) fn reserved_ram(
    container: &Container,
    ram: impl Iterator<Item = Range<u64>>,
) -> Result<Vec<Range<u64>>, String> {
    let valid = container.iova_ranges();
    let valid = valid.map_err(|error| format!("cannot ask what its IOMMU translates: {error}"))?;
    let mut reserved = Vec::new();
    let mut bytes_below = 0;
    for range in ram {
        if range.end > valid.end() {
            let max_mib = (bytes_below + valid.end().saturating_sub(range.start)) / MIB;
            return Err(format!(
                "its IOMMU translates only the addresses below {:#x}, which hold --memory {max_mib}M",
                valid.end()
            ));
        }
        bytes_below += range.end - range.start;
        reserved.extend(valid.holes_in(&range));
    }
    Ok(reserved)
}
