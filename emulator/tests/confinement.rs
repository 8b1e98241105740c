//! The real QEMU is told to reach for what it was not given, and cannot.
//!
//! Each run ends while QEMU starts, so no emulated host boots.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use turnstile_emulator::{Confinement, Emulator, Installation};

/// QEMU creates devices last, so it reports this one only if all else has worked.
const LAST_STEP: &str = "no-such-device";

fn error_of(confinement: Confinement, args: [&str; 2]) -> String {
    let mut emulator = Emulator::new(Installation::find().unwrap(), confinement, 1, 0);
    emulator.qemu_args(args).qemu_args(["-device", LAST_STEP]);
    emulator.run().unwrap_err().to_string()
}

#[test]
fn what_qemu_needs_to_start_is_allowed() {
    let said = error_of(Confinement::Full, ["-name", "harmless"]);
    assert!(said.contains(LAST_STEP), "{said}");
}

#[test]
fn files_can_be_neither_read_nor_made() {
    let dir = tempfile::tempdir().unwrap();
    let secret = dir.path().join("secret");
    let made = dir.path().join("made");
    fs::write(&secret, "key").unwrap();
    let read = ["-object", &format!("secret,id=it,file={}", secret.display())];
    let make = ["-chardev", &format!("file,id=it,path={}", made.display())];

    for args in [read, make] {
        let said = error_of(Confinement::WithoutSeccomp, args);
        assert!(said.contains("Permission denied"), "{said}");
    }
    let said = error_of(Confinement::Full, read);
    assert!(said.contains("Permission denied"), "{said}");
    let said = error_of(Confinement::Full, make);
    assert!(said.contains("Function not implemented"), "{said}");
    assert!(!made.exists());
    for args in [read, make] {
        let said = error_of(Confinement::None, args);
        assert!(said.contains(LAST_STEP), "{said}");
    }
    assert!(made.exists());
}

#[test]
fn no_socket_can_be_reached() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let unix = UnixListener::bind(&path).unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    unix.set_nonblocking(true).unwrap();
    tcp.set_nonblocking(true).unwrap();
    let to_unix = format!("socket,id=it,path={}", path.display());
    let to_tcp = format!("socket,id=it,host=127.0.0.1,port={}", tcp.local_addr().unwrap().port());

    for socket in [&to_unix, &to_tcp] {
        let said = error_of(Confinement::Full, ["-chardev", socket]);
        assert!(said.contains("Function not implemented"), "{said}");
    }
    assert_eq!(unix.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    for socket in [&to_unix, &to_tcp] {
        error_of(Confinement::None, ["-chardev", socket]);
    }
    assert!(unix.accept().is_ok() && tcp.accept().is_ok());
}
