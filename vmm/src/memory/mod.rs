//! Maps the guest's RAM into this process.

mod collapse;
mod layers;
pub(crate) mod pagemap;
mod populate;
mod shared;
mod windows;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use collapse::Collapser;
pub(crate) use layers::{Image, Layer, load_layers};
pub(crate) use populate::populate;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use serde::{Deserialize, Serialize};
use turnstile_devices::GuestRam;
use turnstile_devices::window::Window;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
pub(crate) use windows::{WindowRequest, Windows};

/// KVM maps a huge page only where the guest's and the host's addresses agree modulo its size.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The pages behind the guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent huge pages, as far as the host has them.
    #[default]
    Transparent,
    /// 2 MiB pages from the host's reserved pool, which must hold enough.
    Hugetlb,
    /// 4 KiB pages, which suit a guest that touches little.
    Off,
}

/// A fork of the embedder would make every page copy-on-write under the guest, and a core dump
/// would hold the guest's secrets.
const KEEP_PRIVATE: [Advice; 2] = [Advice::LinuxDontFork, Advice::LinuxDontDump];

impl HugePages {
    /// What the host is told of fresh memory. None of it changes the contents.
    fn advice(self) -> Vec<Advice> {
        let size = match self {
            Self::Transparent => Advice::LinuxHugepage,
            Self::Off => Advice::LinuxNoHugepage,
            Self::Hugetlb => Advice::Normal,
        };
        [size].into_iter().chain(KEEP_PRIVATE).collect()
    }
}

/// What is behind the guest's RAM.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backing {
    pub(crate) pages: HugePages,
    /// Whether other processes can map the RAM.
    pub(crate) shared: bool,
    /// Whether such a process is not Turnstile's, and must be kept from resizing the RAM.
    pub(crate) sealed: bool,
    pub(crate) prefault: bool,
}

impl Backing {
    /// Whether a restored guest maps its snapshot's pages, and so shares them with other clones.
    /// Otherwise it gets a copy.
    pub(crate) fn maps_snapshot(self) -> bool {
        !self.shared && !self.prefault && self.pages != HugePages::Hugetlb
    }
}

pub(crate) struct Memory {
    pub(crate) ram: GuestRam,
    /// A collapser is needed if huge pages do not come by themselves.
    pub(crate) collapser: Option<Collapser>,
}

impl Memory {
    /// Maps RAM for the guest addresses in `ranges`. `files`, if there are any, are behind those in
    /// turn, and have their pages already.
    pub(crate) fn allocate(
        ranges: impl IntoIterator<Item = Range<u64>>,
        backing: Backing,
        files: Vec<File>,
        windows: Vec<Arc<Window>>,
    ) -> io::Result<Self> {
        let mut regions = Vec::new();
        let mut reservations = Vec::new();
        let mut needs_collapsing = false;
        let mut files = files.into_iter();
        for range in ranges {
            let len = range.end - range.start;
            log::debug!("mapping {} MiB of RAM: {backing:?}", len >> 20);
            let mut file = files.next();
            if file.is_none() && backing.shared {
                let (created, gets_its_pages) = shared::create(len, backing)?;
                needs_collapsing |= !gets_its_pages;
                file = Some(created);
            }
            let (region, reservation) = map(len, backing.pages, file)?;
            regions.push(
                GuestRegionMmap::new(region, GuestAddress(range.start))
                    .ok_or(io::ErrorKind::OutOfMemory)?,
            );
            reservations.push(reservation);
        }
        let ram = GuestRam::new(
            GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?,
            reservations,
            windows,
        );
        let collapser = if needs_collapsing { Some(Collapser::new(ram.clone())) } else { None };
        Ok(Self { ram, collapser })
    }
}

/// A region, and the reservation that must outlive it.
fn map(len: u64, pages: HugePages, file: Option<File>) -> io::Result<(MmapRegion, MmapRegion)> {
    let len = usize::try_from(len).map_err(io::Error::other)?;
    let (reservation, start) = reserve(len)?;
    // SAFETY: the range lies within the reservation, which nothing else uses.
    let mut region = unsafe {
        map_backing(start, len, pages, file.as_ref())?;
        MmapRegionBuilder::new(len).with_raw_mmap_pointer(start)
    };
    if let Some(file) = file {
        region = region.with_file_offset(FileOffset::new(file, 0));
    }
    Ok((region.build().map_err(io::Error::other)?, reservation))
}

/// Reserves addresses for `len` aligned bytes, with inaccessible ones on either side.
fn reserve(len: usize) -> io::Result<(MmapRegion, *mut u8)> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let reservation = MmapRegion::build(None, len + 2 * HUGE_PAGE, libc::PROT_NONE, flags)
        .map_err(io::Error::other)?;
    let start = reservation.as_ptr().map_addr(|address| (address + 1).next_multiple_of(HUGE_PAGE));
    Ok((reservation, start))
}

/// Puts `file`, or else fresh memory, behind a range.
///
/// # Safety
///
/// The caller must own the range, and have no reference into it.
unsafe fn map_backing(
    start: *mut u8,
    len: usize,
    pages: HugePages,
    file: Option<&File>,
) -> io::Result<()> {
    let flags = match pages {
        HugePages::Transparent | HugePages::Off => MapFlags::NORESERVE,
        // Reserved, so that a short pool fails here and not later with SIGBUS.
        HugePages::Hugetlb => MapFlags::HUGETLB | MapFlags::HUGE_2MB,
    };
    let start = start.cast();
    let flags = flags | MapFlags::FIXED;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the caller vouches for the range.
    let mapped = unsafe {
        match file {
            Some(file) => mmap(start, len, access, flags | MapFlags::SHARED, file, 0),
            None => mmap_anonymous(start, len, access, flags | MapFlags::PRIVATE),
        }
    };
    mapped.map_err(|error| explain(error.into(), len, pages))?;
    for advice in pages.advice() {
        // SAFETY: none of this advice changes the contents.
        if let Err(error) = unsafe { madvise(start, len, advice) } {
            // A kernel without huge pages refuses the first, and the guest runs all the same.
            log::debug!("the host refuses {advice:?} for the guest's RAM: {error}");
        }
    }
    Ok(())
}

fn explain(error: io::Error, len: usize, pages: HugePages) -> io::Error {
    if pages != HugePages::Hugetlb {
        return error;
    }
    let count = len / HUGE_PAGE;
    let fix = format!("--huge-pages hugetlb needs {count} free 2 MiB pages: raise vm.nr_hugepages");
    io::Error::new(error.kind(), format!("{error}; {fix}"))
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestMemoryBackend};

    use super::*;
    use crate::arch;

    #[test]
    fn every_region_starts_on_a_huge_page_whatever_its_length() {
        let bytes = arch::MAX_BOOT_RAM + (5 << 20);
        let memory =
            Memory::allocate(arch::ram_ranges(bytes), Backing::default(), Vec::new(), Vec::new())
                .unwrap()
                .ram;
        assert_eq!(memory.num_regions(), 2);
        for range in arch::ram_ranges(bytes) {
            let start = memory.get_host_address(GuestAddress(range.start)).unwrap();
            assert_eq!(start.addr() % HUGE_PAGE, 0);
            memory.write_obj(1_u8, GuestAddress(range.end - 1)).unwrap();
            memory.write_obj(1_u8, GuestAddress(range.end)).unwrap_err();
        }
    }
}
