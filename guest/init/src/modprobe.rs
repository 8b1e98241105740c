//! Puts the kernel's modules where `modprobe` looks, and loads those that the kernel asks for.

use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::system::finit_module;
use turnstile_init::layout;
use turnstile_init::setup::ModulesDisk;

use crate::disks;
use crate::mount_points::{MountPoints, NEW_ROOT};

/// From linux/module.h.
const MODULE_INIT_COMPRESSED_FILE: libc::c_int = 4;

fn directory(release: &str) -> PathBuf {
    Path::new("/lib/modules").join(release)
}

/// Whether the root, which is still at [`NEW_ROOT`], has modules for this kernel.
pub fn root_has_own(modules: &ModulesDisk) -> bool {
    let release = &modules.release;
    let index = |lib| format!("{NEW_ROOT}/{lib}/modules/{release}/modules.dep");
    ["lib", "usr/lib"].iter().any(|lib| Path::new(&index(lib)).exists())
}

/// Has the kernel run this program for a missing driver, since the root may have no `modprobe`.
pub fn serve_the_kernel() {
    // A kernel without this setting loads no modules.
    let _ = fs::write("/proc/sys/kernel/modprobe", layout::OWN_EXECUTABLE);
}

pub fn mount(modules: &ModulesDisk, points: &mut MountPoints) -> Result<()> {
    let target = directory(&modules.release);
    let mut mount = || {
        points.provide(&target)?;
        disks::mount(&disks::wait_for(modules.index)?, &target, "ext4", MountFlags::RDONLY, c"")
    };
    mount().with_context(|| format!("cannot provide {}", target.display()))
}

/// Loads the module with this name, or every module with this alias, each after those that it needs.
pub fn load(wanted: &str) -> Result<()> {
    let dir = directory(&rustix::system::uname().release().to_string_lossy());
    let dependencies = fs::read_to_string(dir.join("modules.dep"))?;
    let mut lines: Vec<_> = line_of(&dependencies, wanted).into_iter().collect();
    if lines.is_empty() {
        let aliases = fs::read_to_string(dir.join("modules.alias"))?;
        lines.extend(providers(&aliases, wanted).filter_map(|name| line_of(&dependencies, name)));
    }
    let mut outcome = Err(anyhow::anyhow!("there is no module {wanted}"));
    for line in lines {
        let mut files = line.rsplit([' ', ':']).filter(|file| !file.is_empty());
        // Of an alias's modules, those for other processors refuse to load.
        outcome = files.try_for_each(|file| insert(&dir.join(file))).or(outcome);
    }
    outcome
}

/// The line of `modules.dep` that starts with a module's file, and goes on with those that it needs.
fn line_of<'a>(dependencies: &'a str, name: &str) -> Option<&'a str> {
    let name = name.replace('-', "_");
    dependencies.lines().find(|line| {
        let file = line.split(':').next().and_then(|path| path.rsplit('/').next());
        let stem = file.and_then(|file| file.split('.').next());
        stem.is_some_and(|stem| stem.len() == name.len() && stem.replace('-', "_") == name)
    })
}

fn providers<'a>(aliases: &'a str, wanted: &str) -> impl Iterator<Item = &'a str> {
    let wanted = CString::new(wanted).unwrap_or_default();
    let entries = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    let fits = move |pattern: &str| {
        // SAFETY: both strings end in a NUL, and are only read.
        CString::new(pattern)
            .is_ok_and(|it| unsafe { libc::fnmatch(it.as_ptr(), wanted.as_ptr(), 0) == 0 })
    };
    entries.filter(move |(pattern, _)| fits(pattern)).map(|(_, module)| module)
}

fn insert(path: &Path) -> Result<()> {
    let is_compressed = path.extension().is_some_and(|extension| extension != "ko");
    let flags = if is_compressed { MODULE_INIT_COMPRESSED_FILE } else { 0 };
    match finit_module(File::open(path)?, c"", flags) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(errno) => Err(errno).with_context(|| format!("cannot load {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_found_by_either_spelling_and_by_a_pattern() {
        let dependencies = "a/nf-x.ko.xz: b/base.ko\nb/base.ko:\n";
        assert_eq!(line_of(dependencies, "nf_x"), Some("a/nf-x.ko.xz: b/base.ko"));
        assert_eq!(line_of(dependencies, "nf"), None);
        let aliases = "alias block-major-7-* loop\nalias fs-x one\nalias fs-x other\n";
        assert_eq!(providers(aliases, "block-major-7-3").collect::<Vec<_>>(), ["loop"]);
        assert_eq!(providers(aliases, "fs-x").count(), 2);
    }
}
