//! Makes the kernel's command line for a VM.

use super::devices::PreparedDevice;
use crate::arch::{self, MmioSlot};
use crate::cmdline;
use crate::config::{Transport, VmConfig};
use crate::error::Error;

/// `limit` is the length that the kernel takes.
pub(super) fn compose(
    config: &VmConfig,
    devices: &[PreparedDevice],
    limit: usize,
) -> Result<String, Error> {
    let mut defaults = Vec::new();
    if !config.boots_plainly {
        defaults.extend(arch::DEFAULT_CMDLINE.map(String::from));
    }
    for device in devices {
        defaults.extend_from_slice(&device.opened.root_parameters);
    }
    let mut required = Vec::new();
    match config.transport {
        Transport::Pci => required.push("turnstile.transport=pci".into()),
        Transport::Mmio => {
            defaults.push("pci=off".into());
            required.extend(MmioSlot::all().take(devices.len()).map(MmioSlot::kernel_parameter));
            required.push("turnstile.transport=mmio".into());
        }
    }
    if cmdline::only_panics_are_warm(&config.cmdline) {
        required.push(cmdline::WARM_PANIC.into());
    }

    let text = cmdline::compose(&defaults, &required, &config.cmdline);
    if text.contains('\0') {
        return Err(Error::setting("--cmdline", "it holds a NUL byte"));
    }
    let len = text.len();
    let limit = limit.min(arch::CMDLINE_CAPACITY);
    if len > limit {
        let added = len - config.cmdline.len();
        let problem = format!(
            "it has {len} bytes, {added} of them Turnstile's, and the kernel takes {limit}"
        );
        return Err(Error::setting("--cmdline", problem));
    }
    Ok(text)
}
