//! A user without privileges, on a network with no way out. Making one takes root.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;
use turnstile_image::testing::LayerBuilder;
use turnstile_lab::{Output, Process};

pub const NOBODY: u32 = 65534;

/// The program and the kernel, which are mounted in the home since the user may not reach the originals.
const MOUNTED: [&str; 2] = ["turnstile", "cache/distribution"];

/// Dropping this stops the VMs that are left.
pub struct User {
    home: TempDir,
    pub env: Vec<(&'static str, PathBuf)>,
}

impl User {
    /// Moves this thread to a network namespace and a mount namespace of its own.
    pub fn new() -> Self {
        // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.expect("be root");
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        ip("link set lo up");

        let user = Self { home: tempfile::tempdir().unwrap(), env: Vec::new() };
        fs::set_permissions(&user.home, Permissions::from_mode(0o755)).unwrap();
        for dir in ["", "cache", "cache/distribution", "work"] {
            fs::create_dir_all(user.path(dir)).unwrap();
            chown(user.path(dir), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        File::create(user.path("turnstile")).unwrap();
        let originals = [env!("CARGO_BIN_EXE_turnstile").into(), cached("distribution")];
        for (original, name) in originals.iter().zip(MOUNTED) {
            mount_bind(original, user.path(name)).unwrap();
        }
        user
    }

    /// A path in the home, whose `work` is the working directory.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    /// `turnstile` with the words of `flags`, and then `words` as they are.
    pub fn command(&self, flags: &str, words: &[&str]) -> Command {
        let mut command = Command::new(self.path("turnstile"));
        command.args(flags.split_whitespace()).args(words).current_dir(self.path("work"));
        command.env("HOME", self.path("")).env("TURNSTILE_CACHE", self.path("cache"));
        command.env("TMPDIR", self.path("")).env_remove("XDG_RUNTIME_DIR");
        command.envs(self.env.iter().cloned()).uid(NOBODY).gid(NOBODY);
        command
    }

    #[track_caller]
    pub fn run(&self, flags: &str, words: &[&str]) -> Output {
        Process::run(&mut self.command(flags, words))
    }

    /// The output of a run that must succeed.
    #[track_caller]
    pub fn output(&self, flags: &str, words: &[&str]) -> String {
        self.run(flags, words).assert_code(0).stdout
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let ids = self.run("ps --quiet", &[]).stdout;
        let mine = |id: &&str| id.starts_with(&id_prefix());
        let ids: Vec<_> = ids.lines().filter(mine).collect();
        if !ids.is_empty() {
            self.run("stop --timeout 0", &ids);
        }
        for name in MOUNTED {
            unmount(self.path(name), UnmountFlags::DETACH).unwrap();
        }
    }
}

fn id_prefix() -> String {
    format!("t{}-", rustix::thread::gettid().as_raw_nonzero())
}

/// An ID that no other test has.
pub fn id(name: &str) -> String {
    id_prefix() + name
}

pub fn ip(words: &str) {
    let ip = turnstile_harness::program::Program::IP.path().unwrap();
    Process::run(Command::new(ip).args(words.split(' '))).assert_code(0);
}

pub fn cached(name: &str) -> PathBuf {
    turnstile_initramfs::cache_dir().unwrap().join(name)
}

/// A layer with a static BusyBox, whose shell runs all of its programs.
pub fn busybox() -> LayerBuilder {
    let layer = LayerBuilder::new().host_path("bin/busybox", cached("root/tree/bin/busybox"));
    layer.symlink("bin/sh", "busybox")
}
