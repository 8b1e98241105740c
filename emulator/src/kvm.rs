//! What this machine's own KVM offers, which decides whether emulation is needed.

use std::fs::{self, File};
use std::io;

/// Opens `/dev/kvm` as a VMM would.
pub fn open_kvm() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/kvm")
}

/// The KVM module for this processor, if it offers VT-x or AMD-V.
pub fn kvm_module() -> Option<&'static str> {
    fs::read_to_string("/proc/cpuinfo").ok()?.split_whitespace().find_map(|flag| match flag {
        "vmx" => Some("kvm_intel"),
        "svm" => Some("kvm_amd"),
        _ => None,
    })
}
