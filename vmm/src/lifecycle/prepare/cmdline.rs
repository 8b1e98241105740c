//! Makes the kernel's command line for a VM.

use super::devices::PreparedDevice;
use crate::arch::{self, MmioSlot};
use crate::cmdline;
use crate::config::{Transport, VmConfig};
use crate::error::Error;

/// The crypto API's jitter generator tests itself for a seventh of a boot of Debian's kernel. Only
/// FIPS mode needs it, and `/dev/random` never uses it.
const NO_JITTER_ENTROPY: &str = "initcall_blacklist=jent_mod_init";

/// `limit` is the length that the kernel takes.
pub(super) fn compose(
    config: &VmConfig,
    devices: &[PreparedDevice],
    limit: usize,
) -> Result<String, Error> {
    let mut defaults = Vec::new();
    if !config.boots_plainly {
        defaults.extend(arch::DEFAULT_CMDLINE.map(String::from));
        if !cmdline::sets(&config.cmdline, "fips") {
            defaults.push(NO_JITTER_ENTROPY.into());
        }
        // Linux would clear 64 MiB of bounce buffers if it has RAM above 4 GiB. virtio needs none.
        if config.passthrough.devices.is_empty() && !config.allows_hot_plug() {
            defaults.push("swiotlb=noforce".into());
        }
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
