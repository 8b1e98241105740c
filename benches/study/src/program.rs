//! Programs of the host's.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// One that a study needs.
#[derive(Clone, Copy, PartialEq)]
pub struct Program {
    pub name: &'static str,
    /// Debian's.
    pub package: &'static str,
}

impl Program {
    pub const BUSYBOX: Self = Self::new("busybox", "busybox");
    pub const FFMPEG: Self = Self::new("ffmpeg", "ffmpeg");
    pub const FINCORE: Self = Self::new("fincore", "util-linux-extra");
    pub const FIO: Self = Self::new("fio", "fio");
    pub const IP: Self = Self::new("ip", "iproute2");
    pub const IPERF3: Self = Self::new("iperf3", "iperf3");
    pub const MARIADB: Self = Self::new("mariadbd", "mariadb-server-core");
    pub const MEMCACHED: Self = Self::new("memcached", "memcached");
    pub const MKE2FS: Self = Self::new("mke2fs", "e2fsprogs");
    pub const SYSBENCH: Self = Self::new("sysbench", "sysbench");

    const fn new(name: &'static str, package: &'static str) -> Self {
        Self { name, package }
    }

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

pub fn find(program: &str) -> Result<PathBuf> {
    turnstile_emulator::find_program(program, &["/usr/sbin", "/sbin"])
        .with_context(|| format!("{program} is not installed"))
}

pub fn version_of(program: &Path) -> Result<String> {
    first_line(Command::new(program).arg("--version"))
}

fn first_line(command: &mut Command) -> Result<String> {
    Ok(output_of(command)?.lines().next().unwrap_or_default().trim().into())
}

/// For a command that is soon done, and must succeed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
