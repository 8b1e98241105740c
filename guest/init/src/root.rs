//! Finds the root file system and mounts it.

use std::ffi::{CStr, CString};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use turnstile_init::layout;

use crate::cmdline::Cmdline;
use crate::disks::{DISK_TIMEOUT, appears, locate};
use crate::{modules, sysfs};

/// How long a pmem disk may take to appear once its drivers are bound.
const PMEM_TIMEOUT: Duration = Duration::from_secs(30);

pub fn mount(cmdline: &Cmdline, target: &str) -> Result<()> {
    match &cmdline.transport {
        Some(transport) => modules::load_list(transport),
        None => {
            modules::load_list("pci");
            modules::load_list("mmio");
        }
    }
    await_pmem();
    let root = Path::new(cmdline.root.as_deref().unwrap_or("/dev/vda"));
    let (device, kind) = match cmdline.root_type.as_deref() {
        Some("virtiofs") if !has_virtio_devices() => {
            bail!("there is no share: {}", why_no_disk(cmdline))
        }
        Some(kind @ "virtiofs") => (root.to_owned(), kind),
        _ => find_on_disk(root, cmdline)?,
    };
    modules::load_list(kind);

    fs::create_dir_all(target)?;
    let attempt =
        |flags, options: &CStr| rustix::mount::mount(&device, target, kind, flags, options);
    let flags = if cmdline.writable { MountFlags::empty() } else { MountFlags::RDONLY };
    // With DAX the guest uses the host's pages and caches none itself. Not every image allows it.
    let is_pmem = device.to_string_lossy().starts_with("/dev/pmem");
    if is_pmem && cmdline.root_flags.is_none() && attempt(flags, c"dax").is_ok() {
        return Ok(());
    }
    let options = CString::new(cmdline.root_flags.as_deref().unwrap_or_default())?;
    match attempt(flags, &options) {
        Err(Errno::ACCESS | Errno::ROFS) if cmdline.writable => {
            attempt(MountFlags::RDONLY, &options)
        }
        Err(Errno::NODEV) => bail!("the root is {kind}, for which this kernel has no driver"),
        result => result,
    }
    .with_context(|| format!("cannot mount {} as {kind}", device.display()))
}

fn find_on_disk<'a>(disk: &Path, cmdline: &'a Cmdline) -> Result<(PathBuf, &'a str)> {
    ensure!(disk.starts_with("/dev"), "root={} is not a device such as /dev/vda1", disk.display());
    if !appears(disk, DISK_TIMEOUT) {
        bail!("there is no {}: {}", disk.display(), why_no_disk(cmdline));
    }
    match &cmdline.root_type {
        Some(kind) => Ok((disk.to_owned(), kind)),
        None => {
            let advice = format!("choose one: --cmdline root={}N", disk.display());
            locate(disk, &advice).map(|(device, kind)| (device, kind.name()))
        }
    }
}

fn has_virtio_devices() -> bool {
    sysfs::entries("/sys/bus/virtio/devices").next().is_some()
}

/// Waits for every pmem disk, since a command should find them all.
fn await_pmem() {
    for number in 0..sysfs::expected_pmem_count() {
        appears(format!("/dev/pmem{number}").as_ref(), PMEM_TIMEOUT);
    }
}

fn why_no_disk(cmdline: &Cmdline) -> String {
    if Path::new("/dev/vda").exists() {
        return "check root= in --cmdline; the first disk is /dev/vda".into();
    }
    let is_pmem = cmdline.root.as_ref().is_some_and(|root| root.contains("pmem"));
    let cause = match cmdline.transport.as_deref() {
        _ if is_pmem && has_virtio_devices() => "this kernel has no virtio-pmem driver",
        _ if has_virtio_devices() => {
            "this kernel has no virtio-blk driver, whatever the --transport"
        }
        Some("mmio") => "this kernel finds no virtio device over MMIO; try --transport pci",
        _ => "this kernel finds no virtio device over PCI; try --transport mmio",
    };
    if Path::new(layout::MODULES).exists() {
        cause.into()
    } else {
        format!("{cause}. If it has modules, put them in lib/modules/RELEASE beside it")
    }
}
