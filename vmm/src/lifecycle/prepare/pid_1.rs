//! Refuses what only Turnstile's PID 1 would do, for a guest that does without it.

use turnstile_init::setup::{MountSource, Setup};

use crate::config::VmConfig;
use crate::error::Error;

/// Why the guest does without Turnstile's PID 1, if it does.
pub(super) fn why_absent(
    config: &VmConfig,
    has_root: bool,
    is_linux: bool,
) -> Option<&'static str> {
    if config.has_own_initrd() {
        Some("it needs Turnstile's PID 1, which --initrd replaces")
    } else if !has_root {
        Some("it needs a root; give --rootfs")
    } else if !is_linux {
        Some("it needs a Linux --kernel")
    } else {
        None
    }
}

/// Fails with `reason` for the first setting that asks anything of PID 1.
pub(super) fn refuse_requests(setup: &Setup, reason: &str) -> Result<(), Error> {
    // A guest can get the addresses of `--net user` by DHCP.
    let mut taps = setup.interfaces.iter().filter(|it| it.mac != turnstile_usernet::GUEST_MAC);
    let net_has_ip = taps.any(|it| !it.addresses.is_empty() || !it.gateways.is_empty());
    let mounts_disk = setup.mounts.iter().any(|it| matches!(it.source, MountSource::Disk(_)));
    let device_has_ip = setup
        .passthrough
        .devices
        .iter()
        .any(|it| !it.addresses.is_empty() || !it.gateways.is_empty());
    let requests = [
        ("COMMAND", setup.agent),
        ("--ephemeral", setup.ephemeral),
        ("--disk at=", mounts_disk),
        ("--share at=", !setup.mounts.is_empty()),
        ("--net ip=", net_has_ip),
        ("--device ip=", device_has_ip),
    ];
    match requests.into_iter().find(|(_, is_made)| *is_made) {
        Some((setting, _)) => Err(Error::setting(setting, reason)),
        None => Ok(()),
    }
}
