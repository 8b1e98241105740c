//! A handle on the guest's memory.

use std::ops::Deref;
use std::sync::Arc;

use vm_memory::{GuestAddress, GuestMemoryMmap, MmapRegion};

use crate::window::Window;

/// The guest's RAM, and its windows. A clone keeps it mapped, which is how I/O in flight owns its buffers.
#[derive(Clone, Debug)]
pub struct GuestRam(Arc<Mapped>);

#[derive(Debug)]
struct Mapped {
    memory: GuestMemoryMmap,
    windows: Vec<Arc<Window>>,
    _reservations: Vec<MmapRegion>,
}

impl GuestRam {
    /// Wraps `memory`, whose regions may borrow their addresses from `reservations`.
    pub fn new(
        memory: GuestMemoryMmap,
        reservations: Vec<MmapRegion>,
        windows: Vec<Arc<Window>>,
    ) -> Self {
        Self(Arc::new(Mapped { memory, windows, _reservations: reservations }))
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
