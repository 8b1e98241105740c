//! Finds the programs and the stacks of a run, and notes their versions in its results.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use itertools::Itertools;
use turnstile_harness::host::file_system;
use turnstile_harness::process::Interrupted;

use crate::experiments;
use crate::results::Results;
use crate::sandbox::Launcher;
use crate::work_dir::WorkDir;

pub(super) fn note_versions(work_dir: &WorkDir<'_>, results: &mut Results) -> Result<()> {
    for program in experiments::chosen(work_dir.settings).flat_map(|it| it.programs).unique() {
        // A program that is missing is reported with its study.
        if let Ok(version) = program.version() {
            results.versions.insert(program.name.into(), version);
        }
    }
    results.versions.insert("guest kernel".into(), identify(&work_dir.kernel)?);
    // A commit does not tell two builds with changed files apart. A debug build is too large to read.
    if !cfg!(debug_assertions) {
        results.versions.insert("executable".into(), identify(&env::current_exe()?)?);
    }
    if let Some(parent) = work_dir.dir().parent()
        && let Ok(kind) = file_system(parent)
    {
        results.versions.insert("storage".into(), format!("{kind} at {}", parent.display()));
    }
    Ok(())
}

/// A file's name, and a checksum that shows whether it has been built again.
fn identify(file: &Path) -> Result<String> {
    let bytes = fs::read(file).with_context(|| file.display().to_string())?;
    let name = file.file_name().unwrap_or_default().display();
    Ok(format!("{name} with CRC-32 {:08x}", crc32fast::hash(&bytes)))
}

/// Returns nothing if it was interrupted.
pub(super) fn find_stacks<'a>(
    work_dir: &'a WorkDir<'a>,
    results: &mut Results,
    stop: BorrowedFd<'_>,
) -> Option<Vec<Launcher<'a>>> {
    let mut launchers = Vec::new();
    let settings = work_dir.settings;
    for stack in experiments::chosen(settings).flat_map(|it| it.chosen_stacks(settings)).unique() {
        match Launcher::find(stack.clone(), work_dir, stop) {
            Ok(launcher) => {
                results.versions.insert(stack.to_string(), launcher.version.clone());
                launchers.push(launcher);
            }
            Err(error) if error.is::<Interrupted>() => return None,
            Err(error) => results.note_unavailable(stack, &error),
        }
    }
    Some(launchers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_is_built_again_under_its_name_is_another_version() {
        let dir = tempfile::tempdir().unwrap();
        let kernel = dir.path().join("vmlinux");
        let [first, second] = ["123456789", "another"].map(|contents| {
            fs::write(&kernel, contents).unwrap();
            identify(&kernel).unwrap()
        });
        assert_eq!(first, "vmlinux with CRC-32 cbf43926");
        assert_ne!(first, second);
    }
}
