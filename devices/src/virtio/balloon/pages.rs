//! Gives the guest's pages back to the host, in units that the host will not fill again.
//!
//! A hole in a huge page frees nothing until the host is short of memory, and khugepaged fills it
//! as long as one page of the 512 is there, also through a file server's mapping. So where RAM has
//! huge pages, only whole ones are discarded, and a page in the balloon waits for its neighbours.

use std::collections::BTreeMap;
use std::io;

use libc::iovec;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::PAGE_BYTES;
use crate::GuestRam;
use crate::virtio::Buffers;

const PAGES_PER_HUGE_PAGE: u32 = 512;
/// Linux sends 256 page frame numbers at a time.
const MAX_FRAMES: usize = 1 << 16;

/// One bit for each page of a huge page.
type PageSet = [u32; (PAGES_PER_HUGE_PAGE / u32::BITS) as usize];

/// The unit in which memory goes back to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granule {
    /// 4 KiB, for RAM that the host never gives huge pages.
    Page,
    /// 2 MiB.
    HugePage,
}

impl Granule {
    fn bytes(self) -> u64 {
        match self {
            Self::Page => PAGE_BYTES,
            Self::HugePage => PAGE_BYTES * u64::from(PAGES_PER_HUGE_PAGE),
        }
    }
}

/// Serves the requests that name pages. Each method returns the bytes that the host got back.
pub(super) struct Reclaimer {
    ram: GuestRam,
    granule: Granule,
    /// The pages that are in the balloon, by the number of their huge page, which lies in RAM.
    inflated: BTreeMap<u32, PageSet>,
}

impl Reclaimer {
    pub(super) fn new(ram: GuestRam, granule: Granule) -> Self {
        Self { ram, granule, inflated: BTreeMap::new() }
    }

    /// Takes the pages that `request` lists into the balloon.
    pub(super) fn inflate(&mut self, request: &Buffers) -> io::Result<u64> {
        let mut frames = read_frames(request)?;
        if !frames.iter().all(|&frame| self.ram.address_in_range(address_of(frame))) {
            return Err(io::Error::other("the guest put a page outside its RAM in the balloon"));
        }
        let mut returned = 0;
        match self.granule {
            Granule::Page => {
                frames.sort_unstable();
                for run in frames.chunk_by(|frame, next| next - frame == 1) {
                    returned += self.discard(address_of(run[0]), run.len() as u64 * PAGE_BYTES)?;
                }
            }
            Granule::HugePage => {
                for frame in frames {
                    if self.completes_huge_page(frame) {
                        let first = frame - frame % PAGES_PER_HUGE_PAGE;
                        returned += self.discard(address_of(first), self.granule.bytes())?;
                    }
                }
            }
        }
        Ok(returned)
    }

    /// Lets the guest have the pages that `request` lists. The host fills each when it is touched.
    pub(super) fn deflate(&mut self, request: &Buffers) -> io::Result<u64> {
        // The guest will use the pages of a request that cannot be read, too.
        for frame in read_frames(request).inspect_err(|_| self.inflated.clear())? {
            let (huge_page, word, bit) = position_of(frame);
            if let Some(pages) = self.inflated.get_mut(&huge_page) {
                pages[word] &= !bit;
            }
        }
        Ok(0)
    }

    /// Discards the free memory that the buffers of `report` are.
    pub(super) fn report(&self, report: &Buffers) -> io::Result<u64> {
        let mut returned = 0;
        for part in report.iovecs() {
            // Behind a DAX window or pmem is a file of the user's.
            let outside = || io::Error::other("the guest reported free pages outside its RAM");
            let start = self.guest_address(part).ok_or_else(outside)?;
            returned += self.discard(start, part.iov_len as u64)?;
        }
        Ok(returned)
    }

    /// Notes that `frame` is in the balloon, and returns whether it was the last one missing.
    fn completes_huge_page(&mut self, frame: u32) -> bool {
        let (huge_page, word, bit) = position_of(frame);
        let pages = self.inflated.entry(huge_page).or_default();
        let is_new = pages[word] & bit == 0;
        pages[word] |= bit;
        is_new && pages.iter().all(|word| *word == u32::MAX)
    }

    /// Discards the whole granules in a range.
    fn discard(&self, start: GuestAddress, len: u64) -> io::Result<u64> {
        let granule = self.granule.bytes();
        let first = start.0.next_multiple_of(granule);
        let len = (start.0 + len).saturating_sub(first) / granule * granule;
        if len > 0 {
            self.ram.discard(GuestAddress(first), len.try_into().map_err(io::Error::other)?)?;
        }
        Ok(len)
    }

    fn guest_address(&self, part: &iovec) -> Option<GuestAddress> {
        self.ram.iter().find_map(|region| {
            let offset = part.iov_base.addr().checked_sub(region.as_ptr().addr())? as u64;
            if offset < region.len() {
                Some(GuestAddress(region.start_addr().0 + offset))
            } else {
                None
            }
        })
    }
}

fn read_frames(request: &Buffers) -> io::Result<Vec<u32>> {
    if request.len() > MAX_FRAMES * size_of::<u32>() {
        return Err(io::Error::other(format!("the guest listed over {MAX_FRAMES} pages at once")));
    }
    let mut bytes = vec![0; request.len()];
    if request.read_at(0, &mut bytes) < bytes.len() {
        return Err(io::Error::other("the guest's list of pages cannot be read"));
    }
    Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}

fn address_of(frame: u32) -> GuestAddress {
    GuestAddress(u64::from(frame) * PAGE_BYTES)
}

/// The number of a frame's huge page, and the frame's word and bit in that page's [`PageSet`].
fn position_of(frame: u32) -> (u32, usize, u32) {
    let page = frame % PAGES_PER_HUGE_PAGE;
    (frame / PAGES_PER_HUGE_PAGE, (page / u32::BITS) as usize, 1 << (page % u32::BITS))
}
