//! What may be given as a disk.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{CWD, Mode, mkfifoat};
use turnstile_bare::Step;
use turnstile_bare::line::Completed;

use crate::support::*;

#[test]
fn a_size_that_is_no_multiple_of_512_rounds_down_with_a_warning() {
    let scratch = Scratch::new();
    scratch.resize(DISK, 3 * 512 + 100);
    let console = run(&mut scratch.vm_with(DISK, &[read(2, 512), write(3, 512, 1)]));
    assert_eq!(console.disk().sectors, 3);
    assert_eq!(console.statuses(), [Completed::OK, Completed::IOERR]);
    assert!(console.stderr.contains("warning: --disk disk.img"), "{}", console.stderr);
    assert!(console.stderr.contains("100 bytes"), "{}", console.stderr);
    assert_eq!(scratch.read(DISK).len(), 3 * 512 + 100);
}

#[test]
fn what_is_no_image_is_refused_by_name() {
    let scratch = Scratch::new();
    scratch.write("a", "");
    fs::create_dir(scratch.path("b")).unwrap();
    mkfifoat(CWD, scratch.path("c"), Mode::RUSR | Mode::WUSR).unwrap();
    let cases = [
        ("a", "empty"),
        ("b", "directory"),
        ("c", "FIFO"),
        ("d", "No such file"),
        ("/dev/null", "character device"),
    ];
    for (name, cause) in cases {
        for (flag, options) in [("--disk", ""), ("--disk", ",ro"), ("--rootfs", "")] {
            if (flag, cause) == ("--rootfs", "directory") {
                continue;
            }
            let mut vm = scratch.vm(&[]);
            vm.args([flag, &format!("{name}{options}")]);
            assert_refused(&mut vm, &[&format!("{flag} {name}: "), cause]);
        }
    }
    assert!(!scratch.path("d").exists());
}

#[test]
fn a_foreign_format_is_refused_unless_declared_raw_and_then_never_interpreted() {
    let cases: [(&[u8], _, _); 6] = [
        (b"QFI\xfb\0\0\0\x03", "qcow2", "qemu-img convert -f qcow2 -O raw 'x'"),
        (b"KDMV\x01\0\0\0", "VMDK", "qemu-img convert -f vmdk -O raw 'x'"),
        (b"vhdxfile", "VHDX", "qemu-img convert -f vhdx -O raw 'x'"),
        (b"\x1f\x8b\x08\0", "compressed", "gzip -dc"),
        (b"\xfd7zXZ\0", "compressed", "xz -dc"),
        (b"\x28\xb5\x2f\xfd", "compressed", "zstd -dc"),
    ];
    let scratch = Scratch::new();
    for (magic, kind, conversion) in cases {
        scratch.write("x", magic);
        scratch.resize("x", 4096);
        assert_refused(
            &mut scratch.vm_with("x", &[]),
            &["--disk x", kind, conversion, "format=raw"],
        );
        let console = run(&mut scratch.vm_with("x,format=raw", &[read(0, 4096)]));
        assert_eq!(console.completions(), [read_of(&scratch.read("x"))]);
    }
}

#[test]
fn only_readers_share_an_image() {
    const READER: &str = "disk.img,ro";
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(DISK, scratch.path("alias")).unwrap();
    let refused = |disk| assert_refused(&mut scratch.vm_with(disk, &[]), &["--disk", "in use"]);
    let works = |disk| run(&mut scratch.vm_with(disk, &[read(0, 512)])).statuses();

    let writer = start_until_waiting(&mut scratch.vm_with(DISK, &[Step::Wait]));
    for disk in [DISK, READER, "alias"] {
        refused(disk);
    }
    resume(writer);

    let reader = start_until_waiting(&mut scratch.vm_with(READER, &[Step::Wait]));
    assert_eq!(works(READER), [Completed::OK]);
    refused(DISK);
    // Killing it leaves no lock behind.
    drop(reader);
    assert_eq!(works(DISK), [Completed::OK]);
}

#[test]
fn one_vm_cannot_have_a_writable_image_twice() {
    let scratch = Scratch::new();
    assert_refused(scratch.vm_with(DISK, &[]).args(["--rootfs", DISK]), &[DISK, "in use"]);
}

#[test]
fn odd_paths_work() {
    let cases: [(&[u8], &[u8]); 5] = [
        (b"my disk.img", b"my disk.img"),
        (b"a,ro", b"a,,ro"),
        (b"ends,", b"ends,,,serial=x"),
        (b"path=b", b"path=b"),
        (b"caf\xe9", b"caf\xe9,ro"),
    ];
    for (name, flag) in cases.map(|(name, flag)| (OsStr::from_bytes(name), OsStr::from_bytes(flag)))
    {
        let scratch = Scratch::new();
        fs::rename(scratch.path(DISK), scratch.path(name)).unwrap();
        let console = run(&mut scratch.vm_with(flag, &[read(1, 512)]));
        assert_eq!(console.completions(), [read_of(&scratch.read(name)[512..1024])], "{name:?}");
    }
    let help = run(Scratch::new().turnstile().arg("--help")).stdout;
    assert!(help.contains("a,,b.img"), "{help}");
}

#[test]
fn a_wrong_option_is_refused_with_the_right_form() {
    let scratch = Scratch::new();
    for (option, hint) in [
        ("readonly", "ro, at=PATH, direct"),
        ("cache=none", "writeback|unsafe"),
        ("format=vmdk", "format=raw|qcow2"),
        ("queues=0", "1 to 64"),
        ("serial=twenty-one-bytes-long", "20"),
    ] {
        assert_refused(&mut scratch.vm_with(format!("{DISK},{option}"), &[]), &["--disk", hint]);
    }
}
