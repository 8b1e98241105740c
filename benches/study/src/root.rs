//! The root file system of every sandbox: the host's own programs, with their libraries.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use turnstile_harness::program::{Program, install, make_ext4, output_of};

const WORKLOADS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workloads"));
const DIRECTORIES: [&str; 10] =
    ["bin", "dev", "etc", "host", "inputs", "mnt", "proc", "run", "sys", "tmp"];

/// A tree, and an ext4 image once it is packed.
pub struct Root(PathBuf);

impl Root {
    /// A root that is made elsewhere.
    pub fn at(dir: PathBuf) -> Self {
        Self(dir)
    }

    /// Makes a tree with BusyBox, the workloads and `programs`.
    pub fn gather(dir: PathBuf, programs: &[Program]) -> Result<Self> {
        let root = Self(dir);
        for name in DIRECTORIES {
            fs::create_dir_all(root.tree().join(name))?;
        }
        fs::write(root.tree().join("etc/passwd"), "root:x:0:0::/:/bin/sh\n")?;
        root.add_executable("workloads", WORKLOADS)?;
        for program in programs.iter().chain([&Program::BUSYBOX]) {
            install(&program.path()?, &root.tree(), &Path::new("bin").join(program.name))?;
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
        make_ext4(&self.tree(), &self.image(), mib, &["-O", "^has_journal"])
    }
}
