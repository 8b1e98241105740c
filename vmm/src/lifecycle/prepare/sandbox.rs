//! Makes the sandbox that a VM's own threads are put in.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use turnstile_devices::virtio::{block, net, pmem, vhost_user_block};
use turnstile_sys::sandbox::{self, Access, CustomFilters, Policy, vfio};

use super::devices::PreparedDevice;
use crate::config::{Sandbox, VmConfig};

pub(super) fn make(
    config: &mut VmConfig,
    devices: &[PreparedDevice],
    filters: Option<Arc<CustomFilters>>,
    warnings: &mut Vec<String>,
) -> io::Result<Option<sandbox::Sandbox>> {
    log::debug!("the sandbox is {:?}", config.sandbox);
    if config.sandbox == Sandbox::Off {
        return Ok(None);
    }
    let mut policy = policy(config, devices);
    // The counters read these paths. All else is open by the time that the guest runs.
    let mut paths = vec!["/proc/self/task"];
    if config.hot_plug && !config.boots_plainly || !config.passthrough.devices.is_empty() {
        policy.devices.push(&vfio::POLICY);
        paths.extend(["/sys/devices", "/sys/kernel/irq"]);
    }
    let paths: Vec<_> = paths.into_iter().map(|path| (PathBuf::from(path), Access::Read)).collect();
    let policy = if config.sandbox == Sandbox::On { Some(policy) } else { None };
    let mut sandbox = sandbox::Sandbox::new(policy, &paths)?;
    if let Some(filters) = filters {
        sandbox = sandbox.with_custom_filters(filters);
    }
    if !sandbox.restricts_paths() {
        warnings.push(
            "this host's kernel has no Landlock, so the sandbox does not restrict paths".into(),
        );
    }
    Ok(Some(sandbox))
}

/// The kinds of the virtio devices that a VM starts with, or may get.
pub(super) fn policy(config: &mut VmConfig, devices: &[PreparedDevice]) -> Policy {
    let mut policy = Policy {
        devices: config.virtio.list().iter().map(|(_, device)| device.policy()).collect(),
        has_windows: devices
            .iter()
            .any(|it| it.opened.window.is_some() || it.opened.server.is_some()),
    };
    if config.allows_hot_plug() {
        policy.devices.extend([&block::POLICY, &net::POLICY]);
    }
    if config.takes_any_device() {
        policy.devices.extend([&pmem::POLICY, &vhost_user_block::POLICY]);
        policy.has_windows = true;
    }
    policy
}
