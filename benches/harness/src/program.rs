//! The host's programs: where they are, and short runs of them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// A program that a measurement needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: &'static str,
    /// The Debian package that has it.
    pub package: &'static str,
}

impl Program {
    pub const BUSYBOX: Self = Self { name: "busybox", package: "busybox" };
    pub const FFMPEG: Self = Self { name: "ffmpeg", package: "ffmpeg" };
    pub const FINCORE: Self = Self { name: "fincore", package: "util-linux-extra" };
    pub const FIO: Self = Self { name: "fio", package: "fio" };
    pub const IP: Self = Self { name: "ip", package: "iproute2" };
    pub const IPERF3: Self = Self { name: "iperf3", package: "iperf3" };
    pub const MARIADB: Self = Self { name: "mariadbd", package: "mariadb-server-core" };
    pub const MEMCACHED: Self = Self { name: "memcached", package: "memcached" };
    pub const MKE2FS: Self = Self { name: "mke2fs", package: "e2fsprogs" };
    pub const QEMU_IMG: Self = Self { name: "qemu-img", package: "qemu-utils" };
    pub const SYSBENCH: Self = Self { name: "sysbench", package: "sysbench" };

    pub fn path(self) -> Result<PathBuf> {
        find(self.name).with_context(|| format!("it needs the package {}", self.package))
    }

    pub fn command(self) -> Result<Command> {
        self.path().map(Command::new)
    }

    pub fn version(self) -> Result<String> {
        match self {
            Self::FFMPEG => first_line(self.command()?.arg("-version")),
            Self::IP => first_line(self.command()?.arg("-V")),
            _ => version_of(&self.path()?),
        }
    }
}

/// Copies `program` to `place` in the root directory `tree`, and its libraries to their own paths.
pub fn install(program: &Path, tree: &Path, place: &Path) -> Result<()> {
    copy_into(program, tree, place)?;
    for library in libraries(program)? {
        copy_into(&library, tree, &library)?;
    }
    Ok(())
}

pub fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // `ldd` fails for a static program, which has no libraries.
    let listing = Command::new("ldd").arg(program).output().context("cannot run ldd")?;
    let listing = String::from_utf8(listing.stdout)?;
    Ok(listing.split_whitespace().filter(|it| it.starts_with('/')).map(PathBuf::from).collect())
}

/// Copies `file` to `place` in the root directory `tree`, unless something is there.
pub fn copy_into(file: &Path, tree: &Path, place: &Path) -> Result<()> {
    let copy = tree.join(place.strip_prefix("/").unwrap_or(place));
    if !copy.exists() {
        fs::create_dir_all(copy.with_file_name(""))?;
        fs::copy(file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    Ok(())
}

/// Looks on the `PATH`, and where only root's has programs.
pub fn find(name: &str) -> Result<PathBuf> {
    turnstile_emulator::find_program(name, &["/usr/sbin", "/sbin"])
        .with_context(|| format!("{name} is not installed"))
}

pub fn version_of(program: &Path) -> Result<String> {
    first_line(Command::new(program).arg("--version"))
}

fn first_line(command: &mut Command) -> Result<String> {
    Ok(output_of(command)?.lines().next().unwrap_or_default().trim().into())
}

/// Runs a command that is soon done and must succeed, and returns its standard output.
pub fn output_of(command: &mut Command) -> Result<String> {
    log::debug!("running {command:?}");
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Makes a sparse ext4 image that holds `tree`. `flags` are for mke2fs.
pub fn make_ext4(tree: &Path, image: &Path, mib: u64, flags: &[&str]) -> Result<()> {
    File::create(image)?.set_len(mib << 20)?;
    let mut mke2fs = Program::MKE2FS.command()?;
    mke2fs.args(["-q", "-t", "ext4", "-b", "4096", "-m", "0"]).args(flags);
    output_of(mke2fs.arg("-d").args([tree, image])).map(drop)
}

/// Makes `image` an empty ext4 file system, and mounts it on the new directory `place`.
pub fn mount_new_ext4(image: &Path, place: &Path, mib: u64) -> Result<()> {
    fs::create_dir_all(place)?;
    make_ext4(place, image, mib, &["-E", "lazy_itable_init,lazy_journal_init,nodiscard"])?;
    let mut mount = Program::BUSYBOX.command()?;
    mount.args(["mount", "-t", "ext4", "-o", "loop,noinit_itable"]);
    output_of(mount.args([image, place])).map(drop)
}
