//! What a process of the host's holds.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::makedev;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use turnstile_lab::Process;

use super::{MEMORY_MIB, hex};

/// A file's device and inode.
pub type FileId = (u64, u64);

/// The names of its descriptors that have to do with VFIO or iommufd.
pub fn vfio_descriptors(process: &Process) -> Vec<String> {
    let targets = descriptors(process).filter_map(|entry| entry.path().read_link().ok());
    let names = targets.map(|path| path.display().to_string());
    names.filter(|name| name.contains("vfio") || name == "/dev/iommu").collect()
}

/// Checks that it has a device through iommufd, or through type 1, and nothing of the other.
#[track_caller]
pub fn assert_uses_iommufd(process: &Process, expected: bool) {
    let names = vfio_descriptors(process);
    let has = |prefix| names.iter().any(|name| name.starts_with(prefix));
    let found = [has("/dev/iommu"), has("/dev/vfio/devices/"), !has("/dev/vfio/vfio")];
    assert_eq!(found, [expected; 3], "{names:?}");
}

/// The memory that is on its account, in MiB: type 1 calls that locked, and iommufd pinned.
pub fn pinned_mib(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let kib = |key| {
        let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        value.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    (kib("VmLck:") + kib("VmPin:")) >> 10
}

/// A copy of its last descriptor of a device, such as a child of a VM's might be left with.
pub fn copy_last_device(process: &Process) -> OwnedFd {
    let is_device = |entry: &fs::DirEntry| {
        let name = entry.path().read_link().unwrap_or_default().display().to_string();
        name.contains("vfio-device") || name.starts_with("/dev/vfio/devices/")
    };
    let entry = descriptors(process).filter(is_device).last().unwrap();
    let number = entry.file_name().to_str().unwrap().parse().unwrap();
    let pid = Pid::from_raw(process.id().try_into().unwrap()).unwrap();
    let pidfd = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty()).unwrap()
}

/// Every file that it has open or mapped.
pub fn files(process: &Process) -> BTreeSet<FileId> {
    let open = descriptors(process).filter_map(|entry| fs::metadata(entry.path()).ok());
    let mapped = mappings(process).into_iter().map(|(_, file)| file);
    open.map(|file| (file.dev(), file.ino())).chain(mapped).collect()
}

/// Where a VM has its guest's RAM, and the file behind it.
pub fn ram(vm: &Process) -> (Range<u64>, FileId) {
    let is_ram = |(range, _): &(Range<u64>, _)| range.end - range.start == MEMORY_MIB << 20;
    mappings(vm).into_iter().find(is_ram).expect("a mapping as large as the guest's RAM")
}

pub fn ram_contains(vm: &Process, text: &str) -> bool {
    let memory = File::open(format!("/proc/{}/mem", vm.id())).unwrap();
    let mut chunk = vec![0; 1 << 20];
    ram(vm).0.step_by(chunk.len()).any(|address| {
        memory.read_exact_at(&mut chunk, address).unwrap();
        memchr::memmem::find(&chunk, text.as_bytes()).is_some()
    })
}

fn descriptors(process: &Process) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().flatten()
}

fn mappings(process: &Process) -> Vec<(Range<u64>, FileId)> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').unwrap();
        let (major, minor) = fields[3].split_once(':').unwrap();
        let device = makedev(hex(major).try_into().unwrap(), hex(minor).try_into().unwrap());
        (hex(start)..hex(end), (device, fields[4].parse().unwrap()))
    };
    fs::read_to_string(format!("/proc/{}/maps", process.id())).unwrap().lines().map(parse).collect()
}
