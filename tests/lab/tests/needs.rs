//! A test binary that moves itself to the emulated host, and what it finds there.

use std::arch::{asm, is_x86_feature_detected};
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use turnstile_lab::{Process, Terminal};

turnstile_lab::needs!(EmulatedHost);

#[test]
fn the_host_has_kvm_with_nested_paging() {
    assert!(turnstile_lab::is_emulated_host());
    File::options().read(true).write(true).open("/dev/kvm").unwrap();
    assert_eq!(fs::read_to_string("/sys/module/kvm_amd/parameters/npt").unwrap(), "Y\n");
    assert!(Path::new("/sys/kernel/tracing/events/kvm/kvm_exit").is_dir());
    assert!(Path::new("/sys/kernel/debug/kvm").is_dir());
}

#[test]
fn the_processor_offers_no_cmpxchg16b_that_leaves_an_operand_in_the_flags() {
    const NO_SUCH_FLAG: u64 = 1 << 26;
    let is_flawed = || {
        let mut target = 1_u128;
        let flags: u64;
        // SAFETY: the instruction is offered, and `target` is aligned for it. The stack is restored.
        unsafe {
            asm!(
                "pushfq", "popfq", "add {flags}, {operand}", "cmpxchg16b [{target}]",
                "pushfq", "pop {flags}",
                flags = inout(reg) 0_u64 => flags,
                operand = in(reg) NO_SUCH_FLAG,
                target = in(reg) &raw mut target,
                inout("rax") 0 => _,
                inout("rdx") 0 => _,
            );
        }
        flags & NO_SUCH_FLAG != 0
    };
    assert!(!(is_x86_feature_detected!("cmpxchg16b") && is_flawed()));
}

#[test]
fn the_working_directory_and_the_environment_are_those_that_cargo_gave() {
    assert_eq!(std::env::var("CARGO_PKG_NAME").unwrap(), "turnstile-lab");
    assert_eq!(fs::read_to_string("tests/needs.rs").unwrap(), include_str!("needs.rs"));
}

#[test]
fn temporary_files_are_on_ext4() {
    let file_system = rustix::fs::fstatfs(tempfile::tempfile().unwrap()).unwrap();
    assert_eq!(file_system.f_type, libc::EXT4_SUPER_MAGIC);
}

#[test]
fn loop_devices_terminals_and_the_loopback_interface_work() {
    assert!(Path::new("/dev/loop-control").exists());
    let output = Process::spawn_on(&Terminal::open(), &mut Command::new("tty")).finish();
    assert!(output.assert_code(0).stdout.starts_with("/dev/pts/"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    TcpStream::connect(listener.local_addr().unwrap()).unwrap();
}
