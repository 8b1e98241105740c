//! The root file system of every sandbox: the host's own programs, with their libraries.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::program::{Program, output_of};

const WORKLOADS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workloads"));
const DIRECTORIES: [&str; 10] =
    ["bin", "dev", "etc", "host", "inputs", "mnt", "proc", "run", "sys", "tmp"];

/// As a tree, and once it is packed as an ext4 image.
pub struct Root(PathBuf);

impl Root {
    /// One that was made before.
    pub fn at(dir: PathBuf) -> Self {
        Self(dir)
    }

    /// With BusyBox, the workloads and `programs`.
    pub fn gather(dir: PathBuf, programs: &[Program]) -> Result<Self> {
        let root = Self(dir);
        DIRECTORIES.iter().try_for_each(|it| fs::create_dir_all(root.tree().join(it)))?;
        fs::write(root.tree().join("etc/passwd"), "root:x:0:0::/:/bin/sh\n")?;
        root.add_executable("workloads", WORKLOADS)?;
        for program in programs.iter().chain([&Program::BUSYBOX]) {
            root.add_program(*program).with_context(|| format!("cannot copy {}", program.name))?;
        }
        for applet in output_of(Program::BUSYBOX.command()?.arg("--list"))?.lines() {
            // PID 1 would start an init.
            if applet != "init" && !root.bin(applet).exists() {
                symlink("busybox", root.bin(applet))?;
            }
        }
        Ok(root)
    }

    pub fn tree(&self) -> PathBuf {
        self.0.join("tree")
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("root.ext4")
    }

    pub fn bin(&self, name: &str) -> PathBuf {
        self.tree().join("bin").join(name)
    }

    /// A sandbox has this directory at `$INPUTS`.
    pub fn inputs(&self) -> PathBuf {
        self.tree().join("inputs")
    }

    pub fn add_executable(&self, name: &str, bytes: &[u8]) -> Result<()> {
        fs::write(self.bin(name), bytes)?;
        Ok(fs::set_permissions(self.bin(name), Permissions::from_mode(0o755))?)
    }

    pub fn pack(&self, mib: u64) -> Result<()> {
        make_image(&self.tree(), &self.image(), mib, &["-O", "^has_journal"])
    }

    fn add_program(&self, program: Program) -> Result<()> {
        let path = program.path()?;
        fs::copy(&path, self.bin(program.name))?;
        // It fails for a static one.
        let libraries = output_of(Command::new("ldd").arg(path)).unwrap_or_default();
        for library in libraries.split_whitespace().filter_map(|it| it.strip_prefix('/')) {
            let copy = self.tree().join(library);
            if let Some(dir) = copy.parent().filter(|_| !copy.exists()) {
                fs::create_dir_all(dir)?;
                fs::copy(Path::new("/").join(library), &copy)?;
            }
        }
        Ok(())
    }
}

/// An ext4 file system that holds `tree`. What it does not use takes no room.
pub fn make_image(tree: &Path, image: &Path, mib: u64, flags: &[&str]) -> Result<()> {
    File::create(image)?.set_len(mib << 20)?;
    let mut mke2fs = Program::MKE2FS.command()?;
    mke2fs.args(["-q", "-t", "ext4", "-b", "4096", "-m", "0"]).args(flags);
    output_of(mke2fs.arg("-d").args([tree, image])).map(drop)
}
