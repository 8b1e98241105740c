//! Directories to share, guests that mount them, and what their work costs.

mod stock;
mod tools;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use turnstile::Stats;

use crate::bare::Socket;
use crate::guests::{Guest, Vm, cached, kernel};

pub use crate::guests::snapshot::{Snapshot, differences};
pub use stock::Stock;
pub use tools::Tools;

pub const MIB: usize = 1 << 20;

/// A directory that goes when this is dropped.
pub struct Dir(TempDir);

impl Dir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.join(name), contents).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.join(name)).unwrap()
    }

    /// The value of a `--share` flag. `options` is empty, or starts with a comma.
    pub fn share(&self, tag: &str, options: &str) -> String {
        format!("{tag}={}{options}", self.path().display())
    }
}

/// Bytes in which no two sectors are alike, nor like those of another seed.
pub fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![seed; len];
    for (number, sector) in bytes.chunks_exact_mut(512).enumerate() {
        sector[..8].copy_from_slice(&number.to_le_bytes());
    }
    bytes
}

/// How many bytes of storage a file takes.
pub fn allocated(path: &Path) -> usize {
    (fs::metadata(path).unwrap().blocks() * 512).try_into().unwrap()
}

/// A VM with BusyBox and fio on a read-only disk.
pub fn vm() -> Vm {
    let root = format!("{},ro", cached("root/ext4").display());
    Vm::with_kernel(&kernel::vmlinux()).flag("--rootfs", root)
}

/// Mounts the share `tag` on `/tmp/TAG`.
#[track_caller]
pub fn mount(guest: &mut Guest, tag: &str, options: &str) {
    guest.run(&format!("mkdir /tmp/{tag} && mount -t virtiofs -o {options} {tag} /tmp/{tag}"));
}

/// The root's source, its type and each of its options.
pub fn root_mount(guest: &mut Guest) -> Vec<String> {
    let line = guest.run(r#"awk '$2 == "/" { print $1, $3, $4 }' /proc/mounts"#);
    line.split([' ', ',']).map(String::from).collect()
}

/// Ends a guest, which must have had nothing to complain of.
#[track_caller]
pub fn power_off(guest: Guest) {
    let output = guest.end_with("poweroff").assert("poweroff", 0).output;
    assert_eq!(output.stderr, "");
    assert!(!output.stdout.contains("turnstile-init:"), "{}", output.stdout);
}

/// What was counted while the guest ran one line of shell.
pub struct Cost(pub Stats);

impl Cost {
    #[track_caller]
    pub fn of(guest: &mut Guest, line: &str) -> Self {
        let socket = Socket::of(&guest.process);
        let before = socket.stats();
        guest.run(line);
        Self(socket.stats().since(&before))
    }

    pub fn requests(&self, tag: &str, operation: &str) -> u64 {
        let share = self.0.shares.iter().find(|share| share.tag == tag).unwrap();
        share.operations.as_ref().unwrap().get(operation).map_or(0, |served| served.count)
    }

    pub fn violations_in(&self, region: &str) -> u64 {
        self.0.ept_violations.as_ref().unwrap().by_region[region]
    }

    /// EPT violations outside the region `mmio`, whose accesses to registers say nothing of memory.
    pub fn violations(&self) -> u64 {
        self.0.ept_violations.as_ref().unwrap().total - self.violations_in("mmio")
    }

    pub fn print(self, what: &str) -> Self {
        let operations = self.0.shares.iter().flat_map(|share| share.operations.iter().flatten());
        let served = operations.filter(|(_, served)| served.count > 0);
        let requests: Vec<_> = served.map(|(name, served)| (name, served.count)).collect();
        let regions = &self.0.ept_violations.as_ref().unwrap().by_region;
        println!("{what}: EPT violations {regions:?}, requests {requests:?}");
        self
    }
}
