//! Decides whether a VM runs on this host's KVM or on the emulated host.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io};

use turnstile::{Host, Vm};
use turnstile_emulator::{kvm_module, open_kvm};

use crate::args::{Emulate, VmArgs};
use crate::failure::Failure;

const KVM: &str = "/dev/kvm";
const NO_EXTENSION: &str = "this host's KVM has no VT-x or AMD-V, so it cannot run Linux";

/// Where a VM runs.
pub enum Choice {
    Kvm,
    Emulated {
        /// Why this host's KVM will not do, unless the user asked for emulation.
        fallback_reason: Option<String>,
    },
}

pub fn choose_host(emulate: Emulate, is_linux: bool) -> Result<Choice, Failure> {
    let (choice, why) = match emulate {
        Emulate::Never => (Choice::Kvm, "--emulate never is given".into()),
        Emulate::Always => {
            (Choice::Emulated { fallback_reason: None }, "--emulate always is given".into())
        }
        Emulate::Auto => match why_not_kvm(is_linux)? {
            Some(why) => (Choice::Emulated { fallback_reason: Some(why.clone()) }, why),
            None if is_linux => (Choice::Kvm, "it can run Linux".into()),
            None => (Choice::Kvm, "the kernel is not Linux, so any KVM can run it".into()),
        },
    };
    match choice {
        Choice::Kvm => log::debug!("the VM runs on this host's KVM: {why}"),
        Choice::Emulated { .. } => log::debug!("the VM runs on the emulated host: {why}"),
    }
    Ok(choice)
}

/// Refuses `--fs` for a VM that will be emulated, before the VM connects to the server. A stock
/// server would exit once its one client had gone.
pub fn refuse_servers_early(args: &VmArgs) -> Result<(), Failure> {
    let Some(server) = args.servers.first() else { return Ok(()) };
    let mut is_linux = true;
    // Errors are left for the preparation of the whole VM to report.
    if let Some(kernel) = &args.kernel {
        match Vm::builder().kernel(kernel).memory_mib(args.memory_mib).prepare() {
            Ok(vm) => is_linux = vm.is_linux(),
            Err(_) => return Ok(()),
        }
    }
    if let Ok(Choice::Emulated { .. }) = choose_host(args.emulate, is_linux) {
        let problem = "a socket cannot reach the emulated host; use --share";
        return Err(Failure::configuration(format!("--fs {}: {problem}", server.path().display())));
    }
    Ok(())
}

/// The time allowed for a boot. It is so long that only a hang reaches it.
pub fn boot_timeout() -> Duration {
    Duration::from_mins(if turnstile_emulator::is_emulated_host() { 10 } else { 1 })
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
fn why_not_kvm(is_linux: bool) -> Result<Option<String>, Failure> {
    if let Err(error) = open_kvm()
        && error.kind() == io::ErrorKind::PermissionDenied
    {
        let fix = kvm_access_fix();
        if is_linux && kvm_module().is_none() {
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
