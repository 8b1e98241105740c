//! Each layer denies something that works without it.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::process::Command;
use std::{env, fs, io, thread};

use rustix::thread::{CapabilitySet, capabilities};
use turnstile_sys::sandbox::{Access, Policy, Role, Sandbox, report_violations};

const VIOLATE: &str = "TURNSTILE_TEST_VIOLATION";

fn inside<T: Send>(sandbox: &Sandbox, role: Role, work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("vcpu7".into());
        let thread = builder.spawn_scoped(scope, || sandbox.enter(role).map(|()| work()).unwrap());
        thread.unwrap().join().unwrap()
    })
}

#[test]
fn only_the_listed_paths_can_be_used_and_only_as_listed() {
    let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let files = dirs.each_ref().map(|dir| dir.path().join("file"));
    for file in &files {
        fs::write(file, "mine").unwrap();
    }
    let paths = [(dirs[0].path().into(), Access::Read), (dirs[1].path().into(), Access::Remove)];
    let sandbox = Sandbox::new(None, &paths).unwrap();
    assert!(sandbox.restricts_paths(), "this kernel has no Landlock");
    let outcomes = inside(&sandbox, Role::Frontend, || {
        files.each_ref().map(|it| {
            [fs::read(it).is_ok(), fs::write(it, "").is_ok(), fs::remove_file(it).is_ok()]
        })
    });
    assert_eq!(outcomes, [[true, false, false], [false, false, true], [false; 3]]);
    assert_eq!(fs::read(&files[2]).unwrap(), b"mine");
}

#[test]
fn no_capability_is_left() {
    let held =
        inside(&Sandbox::new(None, &[]).unwrap(), Role::Frontend, || capabilities(None).unwrap());
    assert_eq!(held.permitted | held.effective, CapabilitySet::empty());
}

#[test]
fn a_ring_cannot_be_made_but_a_thread_can() {
    let sandbox = Sandbox::new(Some(Policy::default()), &[]).unwrap();
    let errno = inside(&sandbox, Role::Frontend, || {
        // SAFETY: with no parameters, the call could only fail.
        let make = || unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, 0) };
        thread::spawn(move || (make(), io::Error::last_os_error().raw_os_error()).1).join().unwrap()
    });
    assert_eq!(errno, Some(libc::ENOSYS));
}

#[test]
fn a_violation_names_the_call_and_the_thread() {
    if let Ok(kind) = env::var(VIOLATE) {
        report_violations(99).unwrap();
        // SAFETY: neither call has a pointer, or a descriptor that is open.
        let violate = || unsafe {
            if kind == "call" { libc::fsync(-1) } else { libc::ioctl(-1, libc::TIOCSTI, 0) }
        };
        inside(&Sandbox::new(Some(Policy::default()), &[]).unwrap(), Role::Vcpu, violate);
        return;
    }
    for (kind, words) in [("call", "74, fsync("), ("request", "16, ioctl(")] {
        let mut copy = Command::new(env::current_exe().unwrap());
        let output = copy.arg("a_violation").env(VIOLATE, kind).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            said.contains(&format!("the thread vcpu7 made the forbidden system call {words}")),
            "{said}"
        );
        assert_eq!(output.status.code(), Some(99));
    }
}
