//! The distribution's kernel, and variations on it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use super::cached;

const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

pub fn release() -> String {
    let mut releases = fs::read_dir(cached("distribution/lib/modules")).unwrap();
    releases.next().unwrap().unwrap().file_name().into_string().unwrap()
}

pub fn vmlinux() -> PathBuf {
    cached(&format!("distribution/boot/vmlinux-{}", release()))
}

pub fn bzimage() -> PathBuf {
    cached(&format!("distribution/boot/vmlinuz-{}", release()))
}

/// Writes a `vmlinux` whose PVH note has a type that means nothing, and whose relocation table is
/// cut short.
pub fn write_without_pvh_note(path: &Path) {
    let elf = fs::read(vmlinux()).unwrap();
    let type_and_owner = [&XEN_ELFNOTE_PHYS32_ENTRY.to_le_bytes()[..], b"Xen\0"].concat();
    let notes: Vec<_> = memchr::memmem::find_iter(&elf, &type_and_owner).collect();
    assert_eq!(notes.len(), 1, "the kernel should have one PVH note");
    fs::write(path, &elf[..elf.len() - 1]).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&u32::MAX.to_le_bytes(), notes[0] as u64).unwrap();
}

/// Lays out the kernel in `dir` as if it had been built without `module`, and returns its path.
pub fn without_module(dir: &Path, module: &str) -> PathBuf {
    let original = cached("distribution/lib/modules").join(release());
    let modules = dir.join("lib/modules").join(release());
    fs::create_dir_all(&modules).unwrap();
    symlink(original.join("kernel"), modules.join("kernel")).unwrap();
    let index = fs::read_to_string(original.join("modules.dep")).unwrap();
    let file_name = format!("/{module}.ko");
    let kept: Vec<_> = index.lines().filter(|line| !line.contains(&file_name)).collect();
    fs::write(modules.join("modules.dep"), kept.join("\n")).unwrap();
    let kernel = dir.join("vmlinux");
    symlink(vmlinux(), &kernel).unwrap();
    kernel
}
