//! Holds the processors, the memory and the command line to what the machine and the kernel take.

use std::ops::Range;

use super::Initrd;
use crate::arch::Kernel;
use crate::arch::{self, MmioSlot};
use crate::loader::Initrd as _;
use crate::memory::HUGE_PAGE;
use crate::root::Root;
use crate::{Error, HugePages, MIB, Transport, VmConfig, cmdline};

const MAX_CPUS: u8 = 64;

pub(super) fn check_cpus(cpus: u32) -> Result<u8, Error> {
    let valid = u8::try_from(cpus).ok().filter(|cpus| (1..=MAX_CPUS).contains(cpus));
    valid.ok_or_else(|| Error::setting("--cpus", format!("{cpus} is not from 1 to {MAX_CPUS}")))
}

/// Returns the address up to which the kernel may reach.
pub(super) fn check_memory(
    config: &VmConfig,
    reserved: &[Range<u64>],
    kernel: &Kernel,
    initrd: Option<&Initrd>,
) -> Result<u64, Error> {
    let (given, given_mib) = (config.memory_bytes(), config.memory_bytes() / MIB);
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

pub(super) fn compose_cmdline(
    config: &VmConfig,
    root: Option<&Root>,
    device_count: usize,
    limit: usize,
) -> Result<String, Error> {
    let usual = arch::DEFAULT_CMDLINE.into_iter().filter(|_| !config.boots_plainly);
    let mut defaults: Vec<_> = usual.map(String::from).collect();
    defaults.extend(root.into_iter().flat_map(Root::parameters));
    let mut devices = match config.transport {
        Transport::Pci => vec!["turnstile.transport=pci".into()],
        Transport::Mmio => {
            defaults.push("pci=off".into());
            let slots = MmioSlot::all().take(device_count).map(|slot| slot.kernel_parameter());
            slots.chain(["turnstile.transport=mmio".into()]).collect()
        }
    };
    devices
        .extend(cmdline::only_panics_are_warm(&config.cmdline).then(|| cmdline::WARM_PANIC.into()));
    let text = cmdline::compose(&defaults, &devices, &config.cmdline);
    let limit = limit.min(arch::CMDLINE_CAPACITY);
    if text.contains('\0') {
        Err(Error::setting("--cmdline", "it holds a NUL byte"))
    } else if text.len() > limit {
        let (len, added) = (text.len(), text.len() - config.cmdline.len());
        let problem = format!(
            "it has {len} bytes, {added} of them Turnstile's, and the kernel takes {limit}"
        );
        Err(Error::setting("--cmdline", problem))
    } else {
        Ok(text)
    }
}
