//! The root images and initramfs images of the Linux guests, which are made once for a run.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use turnstile_harness::program::{Program, install, make_ext4, output_of};
use turnstile_initramfs::Archive;

use crate::contender::Group;
use crate::experiment::{Experiment, Need};
use crate::linux::Linux;
use crate::marks::MARK_LEAF;
use crate::task::{ARCHIVE, Kind, Task};
use crate::tree;

/// Holds the other files.
pub const DIRECTORY: &str = "guest";
/// A root whose init only sets a mark.
pub const BOOT_ROOT: &str = "guest/boot.ext4";
/// A root whose init is this program.
pub const TASK_ROOT: &str = "guest/tasks.ext4";
pub const TASK_INIT: &str = "/bin/turnstile-compare";

/// A root with BusyBox, on which a command runs, as a directory and as an image. This program is on
/// it too, as the peers' agent.
pub const AGENT_TREE: &str = "guest/agent";
pub const AGENT_ROOT: &str = "guest/agent.ext4";
pub const AGENT_INITRD: &str = "guest/agent.cpio";
/// A file of that root, and its one line.
pub const GREETING_FILE: &str = "/greeting";
pub const GREETING: &str = "hello";

/// What an ext4 image needs beyond its files.
const SPARE_MIB: u64 = 8;

const ROOT_DRIVERS: [&str; 4] = ["virtio_pci", "virtio_mmio", "virtio_blk", "ext4"];

/// The initramfs that a peer is lent for [`BOOT_ROOT`]. Like Turnstile's guest, it loads the driver
/// of one transport alone.
pub fn boot_initrd(transport_driver: &str) -> String {
    format!("{DIRECTORY}/{transport_driver}.cpio")
}

/// An initramfs with the drivers for one kind of task.
pub fn task_initrd(kind: Kind) -> String {
    format!("{DIRECTORY}/{kind:?}.cpio")
}

/// Makes the files that `experiments` need, below `directory`.
pub fn make(
    linux: &Linux,
    experiments: &[Experiment],
    files: usize,
    directory: &Path,
) -> Result<()> {
    fs::create_dir_all(directory.join(DIRECTORY))?;
    if experiments.iter().any(|it| it.group == Group::Linux) {
        let image = directory.join(BOOT_ROOT);
        make_boot_root(&image).context("cannot make a root image")?;
        for driver in ["virtio_pci", "virtio_mmio"] {
            let archive =
                Archive::with_init(linux.modules.as_ref(), &[driver, "virtio_blk", "ext4"])?;
            fs::write(directory.join(boot_initrd(driver)), archive.finish())?;
        }
    }
    if experiments.iter().any(|it| it.group == Group::Snapshot && it.needs.contains(&Need::Kernel))
    {
        make_agent_root(directory).context("cannot make a root image")?;
        let drivers =
            [&ROOT_DRIVERS[..], &["vmw_vsock_virtio_transport", "virtio_balloon"]].concat();
        let archive = Archive::with_init(linux.modules.as_ref(), &drivers)?;
        fs::write(directory.join(AGENT_INITRD), archive.finish())?;
    }
    let tasks: Vec<_> = experiments.iter().filter_map(Experiment::task).collect();
    if !tasks.is_empty() {
        make_task_root(&directory.join(TASK_ROOT), &tasks, files)
            .context("cannot make a root image")?;
    }
    for kind in tasks.iter().map(|task| task.kind()).dedup() {
        let archive =
            Archive::with_init(linux.modules.as_ref(), &[&ROOT_DRIVERS, drivers(kind)].concat())?;
        fs::write(directory.join(task_initrd(kind)), archive.finish())?;
    }
    Ok(())
}

fn drivers(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Disk => &[],
        Kind::Share => &["virtiofs"],
        Kind::Mapping => &["virtiofs", "virtio_pmem", "nd_pmem"],
        Kind::Socket => &["virtio_net", "vmw_vsock_virtio_transport"],
    }
}

/// The programs are on a disk so that a guest reads only the pages that it runs. Debian's fio links
/// 80 MiB of libraries, all of which it would have to unpack from an initramfs.
fn make_task_root(image: &Path, tasks: &[Task], files: usize) -> Result<()> {
    let root = empty_root()?;
    let root = root.path();
    install(&env::current_exe()?, root, TASK_INIT.as_ref())?;
    install(&Program::BUSYBOX.path()?, root, "/bin/busybox".as_ref())?;
    symlink("busybox", root.join("bin/sh"))?;
    if tasks.iter().any(|task| task.kind() == Kind::Disk) {
        install(&Program::FIO.path()?, root, "/bin/fio".as_ref())?;
    }
    if tasks.contains(&Task::Unpack) {
        let source = tempfile::tempdir()?;
        tree::make(source.path(), files)?;
        let mut tar = Program::BUSYBOX.command()?;
        output_of(tar.args(["tar", "-cf"]).arg(root.join(ARCHIVE)).arg(".").current_dir(&source))?;
    }
    let mib = (bytes_below(root)? >> 20) + SPARE_MIB;
    make_ext4(root, image, mib, &["-O", "^has_journal", "-N", "1024"])
}

fn make_agent_root(directory: &Path) -> Result<()> {
    let root = &directory.join(AGENT_TREE);
    for name in ["dev", "proc", "run", "sys", "tmp"] {
        fs::create_dir_all(root.join(name))?;
    }
    install(&env::current_exe()?, root, TASK_INIT.as_ref())?;
    install(&Program::BUSYBOX.path()?, root, "/bin/busybox".as_ref())?;
    for applet in ["cat", "dd", "head", "sh"] {
        symlink("busybox", root.join("bin").join(applet))?;
    }
    fs::write(root.join(GREETING_FILE.trim_start_matches('/')), format!("{GREETING}\n"))?;
    let mib = (bytes_below(root)? >> 20) + SPARE_MIB;
    make_ext4(root, &directory.join(AGENT_ROOT), mib, &["-O", "^has_journal", "-N", "1024"])
}

fn bytes_below(path: &Path) -> Result<u64> {
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_dir() {
        return Ok(metadata.len());
    }
    fs::read_dir(path)?.map(|entry| bytes_below(&entry?.path())).sum()
}

fn make_boot_root(image: &Path) -> Result<()> {
    let root = empty_root()?;
    let init = root.path().join("sbin/init");
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o755)
        .open(init)?
        .write_all(&marking_init())?;
    make_ext4(root.path(), image, SPARE_MIB, &["-E", "lazy_itable_init=0"])
}

fn empty_root() -> Result<tempfile::TempDir> {
    let root = tempfile::tempdir()?;
    for name in ["dev", "mnt", "proc", "sbin", "sys", "tmp"] {
        fs::create_dir(root.path().join(name))?;
    }
    Ok(root)
}

/// A static program of one segment, which sets the mark and then sleeps.
fn marking_init() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const FILE_HEADER: u16 = 64;
    const PROGRAM_HEADER: u16 = 56;
    let [a, b, c, d] = MARK_LEAF.to_le_bytes();
    let code = [
        &[0xb8, a, b, c, d][..], // mov eax, MARK_LEAF
        &[0x0f, 0xa2],           // cpuid
        &[0xb8, 34, 0, 0, 0],    // again: mov eax, SYS_pause
        &[0x0f, 0x05],           // syscall
        &[0xeb, 0xf7],           // jmp again
    ]
    .concat();
    let headers = u64::from(FILE_HEADER + PROGRAM_HEADER);
    let size = headers + code.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [libc::ET_EXEC, libc::EM_X86_64].map(u16::to_le_bytes).as_flattened(),
        &libc::EV_CURRENT.to_le_bytes(),
        // The entry point, the program header, no sections and no flags.
        [BASE + headers, FILE_HEADER.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, FILE_HEADER, PROGRAM_HEADER, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        [libc::PT_LOAD, libc::PF_R | libc::PF_X].map(u32::to_le_bytes).as_flattened(),
        // The whole file, at `BASE`.
        [0, BASE, BASE, size, size, 0x1000].map(u64::to_le_bytes).as_flattened(),
        &code,
    ]
    .concat()
}
