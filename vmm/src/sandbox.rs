//! What a VM's own threads are left with.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use turnstile_sys::sandbox::{Access, Uses};

use crate::prepare::Devices;

/// Whether a VM's threads are confined. `SECURITY.md` says what that is worth.
///
/// The embedder's own threads keep their rights, and share memory with these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sandbox {
    /// They have the rights of the thread that starts the VM.
    #[default]
    Off,
    /// They have no capabilities, and can open no file of the user's.
    WithoutSeccomp,
    /// Also, a system call that a thread has no need of ends the process with SIGSYS.
    On,
}

impl Sandbox {
    pub(crate) fn make(self, uses: Uses) -> io::Result<Option<turnstile_sys::sandbox::Sandbox>> {
        // For the counters. All else is open by the time that the guest runs.
        let of_devices =
            ["/sys/devices", "/sys/kernel/irq"].into_iter().filter(|_| uses.passthrough);
        let paths =
            of_devices.chain(["/proc/self/task"]).map(|it| (PathBuf::from(it), Access::Read));
        let make = || {
            turnstile_sys::sandbox::Sandbox::new(
                (self == Self::On).then_some(uses),
                &paths.collect::<Vec<_>>(),
            )
        };
        (self != Self::Off).then(make).transpose()
    }
}

pub(crate) fn uses(devices: &Devices, may_get_more: bool) -> Uses {
    Uses {
        storage: may_get_more || !devices.disks.is_empty() || !devices.pmem.is_empty(),
        net: !devices.nets.is_empty(),
        vsock: devices.vsock.is_some(),
        connections: devices.vsock.as_ref().is_some_and(|it| it.socket.is_some()),
        entropy: devices.rng,
        shares: !devices.shares.is_empty(),
        windows: !devices.pmem.is_empty() || !devices.shares.is_empty(),
        passthrough: may_get_more || devices.passthrough.len() > 0,
    }
}
