//! Snapshots of booted guests, from which pods start.
//!
//! A template is made by a VM of its own, which has no network and runs nothing of a pod's. It serves
//! until the host restarts, and so the guests' kernel has a new layout as often as the host's.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use turnstile_initramfs::CachedKernel;
use turnstile_pod_network::Tap;
use turnstile_vmm::{Net, VmConfig};

use super::directory::PodDirectory;
use super::programs;
use crate::config::Config;
use crate::selinux;
use crate::vm::{Booted, VmProcess};

/// `turnstile-node` removes this directory with the installation.
const TEMPLATES: &str = "/var/cache/turnstile-templates";

/// A template holds 1/64 of its guest's memory, and no quota of a pod's counts it.
const MAX_MEMORY_MIB: u64 = 9 << 10;

pub struct Template {
    /// The directory that holds the snapshot. It is locked while that is made.
    dir: PathBuf,
}

impl Template {
    pub fn suits(config: &Config) -> bool {
        config.templates > 0 && config.pool.is_none() && config.memory_mib <= MAX_MEMORY_MIB
    }

    /// Finds or makes the template for a VM like `vm`, whose interfaces are on `taps`.
    pub fn provide(
        config: &Config,
        vm: &VmConfig,
        taps: &[Tap],
        directory: &Arc<PodDirectory>,
    ) -> Result<Self> {
        let taps: Vec<_> = (0..=u8::MAX).zip(taps).map(placeholder).collect();
        let mut vm = vm.clone();
        vm.virtio.nets = taps.iter().map(|tap| Net::tap(&tap.name).mac(tap.mac)).collect();
        let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let host_boot = host_boot.trim();
        let name = format!("{host_boot}.{:016x}", key(config, &vm, &taps)?);
        let template = Self { dir: Path::new(TEMPLATES).join(name) };

        let created = DirBuilder::new().recursive(true).mode(0o700).create(&template.dir);
        created.with_context(|| format!("cannot make {}", template.dir.display()))?;
        let lock = File::open(&template.dir)?;
        if lock.try_lock().is_err() {
            // If the pod that has the lock fails, those that wait do not each try in turn.
            lock.lock()?;
            ensure!(template.snapshot().exists(), "another pod has failed to make it");
        }
        lock.set_modified(SystemTime::now())?;
        if !template.snapshot().exists() {
            evict(TEMPLATES.as_ref(), host_boot, config.templates)?;
            if let Err(error) = selinux::share_read_only(&template.dir) {
                log::debug!("the template has no SELinux label: {error}");
            }
            template.save(config, &vm, &taps, directory)?;
        }
        Ok(template)
    }

    /// Returns `None` if `process` is to boot instead. After any failure the next pod makes the
    /// template anew.
    pub fn restore(
        self,
        process: &VmProcess,
        name: &str,
        profile: Option<&str>,
        vm: &VmConfig,
    ) -> Result<Option<Booted>> {
        let restored = process.boot(name, profile, vm, Some(self.snapshot()));
        if !matches!(restored, Ok(Some(_)))
            && let Err(error) = fs::remove_dir_all(&self.dir)
        {
            log::debug!("cannot remove {}: {error}", self.dir.display());
        }
        restored
    }

    fn snapshot(&self) -> PathBuf {
        self.dir.join("snapshot")
    }

    /// The process stays in the shim's cgroup, so that no one pod pays for the pages that all share.
    fn save(
        &self,
        config: &Config,
        vm: &VmConfig,
        taps: &[Tap],
        directory: &Arc<PodDirectory>,
    ) -> Result<()> {
        let programs = programs::install(directory, &config.runtime)?;
        let process = directory.inside(|| {
            let process = VmProcess::spawn(None)?;
            for tap in taps {
                tap.create_unwired()?;
            }
            Ok(process)
        })?;
        let programs = programs.iter().map(|entry| entry.path().into()).collect();
        process.save_template(vm, programs, self.snapshot())
    }
}

/// A tap that differs from the pod's only in what a restore can change.
fn placeholder((index, tap): (u8, &Tap)) -> Tap {
    Tap { name: format!("template{index}"), mac: [2, 0, 0, 0, 0, index], mtu: tap.mtu }
}

/// All that has a part in the template.
fn key(config: &Config, vm: &VmConfig, taps: &[Tap]) -> Result<u64> {
    let mut key = DefaultHasher::new();
    serde_json::to_vec(vm)?.hash(&mut key);
    for tap in taps {
        tap.mtu.hash(&mut key);
    }
    let kernel = match &config.kernel {
        Some(path) => path.clone(),
        None => CachedKernel::find().ok().context("there is no kernel")?.image().into(),
    };
    for path in [&kernel, &config.runtime, Path::new("/proc/self/exe")] {
        let file = path.metadata().with_context(|| path.display().to_string())?;
        (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut key);
    }
    Ok(key.finish())
}

/// Removes the templates of the host's earlier boots, and all but the `kept` that were used last.
/// Running VMs keep their files.
fn evict(templates: &Path, host_boot: &str, kept: usize) -> io::Result<()> {
    let mut found = Vec::new();
    for entry in fs::read_dir(templates)? {
        let entry = entry?;
        let is_current = entry.file_name().to_string_lossy().starts_with(host_boot);
        // Another shim may be removing it too.
        if let Ok(used) = entry.metadata().and_then(|it| it.modified()) {
            found.push((is_current, used, entry.path()));
        }
    }
    found.sort();
    for (rank, (is_current, _, dir)) in found.iter().rev().enumerate() {
        if (rank >= kept || !is_current)
            && let Ok(lock) = File::open(dir)
            && lock.try_lock().is_ok()
            && let Err(error) = fs::remove_dir_all(dir)
        {
            log::debug!("cannot remove {}: {error}", dir.display());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_latest_templates_of_this_boot_stay_and_so_does_one_that_is_being_made() {
        let dir = tempfile::tempdir().unwrap();
        let names = ["now.locked", "now.unused", "now.recent", "now.latest", "earlier.latest"];
        let folders = [0, 1, 2, 3, 4].map(|age| {
            let path = dir.path().join(names[age]);
            fs::create_dir_all(path.join("snapshot")).unwrap();
            let folder = File::open(path).unwrap();
            folder.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age as u64)).unwrap();
            folder
        });
        folders[0].lock().unwrap();
        evict(dir.path(), "now", 2).unwrap();
        let left = names.map(|name| dir.path().join(name).exists());
        assert_eq!(left, [true, false, true, true, false]);
    }
}
