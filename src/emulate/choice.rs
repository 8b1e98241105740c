//! Decides whether a VM runs on this host's KVM or on the emulated host.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use clap::ValueEnum;
use turnstile::{Host, Vm};

use crate::args::VmArgs;
use crate::doctor::processor_extension;
use crate::failure::Failure;

const KVM: &str = "/dev/kvm";
const NO_EXTENSION: &str = "this host's KVM has no VT-x or AMD-V, so it cannot run Linux";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Emulate {
    Auto,
    Always,
    Never,
}

/// Why a VM goes to the emulated host.
pub enum Cause {
    Request,
    Shortfall(String),
}

impl Emulate {
    /// Returns `None` if the VM is to run on this host's KVM.
    pub fn cause(self, is_linux: bool) -> Result<Option<Cause>, Failure> {
        match self {
            Self::Auto => Ok(shortfall(is_linux)?.map(Cause::Shortfall)),
            Self::Always => Ok(Some(Cause::Request)),
            Self::Never => Ok(None),
        }
    }
}

/// Whether the VM would go to the emulated host, told from its kernel alone.
pub fn is_due(args: &VmArgs) -> bool {
    let mut is_linux = true;
    if let Some(kernel) = &args.kernel {
        match Vm::builder().kernel(kernel).memory_mib(args.memory_mib).prepare() {
            Ok(vm) => is_linux = vm.is_linux(),
            Err(_) => return false,
        }
    }
    matches!(args.emulate.cause(is_linux), Ok(Some(_)))
}

/// The command with which this user gets to use `/dev/kvm`.
pub fn kvm_access_fix() -> &'static str {
    const GROUP_MAY_USE: u32 = 0o060;
    match fs::metadata(KVM) {
        Ok(node) if node.gid() != 0 && node.mode() & GROUP_MAY_USE == GROUP_MAY_USE => {
            "sudo usermod -aG \"$(stat -c %G /dev/kvm)\" $USER, then log in again"
        }
        _ => "sudo setfacl -m u:$USER:rw /dev/kvm",
    }
}

/// Why this host's KVM cannot run a guest, if it cannot.
///
/// A KVM that could run the guest but is not permitted is an error: emulation is far slower, and
/// one command makes it needless.
fn shortfall(is_linux: bool) -> Result<Option<String>, Failure> {
    if let Err(error) = File::options().read(true).write(true).open(KVM)
        && error.kind() == io::ErrorKind::PermissionDenied
    {
        let fix = kvm_access_fix();
        if is_linux && processor_extension().is_none() {
            return Ok(Some(format!("{NO_EXTENSION}; other guests need access to {KVM}: {fix}")));
        }
        let advice = format!("{error}; get access with: {fix}; or give --emulate always");
        return Err(Failure::host(&format!("open {KVM}"), advice));
    }
    Ok(match Host::probe() {
        Ok(host) if host.runs_linux() || !is_linux => None,
        Ok(_) => Some(NO_EXTENSION.into()),
        Err(error) => Some(error.to_string()),
    })
}
