//! The host that a study runs on: this machine, or else the emulated one.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use turnstile_harness::host::{self, Description};
use turnstile_vmm::Virtualization;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub emulated: bool,
    /// Whether a nanosecond of its clock is one instruction.
    #[serde(default)]
    pub instruction_clock: bool,
    /// The mode of transparent huge pages, which decides whether Firecracker's guests get any.
    pub huge_pages: Option<String>,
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
        Ok(Self {
            emulated: host.emulated,
            instruction_clock: turnstile_emulator::has_instruction_clock(),
            huge_pages: turnstile_vmm::Host::thp_mode(),
            virtualization,
            machine: host::describe()?,
        })
    }

    /// Whether its times follow from the work that is done, as those of an emulator do not.
    pub fn can_judge_times(&self) -> bool {
        !self.emulated || self.instruction_clock
    }

    /// A few words for the side of a figure.
    pub fn clock(&self) -> &'static str {
        match (self.instruction_clock, self.emulated) {
            (true, _) => "instruction clock",
            (false, true) => "emulated time",
            (false, false) => "real time",
        }
    }

    pub fn sentence(&self) -> String {
        let machine = &self.machine;
        if self.instruction_clock {
            format!(
                "This ran on an emulated host ({machine}), on the instruction clock. A nanosecond \
                 here is one instruction of the guest, the host's kernel or the runtime. That leaves \
                 out cache misses, the cycles of a VM exit, a second core and a real drive."
            )
        } else if self.emulated {
            format!(
                "This ran on an emulated host ({machine}), in emulated time: counts are real, and times are not those of hardware."
            )
        } else {
            let kind = if self.virtualization == "vmx" { "VT-x" } else { "AMD-V" };
            format!("This ran on a host with {kind} ({machine}), in real time.")
        }
    }
}

pub fn must_emulate() -> bool {
    let runs_linux = turnstile_vmm::Host::probe().is_ok_and(|host| host.runs_linux());
    !runs_linux && !turnstile_emulator::is_emulated_host()
}
