//! Turnstile's use of KVM, but for running a vCPU.

mod prefault;
mod slots;
mod stats;
mod vfio;
mod vm;

use std::io;

use kvm_ioctls::Kvm;
pub(crate) use prefault::{SpareVcpu, prefault_for_guest};
pub(crate) use stats::{StatsFile, StatsValues};
pub(crate) use vfio::KnownFile;
pub(crate) use vm::KvmVm;

use crate::error::{Context, Error};

/// The signal that gets a vCPU's thread out of `KVM_RUN`.
pub(crate) const KICK: libc::c_int = libc::SIGURG;

pub(crate) fn open() -> Result<Kvm, Error> {
    let explain = |error| {
        let error = io::Error::from(error);
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "join the group `kvm`",
            _ => "`turnstile doctor` says what this host lacks",
        };
        io::Error::new(error.kind(), format!("{error}; {fix}"))
    };
    let kvm = Kvm::new().map_err(explain).context("open /dev/kvm")?;
    // Some sandboxes have a file of this name with nothing behind it.
    if u32::try_from(kvm.get_api_version()) != Ok(kvm_bindings::KVM_API_VERSION) {
        let cause = io::Error::other("it does not answer as KVM does");
        return Err(Error::Host { action: "use /dev/kvm", cause });
    }
    Ok(kvm)
}
