//! A handle on the guest's memory.

mod discard;

use std::any::Any;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, RwLock};
use std::{fmt, io};

pub use discard::SnapshotPages;
use turnstile_sys as sys;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use crate::page_set::{PAGE_SIZE, PageSet};
use crate::window::Window;

/// The guest's RAM, and its windows. A clone keeps them mapped, which is how I/O in flight owns its
/// buffers.
///
/// Pages are numbered through the regions in turn, as a snapshot's memory file has them.
#[derive(Clone)]
pub struct GuestRam(Arc<Mapped>);

struct Mapped {
    memory: GuestMemoryMmap,
    /// A window stays listed after its device has gone, since I/O in flight may point into it.
    windows: RwLock<Vec<Arc<Window>>>,
    remote: Option<Arc<dyn RemoteMemory>>,
    dirty_log: OnceLock<PageSet>,
    discarded: OnceLock<PageSet>,
    has_unlogged_writer: AtomicBool,
    snapshot_pages: OnceLock<SnapshotPages>,
    _mappings: Box<dyn Any + Send + Sync>,
}

/// Whole pages within one region of RAM.
#[derive(Clone, Debug)]
pub struct Span {
    /// The numbers of the pages.
    pub pages: Range<usize>,
    /// The guest's address for the first.
    pub address: GuestAddress,
    /// This process's address for the first.
    pub host: *mut u8,
}

impl Span {
    /// The size of the pages together.
    pub fn byte_len(&self) -> usize {
        self.pages.len() * PAGE_SIZE
    }

    /// Where the pages start in a snapshot's memory file.
    pub fn file_offset(&self) -> u64 {
        (self.pages.start * PAGE_SIZE) as u64
    }
}

/// Guest memory that only another process has mapped: the VMM's windows, to a vhost-user server.
pub trait RemoteMemory: Send + Sync {
    /// Fills `out` from `address`.
    fn read(&self, address: GuestAddress, out: &mut [u8]) -> io::Result<()>;

    /// Stores `bytes` at `address`.
    fn write(&self, address: GuestAddress, bytes: &[u8]) -> io::Result<()>;
}

impl GuestRam {
    /// Wraps `memory`, whose regions may borrow their addresses from `reservations`.
    pub fn new(
        memory: GuestMemoryMmap,
        reservations: Vec<MmapRegion>,
        windows: Vec<Arc<Window>>,
    ) -> Self {
        Self::wrap(memory, windows, None, Box::new(reservations))
    }

    /// Wraps a vhost-user server's `memory`, whose regions may borrow their addresses from
    /// `mappings`. Buffers outside it are reached through `remote`.
    pub fn with_remote(
        memory: GuestMemoryMmap,
        mappings: impl Any + Send + Sync,
        remote: Option<Arc<dyn RemoteMemory>>,
    ) -> Self {
        Self::wrap(memory, Vec::new(), remote, Box::new(mappings))
    }

    fn wrap(
        memory: GuestMemoryMmap,
        windows: Vec<Arc<Window>>,
        remote: Option<Arc<dyn RemoteMemory>>,
        mappings: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self(Arc::new(Mapped {
            memory,
            windows: RwLock::new(windows),
            remote,
            dirty_log: OnceLock::new(),
            discarded: OnceLock::new(),
            has_unlogged_writer: AtomicBool::new(false),
            snapshot_pages: OnceLock::new(),
            _mappings: mappings,
        }))
    }

    /// How many pages of RAM there are.
    pub fn page_count(&self) -> usize {
        self.iter().map(|region| region.size() / PAGE_SIZE).sum()
    }

    /// Whether the RAM lies in files that other processes can map.
    pub fn is_shared(&self) -> bool {
        self.iter().any(|region| region.file_offset().is_some())
    }

    /// The parts of `pages` that lie in each region.
    pub fn spans(&self, pages: Range<usize>) -> impl Iterator<Item = Span> {
        let mut next = 0;
        self.iter().filter_map(move |region| {
            let first = next;
            next += region.size() / PAGE_SIZE;
            let pages = pages.start.max(first)..pages.end.min(next);
            if pages.is_empty() {
                return None;
            }
            let offset = (pages.start - first) * PAGE_SIZE;
            let address = GuestAddress(region.start_addr().0 + offset as u64);
            Some(Span { pages, address, host: region.as_ptr().wrapping_add(offset) })
        })
    }

    /// The pages that devices have been given to write, from the first call on. KVM's own log has
    /// only what the guest writes. The first call must come while the devices are suspended.
    pub fn dirty_log(&self) -> &PageSet {
        self.0.dirty_log.get_or_init(|| PageSet::new(self.page_count()))
    }

    /// Whether [`Self::dirty_log`] has been called.
    pub(crate) fn has_dirty_log(&self) -> bool {
        self.0.dirty_log.get().is_some()
    }

    /// Whether another process writes to the RAM, and [`Self::dirty_log`] does not learn where.
    pub fn has_unlogged_writer(&self) -> bool {
        self.0.has_unlogged_writer.load(Relaxed)
    }

    /// Says that something which keeps no log may write to the RAM from now on.
    pub fn add_unlogged_writer(&self) {
        self.0.has_unlogged_writer.store(true, Relaxed);
    }

    /// Notes that the host writes to `len` bytes at `address`, as far as they are RAM.
    #[inline]
    pub fn mark_dirty(&self, address: GuestAddress, len: usize) {
        if let Some(log) = self.0.dirty_log.get() {
            for pages in self.pages_at(address, len) {
                log.insert(pages);
            }
        }
    }

    /// The pages of each region that hold any of the `len` bytes at `address`.
    pub fn pages_at(
        &self,
        address: GuestAddress,
        len: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let end = address.0.saturating_add(len as u64);
        self.spans(0..usize::MAX).map(move |region| {
            let offset = |address: u64| {
                let offset = usize::try_from(address.saturating_sub(region.address.0));
                offset.unwrap_or(usize::MAX).min(region.byte_len())
            };
            let first = region.pages.start;
            first + offset(address.0) / PAGE_SIZE..first + offset(end).div_ceil(PAGE_SIZE)
        })
    }

    pub(crate) fn remote(&self) -> Option<&dyn RemoteMemory> {
        self.0.remote.as_deref()
    }

    /// The host's address for a byte of RAM, and how many bytes its region has from there on.
    #[inline]
    pub(crate) fn locate(&self, address: GuestAddress) -> Option<(NonNull<u8>, usize)> {
        // Regions are so few that this is quicker than a binary search.
        for region in self.0.memory.iter() {
            if let Ok(offset) = usize::try_from(address.0.wrapping_sub(region.start_addr().0))
                && offset < region.size()
            {
                return Some((
                    NonNull::new(region.as_ptr().wrapping_add(offset))?,
                    region.size() - offset,
                ));
            }
        }
        None
    }

    /// Whether there is a [`Window`] beside the RAM.
    pub fn has_windows(&self) -> bool {
        !sys::read(&self.0.windows).is_empty()
    }

    /// Adds the window of a device that joins a running guest. It hides earlier ones at its addresses.
    pub fn add_window(&self, window: Arc<Window>) {
        sys::write(&self.0.windows).push(window);
    }

    /// The host's address for bytes that lie in a [`Window`], which only system calls may touch.
    pub fn in_window(&self, address: GuestAddress, len: usize) -> Option<*mut u8> {
        sys::read(&self.0.windows).iter().rev().find_map(|window| window.translate(address, len))
    }
}

impl Deref for GuestRam {
    type Target = GuestMemoryMmap;

    fn deref(&self) -> &GuestMemoryMmap {
        &self.0.memory
    }
}

impl fmt::Debug for GuestRam {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.memory.fmt(formatter)
    }
}
