//! A container's root as a disk of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use containerd_shim::api::CreateTaskRequest;

use super::client::GuestClient;
use super::devices::AttachedDevice;
use super::directory::PodDirectory;
use super::root;
use crate::guest::protocol::PodRequest;
use crate::mount_flags::Restrictions;
use crate::spec::Spec;
use crate::vm::DiskUse;

/// A sparse ext4 image that the guest has mounted, until this is dropped.
pub struct Disk {
    client: Arc<GuestClient>,
    container: String,
    _device: AttachedDevice,
}

impl Disk {
    /// Copies a container's root to an image of `mib`, and has the guest mount that.
    pub fn create(
        client: &Arc<GuestClient>,
        container: &str,
        request: &CreateTaskRequest,
        spec: &Spec,
        mib: u64,
    ) -> Result<Self> {
        // containerd keeps `work` on a disk, and removes it with the bundle if this fails.
        let image = Path::new(&request.bundle).join("work/root.ext4");
        File::create(&image)
            .and_then(|file| file.set_len(mib.saturating_mul(1 << 20)))
            .with_context(|| format!("cannot make {}", image.display()))?;
        let restrictions = copy_root(request, spec, &image)?;
        let device = AttachedDevice::disk(client, &image, DiskUse::Root)?;
        // The VM has the image open, and frees its space by closing it.
        fs::remove_file(&image)?;
        let node = device.disks()?.pop().context("the guest has lost the container's disk")?;
        client.request(&PodRequest::MountDisk {
            container: container.into(),
            node,
            restrictions,
        })?;
        Ok(Self { client: Arc::clone(client), container: container.into(), _device: device })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // If the disk stays mounted, the removal of its device fails and says so.
        let _ = self.client.request(&PodRequest::UnmountDisk(self.container.clone()));
    }
}

/// Returns the restrictions of the root's mount.
fn copy_root(request: &CreateTaskRequest, spec: &Spec, image: &Path) -> Result<Restrictions> {
    // In the pod's own directory, a guest could swap a link in while mke2fs reads the root.
    let directory = PodDirectory::new(None)?;
    let (root, restrictions) = root::attach(&directory, "/root".as_ref(), &request.rootfs, spec)?;
    let mut command = Command::new("mke2fs");
    command.args(["-q", "-t", "ext4", "-m", "0"]);
    command.args(["-E", "lazy_itable_init,lazy_journal_init,nodiscard"]);
    command.arg("-d").arg(directory.place(root.path())).arg(image);
    let output =
        directory.inside(|| command.output()).context("cannot run mke2fs, of e2fsprogs")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot copy the root to a disk: {}", stderr.trim_end());
    Ok(restrictions.top)
}
