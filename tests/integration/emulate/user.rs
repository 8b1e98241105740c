//! Runs a program without privileges, even when the tests have them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;
use tempfile::TempDir;
use turnstile_lab::Process;

const NOBODY: u32 = 65534;

/// A user who is not root, with a home that holds copies of a program and of the kernel cache.
pub struct OrdinaryUser {
    home: TempDir,
}

impl OrdinaryUser {
    /// Makes the copies, since another user may not reach the originals.
    pub fn with_program(program: impl AsRef<Path>) -> Self {
        let home = tempfile::tempdir().expect("create a directory");
        fs::set_permissions(&home, Permissions::from_mode(0o777)).expect("open up the directory");
        fs::copy(program, home.path().join("program")).expect("copy the program");
        let cache = turnstile_initramfs::cache_dir().expect("find the cache");
        let mut copy = Command::new("cp");
        copy.args(["-R", "--no-preserve=mode"]).arg(cache.join("distribution")).arg(home.path());
        Process::run(&mut copy).assert_code(0);
        Self { home }
    }

    /// The program's working directory, in which it can write.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Makes a directory in the home that belongs to this user.
    pub fn make_dir(&self, name: &str) -> PathBuf {
        let dir = self.home().join(name);
        fs::create_dir(&dir).expect("create a directory");
        if geteuid().is_root() {
            chown(&dir, Some(NOBODY), Some(NOBODY)).expect("give the directory away");
        }
        dir
    }

    /// A command that runs the program as this user.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.home().join("program"));
        command.current_dir(self.home()).env("TURNSTILE_CACHE", self.home());
        command.env("TMPDIR", self.home());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}
