//! Says what a file seems to be when it is not what its flag wants.

use std::fs::File;
use std::path::Path;

use turnstile_devices::virtio::block::{ForeignFormat, sniff_foreign_format};
use turnstile_init::FileSystem;

use super::{HEAD_LEN, bzimage, elf};
use crate::loader::read_up_to;

const SWAPPED: &str = "not a kernel; are --kernel and --rootfs swapped?";

/// Whether the file starts as a kernel does.
pub(crate) fn is_kernel(file: &File) -> bool {
    read_up_to(file, 0, HEAD_LEN).is_ok_and(|head| elf::matches(&head) || bzimage::matches(&head))
}

/// Describes a file that is neither an ELF nor a `bzImage`.
pub(super) fn describe(head: &[u8], path: &Path) -> String {
    let has =
        |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|at| at.starts_with(magic));
    let for_another = |machine| format!("is a kernel for {machine}; it must be for x86-64");
    match (FileSystem::identify(head), sniff_foreign_format(head)) {
        _ if has(0x38, b"ARM\x64") => for_another("arm64"),
        _ if has(0x38, b"RSC\x05") => for_another("RISC-V"),
        _ if has(0, b"MZ") && has(4, b"zimg") => for_another("arm64 or RISC-V"),
        _ if has(0, b"MZ") => "is an EFI program or a truncated bzImage".into(),
        _ if has(0, b"07070") => "is a cpio archive, not a kernel; it may be for --initrd".into(),
        (_, Some(format @ ForeignFormat::Compressed(_))) => {
            let command = format.conversion(&path.to_string_lossy(), "vmlinux");
            format!("is {}; if it is a kernel, unpack it with `{command}`", format.description())
        }
        (_, Some(format)) => format!("is {}, {SWAPPED}", format.description()),
        (Some(file_system), _) => format!("is a disk image with {}, {SWAPPED}", file_system.name()),
        _ if has(510, &[0x55, 0xaa]) => format!("is a disk image with partitions, {SWAPPED}"),
        _ => "is not a kernel: it is neither an ELF file nor a bzImage".into(),
    }
}
