//! Snapshots of the bare guest in real time: how soon it runs again, and how long a diff stops it.
//!
//! A snapshot is made and restored once before any trial, so its files are cached and Turnstile has
//! its working set. A time starts just before the VMM's `exec`. A peer gets its request as soon as
//! inotify announces its socket, so no client's start and no polling is charged to it. Firecracker
//! maps its memory file; its `Uffd` back end needs a program of the user's, and is not measured.
//! Cloud Hypervisor 53 cannot save a VM where KVM lacks `KVM_GET_NESTED_STATE`, as on PVM.
//!
//! `diff` is the longest gap between two readings of the time-stamp counter in a guest with 1 GiB,
//! while its second diff is taken. Since the first it has written to every 99th page. Firecracker
//! syncs its files while the guest is paused and Turnstile afterwards, so the table also has the
//! time until the diff is on the disk.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use turnstile_bare::step::{Dirty, Open};
use turnstile_bare::{Line, Step, command_line};
use turnstile_harness::vmm::{Device, DiskMode, Machine, Vmm};

use crate::bench::{BARE_GUEST, Bench};
use crate::contender::{Attachment, Contender, Group, Memory, Runtime};
use crate::experiment::{Experiment, Trial};
use crate::instance::{Instance, Purpose, VmDirectory, in_bench, snapshot_of};
use crate::metric::{Metric, Readings};
use crate::target::{Rival, Target};

const SMALL: Metric = Metric::cost("ms, 512 MiB");
const LARGE: Metric = Metric::cost("ms, 8 GiB");
const GROWTH: Metric = Metric::cost("8 GiB over 512 MiB");
const PAUSE: Metric = Metric::cost("Pause, ms");
const WHOLE_SAVE: Metric = Metric::cost("Until it is on disk, ms");
const WRITTEN: Metric = Metric::cost("MiB written");

const DISK: &str = "small.img";
/// The kernel frees a VM in the background, which would slow the next one's start.
const TEARDOWN: Duration = Duration::from_millis(50);
/// From the guest's line until it surely watches its clock.
const SETTLE: Duration = Duration::from_millis(50);
/// How long the first restore runs, which fills the host's cache and records a working set.
const FIRST_RESTORE: Duration = Duration::from_secs(3);

/// 1% of the pages of 1 GiB, spread evenly over nearly all of it.
const DIRTY: Dirty = Dirty { pages: 2622, stride: 99 };

pub fn suite() -> Vec<Experiment> {
    let restore = ("restore", "`exec` to the restored guest's first byte");
    let diff = ("diff", "A diff snapshot with 1% of 1 GiB dirty");
    vec![
        Experiment {
            targets: vec![
                Target::relative(SMALL, 0.5, Rival::AnyPeer),
                Target::absolute(GROWTH, 1.1),
            ],
            admits: Box::new(Contender::is_saved),
            trials_per_round: 3,
            ..Experiment::new(restore, Group::Snapshot, &[SMALL, LARGE, GROWTH], time_restores)
        },
        Experiment {
            targets: vec![Target::relative(PAUSE, 0.5, Rival::Firecracker)],
            admits: Box::new(|contender| contender.is_saved() && !is_cloud_hypervisor(contender)),
            ..Experiment::new(diff, Group::Snapshot, &[PAUSE, WHOLE_SAVE, WRITTEN], time_diff)
        },
    ]
}

fn is_cloud_hypervisor(contender: &Contender) -> bool {
    matches!(contender.runtime, Runtime::Vm(Vmm::CloudHypervisor { .. }))
}

/// A guest that opens a small disk, and takes `steps`.
fn machine(bench: &Bench, memory_mib: u64, steps: &[Step]) -> Result<Machine> {
    let disk = bench.directory().join(DISK);
    if !disk.exists() {
        File::create(disk)?.set_len(1 << 20)?;
    }
    Ok(Machine {
        kernel: in_bench(BARE_GUEST),
        cmdline: command_line(&[&[Step::Open(Open::default())], steps].concat()),
        cpus: 1,
        memory_mib,
        devices: vec![Device::disk(in_bench(DISK), DiskMode::ReadOnly)],
        ..Machine::default()
    })
}

fn time_restores(trial: Trial<'_>) -> Result<Readings> {
    let small = time_restore(trial, 512)?;
    let contender = trial.contender;
    // Cloud Hypervisor writes out every page of private memory, used or not.
    if is_cloud_hypervisor(contender) && contender.attachment != Attachment::Saved(Memory::Shared) {
        return Ok(vec![(SMALL, small)]);
    }
    let large = time_restore(trial, 8 << 10)?;
    Ok(vec![(SMALL, small), (LARGE, large), (GROWTH, large / small)])
}

/// Returns the milliseconds.
fn time_restore(trial: Trial<'_>, memory_mib: u64) -> Result<f64> {
    let snapshot = warm_snapshot(trial, memory_mib)?;
    let directory = VmDirectory::create(trial.bench)?;
    thread::sleep(TEARDOWN);
    let mut instance = Instance::restore(trial, directory, &snapshot, &[])?;
    let time = instance.vm.time_to_output()?;

    // The guest was saved somewhere in a line. A message of the VMM's would be no part of one.
    let rest = instance.vm.next_line()?;
    let is_flood = "flood number=".ends_with(rest.trim_end_matches(|it: char| it.is_ascii_digit()));
    ensure!(is_flood, "the first output was `{rest}`");
    ensure!(next_flood(&mut instance)? > 0, "the guest has started again");
    Ok(time.as_secs_f64() * 1e3)
}

/// The contender's snapshot of a guest that prints without a break. It has been restored before.
fn warm_snapshot(trial: Trial<'_>, memory_mib: u64) -> Result<PathBuf> {
    let (snapshot, is_missing) = snapshot_of(trial, &format!("bare-{memory_mib}"));
    if is_missing {
        let mut original =
            Instance::boot(trial, machine(trial.bench, memory_mib, &[Step::Flood])?)?;
        next_flood(&mut original)?;
        original.save(&snapshot, Purpose::Restore)?;
        drop(original);

        let mut first =
            Instance::restore(trial, VmDirectory::create(trial.bench)?, &snapshot, &[])?;
        let started = Instant::now();
        while started.elapsed() < FIRST_RESTORE {
            next_flood(&mut first)?;
        }
        rustix::fs::syncfs(File::open(trial.bench.directory())?)?;
    }
    Ok(snapshot)
}

fn next_flood(instance: &mut Instance<'_>) -> Result<u64> {
    instance.vm.find(|line| if let Line::Flood(it) = line { Some(it.number) } else { None })
}

fn time_diff(trial: Trial<'_>) -> Result<Readings> {
    let steps = [Step::Wait, Step::Dirty(DIRTY), Step::WatchClock, Step::Idle];
    let mut instance = Instance::boot(trial, machine(trial.bench, 1 << 10, &steps)?)?;
    instance.vm.wait_for(Line::Waiting)?;
    let base = instance.save("base".as_ref(), Purpose::Diff)?;
    instance.vm.send("");
    instance.vm.wait_for(Line::Waiting)?;
    thread::sleep(SETTLE);

    let started = Instant::now();
    let diff = instance.save("diff".as_ref(), Purpose::Diff)?;
    let whole_save = started.elapsed();
    instance.vm.send("");
    let cycles = instance
        .vm
        .find(|line| if let Line::Stalled(it) = line { Some(it.cycles) } else { None })?;

    let written = own_bytes(&diff)?;
    ensure!(written >= DIRTY.pages << 12, "the diff has only {written} bytes");
    for folder in [base, diff] {
        fs::remove_dir_all(folder)?;
    }
    Ok(vec![
        (PAUSE, trial.bench.micros(cycles) / 1e3),
        (WHOLE_SAVE, whole_save.as_secs_f64() * 1e3),
        (WRITTEN, written as f64 / f64::from(1 << 20)),
    ])
}

/// The space of the files in `folder`, without those that it shares with an earlier snapshot.
fn own_bytes(folder: &Path) -> Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(folder)? {
        let metadata = entry?.metadata()?;
        if metadata.nlink() == 1 {
            bytes += metadata.blocks() * 512;
        }
    }
    Ok(bytes)
}
