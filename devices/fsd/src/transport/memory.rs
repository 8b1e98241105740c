//! The guest's memory, as the frontend describes it.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::mm::ProtFlags;
use turnstile_devices::GuestRam;
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion};

use crate::mapping::Mapping;
use crate::remote_memory::RemoteClient;

pub(crate) struct Memory {
    pub ram: GuestRam,
    table: Vec<VhostUserMemoryRegion>,
}

impl Memory {
    pub fn map(
        table: &[VhostUserMemoryRegion],
        files: Vec<File>,
        remote: Arc<RemoteClient>,
    ) -> io::Result<Self> {
        let mut regions = Vec::new();
        let mut mappings = Vec::new();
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
            regions.push(region.ok_or(io::ErrorKind::InvalidInput)?);
            mappings.push(mapping);
        }
        regions.sort_by_key(GuestMemoryRegion::start_addr);
        let ram = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?;
        Ok(Self { ram: GuestRam::with_remote(ram, mappings, Some(remote)), table: table.to_vec() })
    }

    /// The frontend names rings by their addresses in its own process.
    pub fn guest_address(&self, frontend_address: u64) -> Option<u64> {
        self.table.iter().find_map(|entry| {
            let offset = frontend_address.checked_sub(entry.user_addr)?;
            if offset < entry.memory_size { Some(entry.guest_phys_addr + offset) } else { None }
        })
    }
}
