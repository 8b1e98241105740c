//! A container's root as a disk of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use containerd_shim::api::CreateTaskRequest;

use super::client::GuestClient;
use super::devices::AttachedDevice;
use super::directory::PodDirectory;
use super::root;
use crate::guest::PodRequest;
use crate::mount_flags::Restrictions;
use crate::spec::Spec;

/// A sparse ext4 image, which goes when this is dropped.
pub struct Image {
    path: PathBuf,
    restrictions: Restrictions,
}

/// An image that the guest has mounted, until this is dropped.
pub struct Disk {
    client: Arc<GuestClient>,
    container: String,
    _plug: AttachedDevice,
    _image: Image,
}

impl Image {
    /// Copies a container's root.
    pub fn make(request: &CreateTaskRequest, spec: &Spec, mib: u64) -> Result<Self> {
        // Not among the pod's files: a guest could swap a link in while mke2fs reads them.
        let files = PodDirectory::new()?;
        let (root, restrictions) = root::attach(&files, "/root".as_ref(), &request.rootfs, spec)?;
        // containerd keeps `work` on a disk, and the rest of the bundle in memory.
        let path = Path::new(&request.bundle).join("work/root.ext4");
        let image = Self { path, restrictions: restrictions.top };
        File::create(&image.path)
            .and_then(|file| file.set_len(mib.saturating_mul(1 << 20)))
            .with_context(|| format!("cannot make {}", image.path.display()))?;
        let mut command = Command::new("mke2fs");
        command.args(["-q", "-t", "ext4", "-m", "0"]);
        command.args(["-E", "lazy_itable_init,lazy_journal_init,nodiscard"]);
        command.arg("-d").arg(files.place(root.path())).arg(&image.path);
        let output =
            files.inside(|| command.output()).context("cannot run mke2fs, of e2fsprogs")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "cannot copy the root to a disk: {}",
            complaint.trim_end()
        );
        Ok(image)
    }

    pub fn mount(self, client: &Arc<GuestClient>, container: &str) -> Result<Disk> {
        let plug = AttachedDevice::disk(client, &self.path)?;
        let node = plug.disks()?.pop().context("the guest has lost the container's disk")?;
        client.order(&PodRequest::MountDisk {
            container: container.into(),
            node,
            restrictions: self.restrictions,
        })?;
        Ok(Disk {
            client: Arc::clone(client),
            container: container.into(),
            _plug: plug,
            _image: self,
        })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // If it stays mounted, its removal fails and says so.
        let _ = self.client.order(&PodRequest::UnmountDisk(self.container.clone()));
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
