//! A handle on the guest's memory.

use std::any::Any;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use crate::window::Window;

/// The guest's RAM, and its windows. A clone keeps them mapped, which is how I/O in flight owns its
/// buffers.
#[derive(Clone)]
pub struct GuestRam(Arc<Mapped>);

struct Mapped {
    memory: GuestMemoryMmap,
    windows: Vec<Arc<Window>>,
    remote: Option<Arc<dyn RemoteMemory>>,
    _mappings: Box<dyn Any + Send + Sync>,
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
        Self(Arc::new(Mapped { memory, windows, remote: None, _mappings: Box::new(reservations) }))
    }

    /// Wraps a vhost-user server's `memory`, whose regions may borrow their addresses from
    /// `mappings`. Buffers outside it are reached through `remote`.
    pub fn with_remote(
        memory: GuestMemoryMmap,
        mappings: impl Any + Send + Sync,
        remote: Option<Arc<dyn RemoteMemory>>,
    ) -> Self {
        Self(Arc::new(Mapped {
            memory,
            windows: Vec::new(),
            remote,
            _mappings: Box::new(mappings),
        }))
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
        !self.0.windows.is_empty()
    }

    /// The host's address for bytes that lie in a [`Window`], which only system calls may touch.
    pub fn in_window(&self, address: GuestAddress, len: usize) -> Option<*mut u8> {
        self.0.windows.iter().find_map(|window| window.translate(address, len))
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
