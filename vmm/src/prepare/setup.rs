//! What the configuration asks of Turnstile's PID 1.

use turnstile_init::setup::Setup;

use crate::arch::Kernel;
use crate::config::Root;
use crate::{Error, Net, VmConfig};

/// Also fits the root to what is asked.
pub(super) fn plan(config: &mut VmConfig) -> Result<Setup, Error> {
    let mounts = config
        .virtio
        .shares
        .iter()
        .skip(usize::from(config.root == Some(Root::FirstShare)))
        .filter_map(|share| share.mount(config.agent).transpose());
    let setup = Setup {
        agent: config.agent,
        ephemeral: config.ephemeral,
        stop_timeout: config.stop_timeout,
        mounts: mounts.collect::<Result<_, _>>()?,
        interfaces: config.virtio.nets.iter().map(Net::guest).collect(),
        ..Setup::default()
    };
    for (index, mount) in setup.mounts.iter().enumerate() {
        if setup.mounts[..index]
            .iter()
            .any(|earlier| earlier.target == mount.target && earlier.tag != mount.tag)
        {
            let problem = format!("two shares are to be at {}", mount.target.display());
            return Err(Error::setting("--share", problem));
        }
    }
    let virtio = &mut config.virtio;
    match config.root {
        Some(Root::FirstDisk) if setup.ephemeral => {
            virtio.disks[0] = virtio.disks[0].clone().read_only(true)
        }
        Some(Root::FirstShare) if setup.ephemeral => {
            virtio.shares[0] = virtio.shares[0].clone().for_root(true)
        }
        Some(Root::FirstShare) => {
            virtio.shares[0] =
                virtio.shares[0].clone().for_root(false).with_stand_ins(&setup.mount_points())
        }
        None if setup.ephemeral && !virtio.pmem.is_empty() => {
            virtio.pmem[0] = virtio.pmem[0].clone().read_only(true)
        }
        _ => {}
    }
    Ok(setup)
}

/// Why the guest does without Turnstile's PID 1, if it does.
pub(super) fn why_no_pid_1(
    has_own_initrd: bool,
    has_root: bool,
    kernel: &Kernel,
) -> Option<&'static str> {
    if has_own_initrd {
        Some("it needs Turnstile's PID 1, which --initrd replaces")
    } else if !has_root {
        Some("it needs a root; give --rootfs")
    } else {
        kernel.headers.release.is_none().then_some("it needs a Linux --kernel")
    }
}

/// For a guest that does without PID 1 for `reason`, refuses what only PID 1 would do.
pub(super) fn refuse(setup: &Setup, reason: &str) -> Result<(), Error> {
    let has_addresses =
        setup.interfaces.iter().any(|it| !it.addresses.is_empty() || !it.gateways.is_empty());
    let devices = &setup.passthrough.devices;
    let requests = [
        ("COMMAND", setup.agent),
        ("--ephemeral", setup.ephemeral),
        ("--share at=", !setup.mounts.is_empty()),
        ("--net ip=", has_addresses),
        (
            "--device ip=",
            devices.iter().any(|it| !it.addresses.is_empty() || !it.gateways.is_empty()),
        ),
    ];
    match requests.into_iter().find(|(_, is_made)| *is_made) {
        Some((setting, _)) => Err(Error::setting(setting, reason)),
        None => Ok(()),
    }
}
