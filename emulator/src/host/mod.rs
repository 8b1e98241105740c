//! The emulated host as a copy of this machine: the same files, with root and a working KVM.

mod devices;
mod export;
mod inside;
mod modules;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use crate::{Confinement, Disk, Emulator, Installation, find_program, supervisor};
use export::export;

pub use devices::{Devices, TestDevice, virtual_functions};
pub use modules::{load_modules, load_pod_network_modules};

/// The [`HostJob`] on the emulated host. If it is there, the executable's task is to carry it out.
const HOST_JOB: &str = "/emulator/host-job";
const ROOT_TAG: &str = "root";
const MODULES: [&str; 5] = ["overlay", "crc32c_generic", "ext4", "loop", "tun"];
/// The scratch disk is sparse, so it takes only as much of this machine's disk as is written.
const SCRATCH_BYTES: u64 = 32 << 30;

/// An emulated host that sees this machine's files. What it writes is lost with it.
#[derive(Clone, Debug)]
pub struct Host {
    /// The number of processors.
    pub cpus: u32,
    /// The memory that is free for the command.
    pub memory_bytes: u64,
    /// Directories in which writes do reach this machine.
    pub writable: Vec<PathBuf>,
    /// The devices that it can pass through to guests.
    pub devices: Devices,
    /// Whether its clock advances one nanosecond for each instruction, instead of in real time.
    pub instruction_clock: bool,
    /// Whether its kernel has SELinux, with no policy yet, in place of AppArmor.
    pub selinux: bool,
    /// Whether it boots the kernel of `resources/kernels/build --host`, which has iommufd.
    pub iommufd: bool,
}

/// What the executable does once it is inside. Paths are `OsString`s, since those need not be UTF-8.
#[derive(Serialize, Deserialize)]
struct HostJob {
    served_by_root: bool,
    scratch_disk: OsString,
    writable: Vec<OsString>,
    devices: Devices,
    working_dir: OsString,
    command: Vec<OsString>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            cpus: 1,
            memory_bytes: 8 << 30,
            writable: Vec::new(),
            devices: Devices::default(),
            instruction_clock: false,
            selinux: false,
            iommufd: false,
        }
    }
}

impl Host {
    /// The status that says that the emulated host failed, and not its command.
    pub const FAILURE: u8 = 125;

    /// Runs `command` as root, in this working directory and environment, and returns its status
    /// as a shell would. The executable must call [`serve_if_inside`] first.
    pub fn run(&self, command: Vec<OsString>, stdin: impl AsFd + Send + 'static) -> io::Result<u8> {
        let installation = if self.iommufd {
            Installation::find_with_iommufd()?
        } else {
            Installation::find().map_err(io::Error::other)?
        };
        let mut emulator =
            Emulator::new(installation, Confinement::Full, self.cpus, self.memory_bytes);
        emulator.modules(&MODULES);
        // QEMU translates a program again for each address at which it is loaded.
        emulator.kernel_parameter("norandmaps");
        if self.instruction_clock {
            emulator.qemu_args(["-icount", "shift=0"]);
            emulator.kernel_parameter("tsc_early_khz=1000000");
            emulator.kernel_parameter(crate::INSTRUCTION_CLOCK_MARK);
        }
        if self.selinux {
            emulator.kernel_parameter("security=selinux");
        }
        // The devices come first, since the IOMMU must precede every PCI device.
        self.devices.attach(&mut emulator)?;

        // The servers print errors whenever QEMU goes, so their log is shown only after a failure.
        let mut log = tempfile::tempfile().context("create a log")?;
        let mut servers = vec![export(&mut emulator, ROOT_TAG, Path::new("/"), &log)?];
        let mut writable = Vec::new();
        for (index, dir) in self.writable.iter().enumerate() {
            let dir = dir.canonicalize().context(format!("share {}", dir.display()))?;
            servers.push(export(&mut emulator, &writable_tag(index), &dir, &log)?);
            writable.push(dir.into());
        }

        let scratch_disk = emulator.disk(Disk::new(scratch_image()?)?.ignore_flushes()).into();
        let job = HostJob {
            served_by_root: rustix::process::geteuid().is_root(),
            scratch_disk,
            writable,
            devices: self.devices,
            working_dir: env::current_dir()?.into(),
            command,
        };
        emulator.input_file(HOST_JOB, serde_json::to_vec(&job)?).envs(env::vars_os()).stdin(stdin);

        let status = emulator.run().map_err(|error| {
            let server_log =
                log.rewind().and_then(|()| io::read_to_string(&log)).unwrap_or_default();
            io::Error::other(format!("{error}\n{server_log}").trim_end().to_owned())
        })?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(Self::FAILURE))
    }
}

/// Returns at once, unless this process is the supervisor of an emulated host, or was started by
/// [`Host::run`]. An executable that emulates a host must call this before anything else.
#[expect(clippy::exit, reason = "in these two roles the executable's own `main` must not run")]
pub fn serve_if_inside() {
    supervisor::supervise_if_first_process();
    if supervisor::is_supervised_program() && Path::new(HOST_JOB).exists() {
        let status = inside::enter(Path::new(HOST_JOB)).unwrap_or_else(|error| {
            eprintln!("emulated host: {error}");
            Host::FAILURE
        });
        process::exit(status.into());
    }
}

fn writable_tag(index: usize) -> String {
    format!("writable{index}")
}

/// An empty ext4 file system in a file that has no name.
fn scratch_image() -> io::Result<File> {
    let mkfs = find_program("mkfs.ext4", &["/usr/sbin", "/sbin"])
        .ok_or_else(|| io::Error::other("mkfs.ext4 is missing; it is in the package e2fsprogs"))?;
    let image = tempfile::tempfile().context("create the scratch disk")?;
    image.set_len(SCRATCH_BYTES)?;
    let output = Command::new(mkfs)
        .args(["-q", "-F", "-m", "0", "-E", "lazy_itable_init,lazy_journal_init,nodiscard"])
        .arg("/proc/self/fd/0")
        .stdin(image.try_clone()?)
        .output()?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("cannot format the scratch disk: {stderr}")));
    }
    Ok(image)
}
