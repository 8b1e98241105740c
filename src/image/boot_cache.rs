//! Starts an image's guest from the snapshot of an earlier boot with the same settings.
//!
//! The snapshot is taken once the agent has answered, so no program of the image's has run in it. It
//! serves until the host restarts: as in containers, the kernel's layout changes only then.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use turnstile::{
    Counting, HugePages, Net, Restore, Sandbox, SnapshotOptions, Vm, VmBuilder, VmConfig,
};
use turnstile_initramfs::CachedKernel;

use crate::args::{Emulate, VmArgs};
use crate::emulate::{self, Choice};
use crate::helper::Helper;
use crate::threads;

/// How many sets of settings are kept for one image. A snapshot takes about 100 MiB.
const MAX_SNAPSHOTS: usize = 4;

/// The file with the names of the last snapshots that were missed, the latest first.
const MISSES: &str = "misses";
const MAX_MISSES: usize = 64;

/// The guest that `config` describes, from the cache, or `None` if it is to be booted. A missing
/// snapshot is made first. The process must have no other thread.
pub fn find(args: &VmArgs, config: &VmConfig) -> Option<Restore> {
    let image = args.image.stored.as_ref()?;
    if let Some(reason) = obstacle(args, config) {
        log::debug!("the guest is booted afresh, because of {reason}");
        return None;
    }
    let found = restore(args, config, &image.dir.join("cache"));
    found.inspect_err(|error| log::debug!("the guest is booted afresh: {error}")).ok()
}

/// What a snapshot could not hold, or might show as it no longer is.
fn obstacle(args: &VmArgs, config: &VmConfig) -> Option<&'static str> {
    let devices = &config.virtio;
    // The inner one's mount point is in the host's directory, and may be gone by the next run.
    let is_nested = |guest: &String| {
        args.volumes.iter().filter(|other| Path::new(guest).starts_with(&other.guest)).count() > 1
    };
    let obstacles = [
        ("--no-boot-cache", args.image.no_boot_cache),
        ("--emulate", matches!(args.emulate, Emulate::Always)),
        ("a disk or pmem", devices.disks.len() + devices.pmem.len() > 1),
        ("--share or --fs", devices.shares.len() > args.volumes.len()),
        ("a volume that is a file", args.volumes.iter().any(|volume| volume.is_file)),
        ("a volume in another", args.volumes.iter().any(|volume| is_nested(&volume.guest))),
        ("a tap", !devices.nets.iter().all(Net::is_user)),
        ("--vsock", devices.vsock.is_some()),
        ("--device", !config.passthrough.devices.is_empty()),
        ("its memory's flags", config.prefault || config.huge_pages != HugePages::Transparent),
    ];
    obstacles.into_iter().find(|(_, is_there)| *is_there).map(|(reason, _)| reason)
}

fn restore(args: &VmArgs, config: &VmConfig, cache: &Path) -> io::Result<Restore> {
    // A restore sets the rules and ports of its own network, and how it is counted and confined.
    let mut saved = VmConfig { counting: Counting::Basic, sandbox: Sandbox::On, ..config.clone() };
    saved.virtio.nets.fill(Net::user());
    let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let host_boot = host_boot.trim();
    let name = format!("{host_boot}.{:016x}", key(args, &saved)?);
    let dir = cache.join(&name);
    if !dir.exists() {
        match emulate::choose_host(args.emulate, true) {
            Ok(Choice::Kvm) => {}
            _ => return Err(io::Error::other("this host's KVM cannot run it")),
        }
        fs::create_dir_all(cache)?;
        let lock = File::open(cache)?;
        lock.try_lock().map_err(|_| io::Error::other("another run is saving a snapshot"))?;
        // A job's volume is often a directory that is made for that one job.
        if !args.volumes.is_empty() && !was_missed_before(cache, &name)? {
            return Err(io::Error::other("these volumes are new"));
        }
        // Another run may have made it just before the lock was taken.
        if !dir.exists() {
            make_room(cache, host_boot)?;
            save_in_helper(VmBuilder::from(saved).sandbox(config.sandbox), &dir)?;
        }
    }
    let restore = Vm::restore(&dir).map_err(|error| {
        // If the damaged snapshot stays, the next run boots afresh as well.
        let _ = fs::remove_dir_all(&dir);
        io::Error::other(error)
    })?;
    File::open(&dir)?.set_modified(SystemTime::now())?;
    log::debug!("the guest is restored from {}", dir.display());
    Ok(restore)
}

/// All that has had a part in the boot.
fn key(args: &VmArgs, config: &VmConfig) -> io::Result<u64> {
    let mut key = DefaultHasher::new();
    serde_json::to_vec(config)?.hash(&mut key);
    let kernel = match &config.kernel {
        Some(path) => path.clone(),
        None => CachedKernel::find().map_err(|_| io::ErrorKind::NotFound)?.image().into(),
    };
    let layer = turnstile_initramfs::empty_layer()?;
    for program in [kernel, layer, "/proc/self/exe".into()] {
        let file = program.metadata()?;
        (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut key);
    }
    for volume in &args.volumes {
        let dir = volume.host.metadata()?;
        (dir.dev(), dir.ino(), dir.mode(), dir.uid(), dir.gid()).hash(&mut key);
    }
    if !config.virtio.nets.is_empty() {
        turnstile_usernet::guest_resolv_conf().hash(&mut key);
    }
    Ok(key.finish())
}

/// Also notes this miss.
fn was_missed_before(cache: &Path, name: &str) -> io::Result<bool> {
    let misses = fs::read_to_string(cache.join(MISSES)).unwrap_or_default();
    let latest: Vec<_> = [name].into_iter().chain(misses.lines()).take(MAX_MISSES).collect();
    fs::write(cache.join(MISSES), latest.join("\n"))?;
    Ok(misses.lines().any(|missed| missed == name))
}

/// Removes what earlier boots of the host have left, and the snapshot that has gone unused longest.
fn make_room(cache: &Path, host_boot: &str) -> io::Result<()> {
    let mut current: Vec<(_, PathBuf)> = Vec::new();
    for entry in fs::read_dir(cache)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(host_boot) {
            current.push((entry.metadata()?.modified()?, entry.path()));
        } else if entry.file_name() != MISSES {
            fs::remove_dir_all(entry.path())?;
        }
    }
    current.sort();
    for (_, dir) in current.iter().rev().skip(MAX_SNAPSHOTS - 1) {
        fs::remove_dir_all(dir)?;
    }
    Ok(())
}

/// The VM's threads are in a process of their own, since this one has yet to fork its helpers.
fn save_in_helper(builder: VmBuilder, dir: &Path) -> io::Result<()> {
    let helper = Helper::start(|mut parent| {
        if let Err(error) = save(builder, dir) {
            // This fails only if the parent has gone.
            let _ = write!(parent, "{error}");
        }
    })?;
    let error = io::read_to_string(helper.socket())?;
    match helper.exit_status() {
        Some(0) if error.is_empty() => Ok(()),
        _ => Err(io::Error::other(format!("its snapshot was not made: {error}"))),
    }
}

fn save(builder: VmBuilder, dir: &Path) -> anyhow::Result<()> {
    turnstile_sys::descriptors::allow_all();
    let vm = Arc::new(builder.start()?);
    let watched = Arc::downgrade(&vm);
    threads::spawn("watchdog", move || {
        thread::sleep(emulate::boot_timeout());
        if let Some(vm) = watched.upgrade() {
            vm.stop();
        }
    })?;
    vm.wait_for_agent()?;
    Ok(vm.snapshot_with(dir, SnapshotOptions::default().stop(true))?)
}
