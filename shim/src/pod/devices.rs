//! The disks and the host's PCI functions that come and go with a container.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::makedev;

use super::client::GuestClient;
use crate::guest::protocol::PodRequest;
use crate::spec::{BlockDevice, Node, Spec};
use crate::vm::{DiskUse, VmRequest};

/// A device in the guest. One that was added is taken away when this is dropped.
pub struct AttachedDevice {
    client: Arc<GuestClient>,
    id: String,
    is_added: bool,
}

impl AttachedDevice {
    pub fn disk(client: &Arc<GuestClient>, image: &Path, purpose: DiskUse) -> Result<Self> {
        let is_writable = purpose != DiskUse::ReadOnlyVolume;
        let file = File::options().read(true).write(is_writable).open(image)?;
        let id = client.vm.add_with(&VmRequest::AddDisk(image.into(), purpose), file)?;
        Ok(Self { client: Arc::clone(client), id, is_added: true })
    }

    pub fn block(client: &Arc<GuestClient>, device: BlockDevice) -> Result<Self> {
        let BlockDevice { major, minor, is_read_only } = device;
        let details = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/uevent"))?;
        let name = details.lines().find_map(|line| line.strip_prefix("DEVNAME="));
        let node = Path::new("/dev").join(name.context("it has no name")?);
        let is_it = node.metadata().is_ok_and(|it| it.rdev() == makedev(major, minor));
        ensure!(is_it, "{} is not the device {major}:{minor}", node.display());
        let purpose = if is_read_only { DiskUse::ReadOnlyVolume } else { DiskUse::Volume };
        Self::disk(client, &node, purpose)
    }

    /// Adds the PCI function, unless the VM has had it from the start.
    pub fn function(client: &Arc<GuestClient>, address: &str) -> Result<Self> {
        let client = Arc::clone(client);
        if let Ok(id) = client.vm.request(&VmRequest::FindDevice(address.into())) {
            return Ok(Self { client, id, is_added: false });
        }
        let id = client.vm.request(&VmRequest::AddDevice(address.into()))?;
        Ok(Self { client, id, is_added: true })
    }

    /// The device's disks in the guest.
    pub fn disks(&self) -> Result<Vec<PathBuf>> {
        self.client.vm.request(&VmRequest::DisksOf(self.id.clone()))
    }

    /// The device's disks, for a container that was granted it under the path `granted`.
    pub fn nodes(&self, granted: &str) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        for path in self.disks()? {
            let (major, minor) = self.client.query(&PodRequest::ReadDeviceNumbers(path.clone()))?;
            nodes.push(Node {
                path: path.display().to_string(),
                major,
                minor,
                granted: granted.into(),
            });
        }
        Ok(nodes)
    }
}

impl Drop for AttachedDevice {
    fn drop(&mut self) {
        if self.is_added
            && let Err(error) = self.client.vm.request::<()>(&VmRequest::Remove(self.id.clone()))
        {
            // The host is about to give the device to another pod, or to delete it.
            self.client
                .vm
                .kill_handle
                .kill(&format!("the guest does not release {}: {error:#}", self.id));
        }
    }
}

/// Each function that a container is granted: the path of the file that grants it, and its address.
pub fn granted(spec: &Spec) -> Result<Vec<(String, String)>> {
    let mut functions: Vec<(String, String)> = Vec::new();
    for node in spec.vfio_nodes() {
        let path = format!("/dev/vfio/{node}");
        for address in functions_of(node).with_context(|| format!("linux.devices: {path}"))? {
            // A device plug-in may grant both the group's file and the function's own.
            if !functions.iter().any(|(_, earlier)| *earlier == address) {
                functions.push((path.clone(), address));
            }
        }
    }
    Ok(functions)
}

/// The addresses of the functions, apart from bridges, that a name below `/dev/vfio` stands for.
fn functions_of(node: &str) -> Result<Vec<String>> {
    if let Some(number) = node.strip_prefix("devices/vfio") {
        let number: u32 = number.parse()?;
        let device = fs::read_link(format!("/sys/class/vfio-dev/vfio{number}/device"))?;
        return Ok(vec![device.file_name().unwrap_or_default().display().to_string()]);
    }
    // The container's file, `vfio`, stands for no function.
    let Ok(group) = node.parse::<u32>() else { return Ok(Vec::new()) };
    let mut addresses = Vec::new();
    for member in fs::read_dir(format!("/sys/kernel/iommu_groups/{group}/devices"))?.flatten() {
        let driver = member.path().join("driver").read_link().unwrap_or_default();
        if driver.to_string_lossy().contains("vfio") {
            addresses.push(member.file_name().display().to_string());
        }
    }
    Ok(addresses)
}

/// Whether any function of the host's is bound to VFIO.
pub fn host_has_functions() -> bool {
    let mut nodes = fs::read_dir("/dev/vfio").into_iter().flatten().flatten();
    nodes.any(|node| node.file_name() != "vfio")
}
