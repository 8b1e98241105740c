//! What the statistics say of the host.

use serde::{Deserialize, Serialize};

/// How the host's KVM runs guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Virtualization {
    /// KVM uses Intel's VT-x.
    Vmx,
    /// KVM uses AMD-V.
    Svm,
    /// KVM does without the processor's help, as PVM does, and cannot run a stock Linux guest.
    Software,
}

/// The machine on which this process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// How the host's KVM runs guests.
    pub virtualization: Virtualization,
    /// Whether the host is Turnstile's emulated host, where counts are true and times are not.
    pub emulated: bool,
}

impl Host {
    /// Whether the host's KVM can run a Linux guest.
    pub fn runs_linux(&self) -> bool {
        self.virtualization != Virtualization::Software
    }
}
