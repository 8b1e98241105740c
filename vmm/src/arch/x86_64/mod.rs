//! All that is specific to x86-64: the memory map, the firmware's tables and the processors.

mod acpi;
pub(crate) mod boot;
pub(crate) mod clock;
pub(crate) mod cpu;
mod cpuid;
pub(crate) mod exit_reasons;
pub(crate) mod instruction;
pub(crate) mod kernel;
pub(crate) mod layout;
pub(crate) mod lost_page;
mod mptable;
pub(crate) mod paging;
pub(crate) mod vectors;
mod xsave;

/// What the firmware's tables describe.
pub(crate) struct Board {
    pub(crate) cpus: u8,
    pub(crate) has_pci: bool,
    /// Where the BARs above RAM are. It may be empty.
    pub(crate) high_pci_window: std::ops::Range<u64>,
    /// The slots whose devices may use INTx.
    pub(crate) intx_slots: Vec<usize>,
    pub(crate) mmio_devices: Vec<layout::MmioSlot>,
}
