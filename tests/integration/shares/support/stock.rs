//! The two stock virtiofsd.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};

use turnstile_lab::Process;

use super::Dir;
use crate::guests::cached;

/// A server that waits for one VM.
pub struct Stock {
    _process: Process,
    home: Dir,
}

impl Stock {
    /// The distribution's, which up to Debian 12 is QEMU's, written in C.
    pub fn packaged(dir: &Dir) -> Self {
        Self::serve(Path::new("/usr/lib/qemu/virtiofsd"), dir)
    }

    /// The `virtiofsd` crate.
    pub fn rust(dir: &Dir) -> Self {
        Self::serve(&cached("virtiofsd/bin/virtiofsd"), dir)
    }

    fn serve(program: &Path, dir: &Dir) -> Self {
        let home = Dir::new();
        let mut command = Command::new(program);
        command.args(["--fd=0", "-o", &format!("source={},xattr", dir.path().display())]);
        let listener = OwnedFd::from(UnixListener::bind(home.join("socket")).unwrap());
        Self { _process: Process::spawn_with(&mut command, listener, Stdio::null()), home }
    }

    /// The value of an `--fs` flag.
    pub fn fs(&self, tag: &str) -> String {
        format!("{tag}={}", self.home.join("socket").display())
    }
}
