//! Mounts an `emptyDir` that is in the guest's memory.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, chmod, fstat, mkdirat, openat2};
use rustix::mount::{MountFlags, mount_bind};

use super::protocol::MemoryVolume;

pub fn mount(volume: &MemoryVolume, target: &Path) -> Result<()> {
    let top = Path::new("/run/memory").join(volume.id.to_string());
    if !top.exists() {
        fs::create_dir_all(&top)?;
        let options = CString::new(&*volume.options)?;
        rustix::mount::mount("tmpfs", &top, "tmpfs", MountFlags::empty(), &*options)?;
    }
    let source = open_or_make(&File::open(top)?, &volume.sub_path)
        .with_context(|| format!("subPath {}", volume.sub_path.display()))?;
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if source.metadata()?.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create_new(target)?;
    }
    Ok(mount_bind(format!("/proc/self/fd/{}", source.as_raw_fd()), target)?)
}

/// Makes missing directories as the kubelet does, with the volume's mode. A link that a container
/// has put there cannot lead out of the volume.
fn open_or_make(top: &File, sub_path: &Path) -> rustix::io::Result<File> {
    let open = |path: &Path| {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        openat2(
            top,
            Path::new(".").join(path).components().as_path(),
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH,
        )
    };
    let mode = Mode::from_raw_mode(fstat(top)?.st_mode);
    let mut path = Path::new("").to_owned();
    for name in sub_path {
        if mkdirat(open(&path)?, name, mode).is_ok() {
            let made = open(&path.join(name))?;
            chmod(format!("/proc/self/fd/{}", made.as_raw_fd()), mode)?;
        }
        path.push(name);
    }
    Ok(open(&path)?.into())
}
