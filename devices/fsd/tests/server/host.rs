//! Runs `turnstile-fsd` as a program, on a host that may give it less.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::guest::Guest;
use crate::site::{Site, eventually};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_turnstile-fsd");
const USER: u32 = 4321;

/// How the host treats the server.
#[derive(Clone, Copy, Default)]
pub struct Host {
    pub ordinary_user: bool,
    pub forbidden: &'static [i64],
}

impl Host {
    pub fn start(self, site: &Site, flags: &[&str]) -> (Child, UnixStream) {
        // Another user may have no way to the build directory.
        let program = File::open(PROGRAM).unwrap();
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        let socket = site.outside().join("socket");
        command.arg("--socket").arg(&socket).arg("--dir").arg(site.share()).args(flags);
        if self.ordinary_user && rustix::process::geteuid().is_root() {
            for path in [site.outside(), &site.share(), &site.path("file")] {
                chown(path, Some(USER), Some(USER)).unwrap();
            }
            command.uid(USER).gid(USER);
        }
        let filter = self.filter();
        // SAFETY: installing a finished filter takes only system calls.
        unsafe {
            command.pre_exec(move || {
                seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())
            });
        }
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        (child, eventually("it listens", || UnixStream::connect(&socket).ok()))
    }

    pub fn with_guest(self, flags: &[&str], test: impl FnOnce(&Site, &mut Guest)) {
        let site = Site::new();
        self.run(&site, flags, |guest| test(&site, guest));
    }

    /// Serves `site` for as long as `test` takes.
    pub fn run(self, site: &Site, flags: &[&str], test: impl FnOnce(&mut Guest)) {
        let (child, stream) = self.start(site, flags);
        test(&mut Guest::new(stream));
        assert_eq!(end(child), (Some(0), String::new()));
        assert!(!site.outside().join("socket").exists());
    }

    fn filter(self) -> BpfProgram {
        let rules = self.forbidden.iter().map(|&call| (call, vec![])).collect();
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let arch = std::env::consts::ARCH.try_into().unwrap();
        SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch).unwrap().try_into().unwrap()
    }
}

pub fn end(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}
