//! Finds out what kind of host this is.

use std::fs;

use crate::meter::{Counting, RegionMap, Tracepoints, Tracer};
pub use crate::stats::host::{Host, Virtualization};
use crate::{Error, arch, kvm};

impl Host {
    /// Describes the host, or says why its KVM cannot be used.
    pub fn probe() -> Result<Self, Error> {
        kvm::open().map(|_| Self::describe())
    }

    /// Whether a VM started now would count its exits by reason. If not, says why, and after a
    /// semicolon how to allow it.
    #[doc(hidden)]
    pub fn check_tracepoints() -> Result<(), String> {
        let points = Tracepoints::find(Counting::Reasons, Self::describe())?;
        Tracer::attach(&[rustix::thread::gettid()], &points, &RegionMap::with_ram([])).map(drop)
    }

    /// Whether KVM's exit tracepoint tells an access to MMIO from an EPT violation.
    #[doc(hidden)]
    pub fn marks_mmio_pages() -> bool {
        arch::marks_mmio_pages(arch::virtualization())
    }

    /// The file that sets the mode of transparent huge pages.
    #[doc(hidden)]
    pub const THP_SETTING: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

    /// The mode of transparent huge pages, if the kernel has any.
    #[doc(hidden)]
    pub fn thp_mode() -> Option<String> {
        chosen_mode(&fs::read_to_string(Self::THP_SETTING).ok()?).map(String::from)
    }

    pub(crate) fn describe() -> Self {
        let cmdline = fs::read_to_string("/proc/cmdline").unwrap_or_default();
        Self {
            virtualization: arch::virtualization(),
            emulated: cmdline.split_whitespace().any(|word| word == "turnstile.emulated=1"),
        }
    }
}

/// sysfs lists the modes, with the one in force in brackets.
fn chosen_mode(modes: &str) -> Option<&str> {
    modes.split(['[', ']']).nth(1)
}

#[cfg(test)]
mod tests {
    use super::chosen_mode;

    #[test]
    fn only_the_bracketed_mode_counts() {
        assert_eq!(chosen_mode("always [madvise] never\n"), Some("madvise"));
        assert_eq!(chosen_mode("always madvise [never]\n"), Some("never"));
        assert_eq!(chosen_mode(""), None);
    }
}
