//! All that is specific to the processor's architecture. The names here are all that the rest of
//! the library knows of it, and another architecture would provide the same.

mod x86_64;

pub(crate) use x86_64::boot::{BootImage, DEFAULT_CMDLINE, load_boot_image};
pub(crate) use x86_64::cpu::{
    CpuModel, CpuOptions, PageTableReset, instruction_pointer, notify_resume,
};
pub(crate) use x86_64::exit_reasons;
pub(crate) use x86_64::host::{marks_mmio_pages, uses_shadow_paging, virtualization};
pub(crate) use x86_64::kernel::{Kernel, is_kernel};
pub use x86_64::kernel::{is_linux_kernel, kaslr_of};
pub(crate) use x86_64::layout::{
    Board, CMDLINE_CAPACITY, MAX_BOOT_RAM, MAX_MEMORY, MmioSlot, PAGE_SIZE, PCI_BAR_WINDOW,
    PCI_PORT_WINDOW, above_ram, address_limit, boot_ram_end, intx_line, past_reserved, ram_ranges,
};
pub use x86_64::platform::Accesses;
pub(crate) use x86_64::platform::{ExitAction, Platform, SavedPlatform, VmmExits};
pub(crate) use x86_64::saved::SavedKvm;
pub use x86_64::template::{CpuTemplate, StaticCpuTemplate};
pub(crate) use x86_64::vm::{FIRST_MSI_GSI, pin_routes, set_up_vm};
