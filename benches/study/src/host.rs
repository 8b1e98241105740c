//! The host that a study runs on: this machine, or else the emulated one.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use turnstile_harness::host::{self, Description};
use turnstile_vmm::Virtualization;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub emulated: bool,
    /// `vmx` or `svm`.
    pub virtualization: String,
    #[serde(flatten)]
    machine: Description,
}

impl Host {
    pub fn describe() -> Result<Self> {
        let host = turnstile_vmm::Host::probe()?;
        let is_vmx = host.virtualization == Virtualization::Vmx;
        let virtualization = if is_vmx { "vmx" } else { "svm" }.into();
        Ok(Self { emulated: host.emulated, virtualization, machine: host::describe()? })
    }

    pub fn sentence(&self) -> String {
        let machine = &self.machine;
        if self.emulated {
            format!(
                "This ran on an emulated host ({machine}): counts are real, and times are not those of hardware."
            )
        } else {
            let kind = if self.virtualization == "vmx" { "VT-x" } else { "AMD-V" };
            format!("This ran on a host with {kind} ({machine}).")
        }
    }
}

pub fn must_emulate() -> bool {
    let runs_linux = turnstile_vmm::Host::probe().is_ok_and(|host| host.runs_linux());
    !runs_linux && !turnstile_emulator::is_emulated_host()
}
