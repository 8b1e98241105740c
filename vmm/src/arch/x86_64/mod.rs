//! x86-64: the memory map, the boot protocols, the firmware's tables, the processors and the ports.

mod acpi;
pub(super) mod boot;
mod clock;
mod compatibility;
pub(super) mod cpu;
mod cpuid;
pub(crate) mod exit_reasons;
pub(super) mod host;
mod instruction;
pub(super) mod kernel;
pub(super) mod layout;
mod lost_page;
mod mptable;
mod msrs;
mod paging;
pub(super) mod platform;
pub(super) mod saved;
pub(super) mod template;
mod vectors;
pub(super) mod vm;
mod xsave;
