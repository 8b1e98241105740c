//! The host's side of the tasks on a disk, a share or pmem.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use rustix::fs::syncfs;
use turnstile_harness::vmm::{Device, DiskMode};

use super::Outcome;
use super::data::Data;
use crate::bench::SHARE;
use crate::experiment::Trial;
use crate::task::{BLOCK_BYTES, DATA_FILE, Kind, MIB, Task, UNPACKED_TREE, WALKED_TREE};
use crate::tree;
use crate::vm::share_device;

/// Puts the files in the same state for each contender, and checks what the guest leaves of them.
pub fn provide(
    trial: Trial<'_>,
    tasks: &[Task],
    boot: impl FnOnce(Vec<Device>) -> Result<Vec<Outcome>>,
) -> Result<Vec<Outcome>> {
    let bench = trial.bench;
    let kind = tasks[0].kind();
    let share = bench.directory().join(SHARE);
    let write_bytes = if kind == Kind::Mapping { MIB } else { BLOCK_BYTES };
    let data = Data::create(&share.join(DATA_FILE), kind.data_bytes(), write_bytes)?;
    if tasks.contains(&Task::Walk) && !share.join(WALKED_TREE).exists() {
        tree::make(&share.join(WALKED_TREE), bench.files)?;
    }
    if share.join(UNPACKED_TREE).exists() {
        fs::remove_dir_all(share.join(UNPACKED_TREE))?;
    }
    // No write-back is then left to fall into a window.
    syncfs(File::open(&share)?)?;

    let image = Path::new(SHARE).join(DATA_FILE);
    let outcomes = boot(match kind {
        Kind::Disk => vec![Device::disk(image, DiskMode::Cached)],
        Kind::Mapping => {
            vec![share_device(trial.contender, true), Device::Pmem { image, read_only: true }]
        }
        _ => vec![share_device(trial.contender, false)],
    })?;

    let written = outcomes.iter().map(|it| it.units * it.task.written_bytes()).max();
    data.check_written(written.unwrap_or(0))?;
    if tasks.contains(&Task::Unpack) {
        tree::walk(&share.join(UNPACKED_TREE), bench.files)?;
    }
    // A killed VMM may keep its lock for a moment, so the next contender gets another file.
    fs::remove_file(share.join(DATA_FILE))?;
    Ok(outcomes)
}
