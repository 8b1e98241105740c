//! What the tests with the bare-metal guest share.

#![allow(dead_code, unused_imports, reason = "each of the two test binaries uses a part")]

mod outcome;
mod process;
mod socket;
mod user;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Advice, fadvise};
use serde_json::Value;
use tempfile::TempDir;
use turnstile_bare::step::{End, Ending, Request};
use turnstile_bare::{Step, command_line};
use turnstile_lab::{Process, is_emulated_host};

pub use outcome::{Console, assert_refused, read_of};
pub use process::{
    fail_system_calls, kill_at_system_call, memory_kib, threads_named, wait_until_at_rest,
};
pub use socket::{Socket, socket_path};
pub use user::User;

pub const TRANSPORTS: [&str; 2] = ["pci", "mmio"];
pub const ENGINES: [&str; 2] = ["auto", "threads"];

/// The image that every [`Scratch`] starts with. It holds the guest's pattern.
pub const DISK: &str = "disk.img";
pub const DISK_BYTES: usize = 4 << 20;
pub const DISK_SECTORS: u64 = DISK_BYTES as u64 / 512;

pub const KERNEL: &str = "kernel";
const STATS: &str = "stats.json";

/// The working directory of one test's VMs.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        // Direct I/O and cold reads need a real file system, which /tmp often is not.
        let parent = if is_emulated_host() {
            std::env::temp_dir()
        } else {
            env!("CARGO_TARGET_TMPDIR").into()
        };
        let scratch = Self(TempDir::new_in(parent).expect("create a directory"));
        scratch.write(KERNEL, turnstile_bare::ELF);
        turnstile_bare::disk::create(&scratch.path(DISK), DISK_BYTES as u64 >> 20)
            .expect("create the image");
        scratch
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect("write a file");
    }

    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).expect("read a file")
    }

    /// Creates the file if need be. What is added is a hole.
    pub fn resize(&self, name: &str, bytes: u64) {
        let file = File::options().create(true).append(true).open(self.path(name));
        file.and_then(|file| file.set_len(bytes)).expect("resize a file");
    }

    /// Makes the next reads of [`DISK`] block.
    pub fn evict_disk(&self) {
        let file = File::open(self.path(DISK)).expect("open the image");
        file.sync_all().expect("sync the image");
        fadvise(&file, 0, None, Advice::DontNeed).expect("evict the image");
    }

    /// The command, with no flags.
    pub fn turnstile(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
        command.current_dir(self.0.path());
        command
    }

    /// A VM without disks that takes these steps and resets, and leaves [`Self::stats`].
    pub fn vm(&self, steps: &[Step]) -> Command {
        let mut command = self.turnstile();
        command.args(["--kernel", KERNEL, "--stats-json", STATS]);
        command.args(["--cmdline", &command_line(steps)]);
        command
    }

    /// The same with one `--disk`.
    pub fn vm_with(&self, disk: impl AsRef<OsStr>, steps: &[Step]) -> Command {
        let mut command = self.vm(steps);
        command.arg("--disk").arg(disk);
        command
    }

    /// The same with a device of every kind that takes no root.
    pub fn crowded_vm(&self, steps: &[Step]) -> Command {
        self.resize("pmem.img", 2 << 20);
        fs::create_dir(self.path("shared")).expect("create a directory");
        let mut command = self.vm_with("disk.img,direct", steps);
        command.args(["--rng", "--vsock", "vsock", "--pmem", "pmem.img"]);
        command.args(["--share", "tag=shared,dax,window=2M"]);
        command
    }

    /// The `--stats-json` of the last VM.
    pub fn stats(&self) -> Value {
        serde_json::from_slice(&self.read(STATS)).expect("the statistics are JSON")
    }

    /// The same as the library's type.
    pub fn typed_stats(&self) -> turnstile::Stats {
        serde_json::from_value(self.stats()).expect("the statistics are the library's")
    }

    /// One of the counters of the last VM's first disk.
    pub fn disk_counter(&self, name: &str) -> u64 {
        self.stats()["devices"][0][name].as_u64().expect("the disk has that counter")
    }
}

/// Runs a VM that must end well.
#[track_caller]
pub fn run(command: &mut Command) -> Console {
    Process::run(command).assert_code(0).into()
}

/// Starts a VM, and returns once its guest has reached [`Step::Wait`] or [`Step::Echo`].
#[track_caller]
pub fn start_until_waiting(command: &mut Command) -> Process {
    let mut vm = Process::spawn(command);
    vm.wait_for("waiting\n");
    vm
}

/// Lets a waiting guest go on to its end, which must be a good one.
#[track_caller]
pub fn resume(mut vm: Process) -> Console {
    vm.send("\n");
    vm.finish().assert_code(0).into()
}

pub fn read(sector: u64, bytes: u32) -> Step {
    Step::Request(Request::read(sector, bytes))
}

pub fn write(sector: u64, bytes: u32, fill: u8) -> Step {
    Step::Request(Request::write(sector, bytes, fill))
}

pub fn flush() -> Step {
    Step::Request(Request::flush())
}

/// A request of any other type.
pub fn request(kind: u32, sector: u64, bytes: u32) -> Step {
    Step::Request(Request { kind, sector, bytes, ..Request::default() })
}

pub fn end(by: Ending) -> Step {
    Step::End(End { by })
}
