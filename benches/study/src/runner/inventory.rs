//! Finds the programs and the stacks of a run, and notes their versions in its results.

use std::os::fd::BorrowedFd;

use itertools::Itertools;
use turnstile_harness::host::file_system;
use turnstile_harness::process::Interrupted;

use crate::experiments;
use crate::results::Results;
use crate::sandbox::Launcher;
use crate::work_dir::WorkDir;

pub(super) fn note_versions(work_dir: &WorkDir<'_>, results: &mut Results) {
    for program in experiments::chosen(work_dir.settings).flat_map(|it| it.programs).unique() {
        // A program that is missing is reported with its study.
        if let Ok(version) = program.version() {
            results.versions.insert(program.name.into(), version);
        }
    }
    if let Some(name) = work_dir.kernel.file_name() {
        results.versions.insert("guest kernel".into(), name.display().to_string());
    }
    if let Some(parent) = work_dir.dir().parent()
        && let Ok(kind) = file_system(parent)
    {
        results.versions.insert("storage".into(), format!("{kind} at {}", parent.display()));
    }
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
