//! Command lines for the bare-metal guest, and ways to look at a run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use turnstile_bare::Step;
use turnstile_lab::{Process, eventually};

pub const TURNSTILE: &str = env!("CARGO_BIN_EXE_turnstile");

/// A working directory that holds the bare-metal guest.
pub struct Dir(TempDir);

impl Dir {
    pub fn new() -> Self {
        // Not in /tmp, which may be a tmpfs that cannot do direct I/O.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::write(dir.path().join("bare"), turnstile_bare::ELF).unwrap();
        Self(dir)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs `steps`, leaving the choice of host to Turnstile.
    pub fn command(&self, steps: &[Step]) -> Command {
        let mut command = Command::new(TURNSTILE);
        command.current_dir(&self.0).args(["--kernel", "bare", "--memory", "64M"]);
        command.args(["--cmdline", &turnstile_bare::command_line(steps)]);
        command
    }

    /// Runs `steps` on the emulated host, with statistics for [`Self::stats`].
    pub fn emulated(&self, steps: &[Step]) -> Command {
        let mut command = self.command(steps);
        command.args(["--emulate", "always", "--stats-json", "stats.json"]);
        command
    }

    pub fn stats(&self) -> Value {
        read_json(&self.path("stats.json"))
    }
}

/// `command`, run by a shell with these redirections.
pub fn redirected(command: &Command, redirections: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec \"$@\" {redirections}"), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn linux_kernel() -> PathBuf {
    turnstile_emulator::find_kernel().unwrap().image().to_owned()
}

pub fn has_kvm() -> bool {
    File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

pub fn has_hardware_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    has_kvm() && cpuinfo.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
}

/// The QEMU that a `turnstile` has started.
pub struct Qemu {
    pub id: i32,
}

impl Qemu {
    pub fn of(turnstile: &Process) -> Self {
        let parent = format!("PPid:\t{}\n", turnstile.id());
        eventually("QEMU runs", || {
            fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
                let status = fs::read_to_string(entry.path().join("status")).ok()?;
                let id = entry.file_name().to_str()?.parse().ok()?;
                // An earlier QEMU only says its version.
                let arguments = fs::read_to_string(entry.path().join("cmdline")).ok()?;
                (status.contains(&parent) && arguments.contains("\0-accel\0"))
                    .then_some(Self { id })
            })
        })
    }

    /// An orphan stays a zombie where nothing reaps it, as in many containers.
    pub fn is_gone(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id)).unwrap_or_default();
        status.is_empty() || status.contains("State:\tZ") && status.contains("Threads:\t1\n")
    }

    /// The files and directories that it has open, apart from devices.
    pub fn open_paths(&self) -> Vec<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.id)).unwrap().flatten();
        let mut paths: Vec<_> = descriptors
            .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
            .filter(|path| path.is_absolute() && (path.is_file() || path.is_dir()))
            .collect();
        paths.sort();
        paths.dedup();
        paths
    }
}
