//! The guest's memory, as the frontend describes it.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::mm::ProtFlags;
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::lending::Borrower;
use crate::mapping::Mapping;

pub(crate) struct Memory {
    pub ram: GuestMemoryMmap,
    /// The way to whatever else the guest can address.
    pub borrower: Option<Arc<Borrower>>,
    table: Vec<VhostUserMemoryRegion>,
    _mappings: Vec<Mapping>,
}

impl Memory {
    pub fn map(
        table: &[VhostUserMemoryRegion],
        files: Vec<File>,
        borrower: Option<Arc<Borrower>>,
    ) -> io::Result<Self> {
        let (mut regions, mut mappings) = (Vec::new(), Vec::new());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        for (entry, file) in table.iter().zip(files) {
            let len = usize::try_from(entry.memory_size).map_err(io::Error::other)?;
            let mapping = Mapping::new(file, entry.mmap_offset, len, access)?;
            // Whichever process touches a page first decides its size.
            mapping.prefer_huge_pages();
            let access = access.bits().cast_signed();
            // SAFETY: this describes `mapping`, which is kept for as long as the region.
            let region =
                unsafe { MmapRegion::build_raw(mapping.start(), len, access, libc::MAP_SHARED) };
            let start = GuestAddress(entry.guest_phys_addr);
            let region = GuestRegionMmap::new(region.map_err(io::Error::other)?, start);
            regions.push((start, region.ok_or(io::ErrorKind::InvalidInput)?));
            mappings.push(mapping);
        }
        regions.sort_by_key(|&(start, _)| start);
        let regions = regions.into_iter().map(|(_, region)| region).collect();
        let ram = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?;
        Ok(Self { ram, borrower, table: table.to_vec(), _mappings: mappings })
    }

    /// The frontend names rings by their addresses in its own process.
    pub fn guest_address(&self, frontend_address: u64) -> Option<u64> {
        self.table.iter().find_map(|entry| {
            let offset = frontend_address.checked_sub(entry.user_addr)?;
            (offset < entry.memory_size).then(|| entry.guest_phys_addr + offset)
        })
    }
}
