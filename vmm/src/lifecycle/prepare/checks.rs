//! Holds the processors and the memory to what the machine and the kernel take.

use std::ops::Range;

use super::initrd::Initrd;
use crate::MIB;
use crate::arch::{self, Kernel};
use crate::config::VmConfig;
use crate::error::Error;
use crate::loader::Initrd as _;
use crate::memory::{HUGE_PAGE, HugePages};

const MAX_CPUS: u8 = 64;

pub(super) fn check_cpus(cpus: u32) -> Result<u8, Error> {
    match u8::try_from(cpus) {
        Ok(cpus @ 1..=MAX_CPUS) => Ok(cpus),
        _ => Err(Error::setting("--cpus", format!("{cpus} is not from 1 to {MAX_CPUS}"))),
    }
}

/// Returns the address up to which the kernel may reach.
pub(super) fn check_memory(
    config: &VmConfig,
    reserved: &[Range<u64>],
    kernel: &Kernel,
    initrd: Option<&Initrd>,
) -> Result<u64, Error> {
    let given = config.memory_bytes();
    let given_mib = given / MIB;
    let initrd_len = initrd.map_or(0, Initrd::len).next_multiple_of(arch::PAGE_SIZE);
    let needed = kernel.headers.end.saturating_add(initrd_len);
    let what = if initrd.is_some() { "the kernel and the initrd need" } else { "the kernel needs" };
    let needed_mib = needed.div_ceil(MIB);
    let top = arch::boot_ram_end(given, reserved);
    let problem = if needed > arch::MAX_BOOT_RAM {
        format!("{what} {needed_mib} MiB below the 32-bit gap, which starts at 3 GiB")
    } else if needed > given {
        format!("{given_mib} MiB is too little: {what} {needed_mib} MiB")
    } else if needed > top {
        format!("{what} {needed_mib} MiB below {top:#x}, which a --device's IOMMU reserves")
    } else if given > arch::MAX_MEMORY {
        format!("{given_mib} MiB is over the limit of {} MiB", arch::MAX_MEMORY / MIB)
    } else if arch::above_ram(given) > arch::address_limit() {
        format!("{given_mib} MiB is more than this processor can address")
    } else if config.huge_pages == HugePages::Hugetlb && !given.is_multiple_of(HUGE_PAGE as u64) {
        format!("{given_mib} MiB is not a whole number of 2 MiB huge pages")
    } else {
        return Ok(top - initrd_len);
    };
    Err(Error::setting("--memory", problem))
}
