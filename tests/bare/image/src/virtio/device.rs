//! A device on whichever transport the VMM chose.

use core::ops::Deref;

use turnstile_bare_common::line;

use super::Transport;
use super::mmio::Mmio;
use super::pci::Pci;
use crate::boot::BootInfo;
use crate::memory::Heap;

pub enum Device {
    Mmio(Mmio),
    Pci(Pci),
}

impl Device {
    /// The `nth` device of type `id`. For `spare_bar`, see [`Pci::find`].
    pub fn find(
        id: u16,
        nth: usize,
        spare_bar: u32,
        boot: &BootInfo,
        heap: &mut Heap,
    ) -> Option<Self> {
        Mmio::find(id, nth, boot, heap)
            .map(Self::Mmio)
            .or_else(|| Pci::find(id, nth, spare_bar, heap).map(Self::Pci))
    }

    pub fn transport(&self) -> line::Transport {
        match self {
            Self::Mmio(_) => line::Transport::Mmio,
            Self::Pci(_) => line::Transport::Pci,
        }
    }
}

impl Deref for Device {
    type Target = dyn Transport;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Mmio(mmio) => mmio,
            Self::Pci(pci) => pci,
        }
    }
}
