//! Files that cannot be booted.

use std::fs;

use rustix::fs::{CWD, Mode, mkfifoat};
use turnstile_bare::ELF;

use crate::support::*;

/// `base` with each patch laid over it at its offset.
fn patched(base: &[u8], patches: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = base.to_vec();
    for (offset, patch) in patches {
        bytes[*offset..][..patch.len()].copy_from_slice(patch);
    }
    bytes
}

fn ext4_image() -> Vec<u8> {
    patched(&[0; 8192], &[(0x438, b"\x53\xef")])
}

#[test]
fn a_wrong_kernel_is_called_what_it_seems_to_be() {
    // Protocol 2.15, 64-bit, and a megabyte of kernel that is not there.
    let bzimage_header: [(_, &[u8]); 4] =
        [(0x1f4, b"\0\0\x01\0"), (0x1fe, b"\x55\xaa"), (0x202, b"HdrS\x0f\x02"), (0x236, b"\x01")];
    let cases = [
        (patched(&[0; 4096], &[(0, b"MZ"), (0x38, b"ARM\x64")]), "arm64"),
        (patched(ELF, &[(18, b"\xb7\0")]), "arm64"),
        (ELF[..10].to_vec(), "truncated"),
        (ELF[..100].to_vec(), "truncated"),
        (ELF[..ELF.len() / 2].to_vec(), "truncated"),
        (patched(&[0; 8192], &bzimage_header), "truncated"),
        (patched(&[0; 4096], &[(0, b"\x1f\x8b\x08")]), "gzip -dc"),
        (patched(&[0; 4096], &[(0, b"070701")]), "--initrd"),
        (fs::read("/bin/sh").unwrap(), "ordinary program"),
        (b"<html>404</html>".to_vec(), "not a kernel"),
        (Vec::new(), "empty"),
    ];
    let scratch = Scratch::new();
    for (contents, description) in cases {
        scratch.write(KERNEL, contents);
        assert_refused(&mut scratch.vm(&[]), &["--kernel kernel: ", description]);
    }
}

#[test]
fn a_swapped_kernel_and_root_are_noticed() {
    let scratch = Scratch::new();
    scratch.write("root", ext4_image());
    let mut swapped = scratch.turnstile();
    swapped.args(["--kernel", "root", "--rootfs", KERNEL]);
    assert_refused(&mut swapped, &["--kernel root", "ext", "swapped"]);
    assert_refused(scratch.vm(&[]).args(["--rootfs", KERNEL]), &["--rootfs kernel", "is a kernel"]);
}

#[test]
fn a_kernel_or_an_initrd_that_is_no_file_is_refused_at_once() {
    let scratch = Scratch::new();
    mkfifoat(CWD, scratch.path("pipe"), Mode::RUSR | Mode::WUSR).unwrap();
    for (name, cause) in [("gone", "No such file"), (".", "directory"), ("pipe", "regular file")] {
        let as_kernel = format!("--kernel {name}: ");
        assert_refused(scratch.turnstile().args(["--kernel", name]), &[&as_kernel, cause]);
        let as_initrd = format!("--initrd {name}: ");
        assert_refused(scratch.vm(&[]).args(["--initrd", name]), &[&as_initrd, cause]);
    }
}

#[test]
fn a_kernel_that_cannot_be_moved_says_so_in_the_statistics_alone() {
    let scratch = Scratch::new();
    assert_eq!(run(&mut scratch.vm(&[])).stderr, "");
    let kaslr = scratch.typed_stats().kaslr.unwrap();
    assert_eq!(kaslr.state, "off");
    assert!(kaslr.message.contains("RANDOMIZE_BASE"), "{kaslr:?}");

    let mut older = scratch.stats();
    older.as_object_mut().unwrap().remove("kaslr").unwrap();
    assert_eq!(serde_json::from_value::<turnstile::Stats>(older).unwrap().kaslr, None);
}
