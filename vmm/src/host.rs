//! What kind of host this is.

use std::arch::x86_64::__cpuid;
use std::{fs, io};

use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use crate::Counting;
use crate::error::{Context, Error};
use crate::meter::{RegionMap, Tracepoints, Tracer, marks_mmio_pages};

/// How the host's KVM runs guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Virtualization {
    /// With Intel's VT-x.
    Vmx,
    /// With AMD-V.
    Svm,
    /// Without the processor's help, as PVM does. Such a KVM cannot run a stock Linux guest.
    Software,
}

/// The machine on which this process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// How its KVM runs guests.
    pub virtualization: Virtualization,
    /// Whether it is Turnstile's emulated host, where counts are true and times are not.
    pub emulated: bool,
}

impl Host {
    /// Describes the host, or says why its KVM cannot be used.
    pub fn probe() -> Result<Self, Error> {
        open_kvm().map(|_| Self::describe())
    }

    /// Whether its KVM can run a Linux guest.
    pub fn runs_linux(&self) -> bool {
        self.virtualization != Virtualization::Software
    }

    /// Whether a VM started now would count its exits by reason. If not, says why, and after a
    /// semicolon how to allow it.
    #[doc(hidden)]
    pub fn check_tracepoints() -> Result<(), String> {
        let points = Tracepoints::find(Counting::Reasons, Self::describe())?;
        Tracer::attach(rustix::thread::gettid(), &points, &RegionMap::with_ram(0)).map(drop)
    }

    /// Whether KVM's exit tracepoint tells an access to MMIO from an EPT violation.
    #[doc(hidden)]
    pub fn marks_mmio_pages() -> bool {
        marks_mmio_pages(Virtualization::of_this_processor())
    }

    pub(crate) fn describe() -> Self {
        let cmdline = fs::read_to_string("/proc/cmdline").unwrap_or_default();
        Self {
            virtualization: Virtualization::of_this_processor(),
            emulated: cmdline.split_whitespace().any(|word| word == "turnstile.emulated=1"),
        }
    }
}

impl Virtualization {
    pub(crate) fn of_this_processor() -> Self {
        const VMX: u32 = 1 << 5;
        const SVM: u32 = 1 << 2;
        if __cpuid(1).ecx & VMX != 0 {
            Self::Vmx
        } else if __cpuid(0x8000_0001).ecx & SVM != 0 {
            Self::Svm
        } else {
            Self::Software
        }
    }
}

pub(crate) fn open_kvm() -> Result<Kvm, Error> {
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
        return Err(io::Error::other("it does not answer as KVM does")).context("use /dev/kvm");
    }
    Ok(kvm)
}
