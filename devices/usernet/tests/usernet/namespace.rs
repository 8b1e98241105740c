//! Network namespaces that lead nowhere but to each other.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        on_thread(|| {
            unshare(UnshareFlags::NEWNET);
            sh("ip link set lo up");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        })
    }

    /// Does `work` in the namespace. A socket that it makes stays there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_thread(|| {
            self.enter();
            work()
        })
    }

    /// Moves this thread into the namespace.
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    pub fn path(&self) -> String {
        let own = turnstile_sys::descriptors::path_of(&self.0);
        own.display().to_string().replace("self", &std::process::id().to_string())
    }
}

pub fn unshare(flags: UnshareFlags) {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(flags) }.expect("namespaces take root");
}

pub fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Runs `script` in this thread's namespaces, and returns its output.
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    let packages = "iproute2, iputils-ping and busybox";
    assert!(output.status.success(), "{script}: {output:?}; the tests need {packages}");
    String::from_utf8(output.stdout).unwrap()
}
