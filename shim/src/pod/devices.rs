//! The disks and the host's PCI functions that come and go with a container.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::client::GuestClient;
use crate::guest::protocol::PodRequest;
use crate::spec::{Node, Spec};
use crate::vm::VmRequest;

/// A device in the guest. One that was added is taken away when this is dropped.
pub struct AttachedDevice {
    client: Arc<GuestClient>,
    id: String,
    is_added: bool,
}

impl AttachedDevice {
    pub fn disk(client: &Arc<GuestClient>, image: &Path) -> Result<Self> {
        Ok(Self { client: Arc::clone(client), id: client.vm.add_disk(image)?, is_added: true })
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

    /// The device's disks, for a container that was granted the IOMMU group `group`.
    pub fn nodes(&self, group: u32) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        for path in self.disks()? {
            let (major, minor) = self.client.query(&PodRequest::ReadDeviceNumbers(path.clone()))?;
            nodes.push(Node { path: path.display().to_string(), major, minor, group });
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

/// The group and the address of each function that a container is granted, apart from bridges.
pub fn granted(spec: &Spec) -> Result<Vec<(u32, String)>> {
    let mut functions = Vec::new();
    for group in spec.vfio_groups() {
        let members = PathBuf::from(format!("/sys/kernel/iommu_groups/{group}/devices")).read_dir();
        let members = members.with_context(|| format!("linux.devices: /dev/vfio/{group}"))?;
        for member in members.flatten() {
            let driver = member.path().join("driver").read_link().unwrap_or_default();
            if driver.to_string_lossy().contains("vfio") {
                functions.push((group, member.file_name().to_string_lossy().into_owned()));
            }
        }
    }
    Ok(functions)
}
