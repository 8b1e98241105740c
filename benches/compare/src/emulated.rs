//! Runs this program again on the emulated host, whose clock counts instructions.
//!
//! While that host waits for a file of this machine, its clock follows real time. So the run has a
//! root of its own in that host's memory, from which no other file can be reached.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::mount::{MountFlags, mount, mount_bind_recursive, mount_move};
use tempfile::TempDir;
use turnstile_emulator::{Host, load_modules};
use turnstile_harness::program::{Program, copy_into, install, mount_new_ext4, output_of};
use turnstile_harness::vmm::Vmm;

use crate::contender::{Contender, Group, Runtime};
use crate::contenders::Contenders;
use crate::guest_files;
use crate::linux::Linux;

/// The root, as one file that crosses quickly.
const ROOT_ARCHIVE: &str = "root.tar";
const NEW_ROOT: &str = "/run/turnstile-compare";
/// Where the ext4 file system is, within the new root.
const WORK: &str = "work";

const MEMORY_BYTES: u64 = 8 << 30;
const WORK_MIB: u64 = 2048;
const QEMU_FIRMWARE: [&str; 4] = ["qboot.rom", "pvh.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

/// Adds the programs and the kernel to `root`, which has the guests' files, and runs there.
pub fn run(
    root: &Path,
    linux: &Linux,
    contenders: &Contenders,
    writable: Option<&Path>,
) -> Result<ExitCode> {
    add_tools(root)?;
    for program in contenders.programs() {
        install(program, root, program)?;
    }
    if let Some(qemu) = contenders.present.iter().find(|it| is_qemu(it)) {
        add_firmware(&qemu.program, root)?;
    }
    copy_into(&linux.kernel, root, &linux.kernel)?;
    if let Some(modules) = &linux.modules
        && contenders.present.iter().any(|it| matches!(it.group(), Group::Linux | Group::Snapshot))
    {
        // Turnstile packs its own initramfs as part of a boot.
        add_directory(modules.dir(), root)?;
    }
    let names = fs::read_dir(root)?.map(|entry| Ok(entry?.file_name()));
    let names: Vec<_> = names.collect::<Result<_>>()?;
    output_of(busybox(&["tar", "-cf", ROOT_ARCHIVE])?.args(names).current_dir(root))?;

    let mut command = vec![env::current_exe()?.into_os_string()];
    command.extend(env::args_os().skip(1));
    command.extend(["--staged".into(), root.into()]);
    let mut host = Host { memory_bytes: MEMORY_BYTES, instruction_clock: true, ..Host::default() };
    host.writable.extend(writable.map(Into::into));
    Ok(host.run(command, File::open("/dev/null")?)?.into())
}

/// On the emulated host, moves into a copy of the root at `staged`. Returns the bench's directory.
pub fn enter(staged: &Path, contenders: &Contenders, writable: Option<&Path>) -> Result<TempDir> {
    if contenders.present.iter().any(|it| is_qemu(it) && it.group() == Group::Stream) {
        load_modules(&["vhost_net"])?;
    }
    fs::create_dir_all(NEW_ROOT)?;
    mount("tmpfs", NEW_ROOT, "tmpfs", MountFlags::empty(), c"mode=755")?;
    env::set_current_dir(NEW_ROOT)?;
    output_of(busybox(&["tar", "-xf"])?.arg(staged.join(ROOT_ARCHIVE)))?;
    for dir in ["/dev", "/proc", "/sys"].map(Path::new).into_iter().chain(writable) {
        let place = dir.strip_prefix("/")?;
        fs::create_dir_all(place)?;
        mount_bind_recursive(dir, place)?;
    }

    // Users keep their images on a real file system, and tmpfs refuses `RWF_NOWAIT`.
    mount_new_ext4("work.ext4".as_ref(), WORK.as_ref(), WORK_MIB)?;

    // This program is the one file that stays mapped from the old root.
    mlockall(MlockAllFlags::CURRENT)?;
    // After a bare `chroot` the kernel would refuse the namespaces that sandboxes need.
    mount_move(".", "/")?;
    chroot(".")?;
    fs::create_dir_all("/run")?;
    fs::create_dir_all("/tmp")?;
    fs::create_dir_all(env::temp_dir())?;

    let mut directory = tempfile::tempdir_in(Path::new("/").join(WORK))?;
    // The whole host is thrown away.
    directory.disable_cleanup(true);
    let guest_files = Path::new("/").join(guest_files::DIRECTORY);
    symlink(guest_files, directory.path().join(guest_files::DIRECTORY))?;
    Ok(directory)
}

/// Adds what the trials themselves run, in a directory that is on the `PATH`.
fn add_tools(root: &Path) -> Result<()> {
    let busybox = Program::BUSYBOX.path()?;
    install(&busybox, root, &busybox)?;
    for applet in ["sh", "rmdir", "sleep"] {
        symlink(&busybox, root.join(busybox.with_file_name(applet).strip_prefix("/")?))?;
    }
    install(&Program::IP.path()?, root, &busybox.with_file_name("ip"))?;
    // Without the cache, a program's start would begin with a search for its libraries.
    let cache = Path::new("/etc/ld.so.cache");
    if cache.exists() { copy_into(cache, root, cache) } else { Ok(()) }
}

fn add_firmware(qemu: &Path, root: &Path) -> Result<()> {
    for directory in output_of(Command::new(qemu).args(["-L", "help"]))?.lines() {
        for name in QEMU_FIRMWARE {
            let file = Path::new(directory).join(name);
            if file.exists() {
                copy_into(&file, root, &file)?;
            }
        }
    }
    Ok(())
}

fn add_directory(directory: &Path, root: &Path) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            add_directory(&path, root)?;
        } else if path.is_file() {
            copy_into(&path, root, &path)?;
        }
    }
    Ok(())
}

fn is_qemu(contender: &Contender) -> bool {
    matches!(contender.runtime, Runtime::Vm(Vmm::Qemu(_)))
}

fn busybox(arguments: &[&str]) -> Result<Command> {
    let mut command = Program::BUSYBOX.command()?;
    command.args(arguments);
    Ok(command)
}
