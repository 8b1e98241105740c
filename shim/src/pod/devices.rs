//! The disks and the host's PCI functions that come and go with a container.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::client::GuestClient;
use crate::guest::PodRequest;
use crate::spec::{Node, Spec};
use crate::vm::Request;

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

    /// The VM may have had it from the start.
    pub fn function(client: &Arc<GuestClient>, address: &str) -> Result<Self> {
        Self::new(client, &Request::FindDevice(address.into()))
            .or_else(|_| Self::new(client, &Request::AddDevice(address.into())))
    }

    fn new(client: &Arc<GuestClient>, request: &Request) -> Result<Self> {
        let is_added = !matches!(request, Request::FindDevice(_));
        Ok(Self { client: Arc::clone(client), id: client.vm.ask(request)?, is_added })
    }

    /// Its block devices in the guest.
    pub fn disks(&self) -> Result<Vec<PathBuf>> {
        self.client.vm.ask(&Request::DisksOf(self.id.clone()))
    }

    /// The same, for a container that was granted the IOMMU group `group`.
    pub fn nodes(&self, group: u32) -> Result<Vec<Node>> {
        let numbers = self.client.order(&PodRequest::ReadNumbers(self.disks()?))?;
        let node = |(path, numbers): (String, String)| {
            let (major, minor) = numbers.split_once(':')?;
            Some(Node { path, major: major.parse().ok()?, minor: minor.parse().ok()?, group })
        };
        Ok(numbers.into_iter().filter_map(node).collect())
    }
}

impl Drop for AttachedDevice {
    fn drop(&mut self) {
        let remove = || self.client.vm.ask::<()>(&Request::Remove(self.id.clone()));
        if let Some(Err(error)) = self.is_added.then(remove) {
            // The host is about to give it to another pod, or to delete it.
            self.client.vm.kill_handle.pull(&format!("it keeps {}: {error:#}", self.id));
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
