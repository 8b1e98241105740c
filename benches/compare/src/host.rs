//! Names the host, without which no figure means anything.

use std::path::Path;
use std::{fs, thread};

pub fn describe(tsc_khz: u64) -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let line = cpuinfo.lines().find(|line| line.starts_with(name));
        line.and_then(|line| line.split_once(": ")).map_or("unknown", |(_, value)| value)
    };
    let has = |flag| field("flags").split(' ').any(|word| word == flag);
    let kvm = match (has("vmx"), has("svm")) {
        (true, _) => "KVM on VT-x",
        (_, true) => "KVM on AMD-V",
        _ if Path::new("/sys/module/kvm_pvm").exists() => "KVM on PVM, a software hypervisor",
        _ => "KVM without hardware virtualization",
    };
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!(
        "{}, {} CPUs at {:.1} GHz{}; Linux {}; {kvm}",
        field("model name"),
        thread::available_parallelism().map_or(1, usize::from),
        tsc_khz as f64 / 1e6,
        if has("hypervisor") { ", itself a VM" } else { "" },
        release.trim(),
    )
}

/// The type of the file system that holds `path`.
pub fn file_system(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or_default();
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let above = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?, fields.next()?)).filter(|(point, _)| path.starts_with(point))
    });
    above.max_by_key(|(point, _)| point.len()).map_or("an unknown file system", |it| it.1).into()
}
