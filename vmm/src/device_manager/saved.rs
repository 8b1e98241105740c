//! Saves and restores every virtio device, with its transport.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::{MmioTransport, PciTransport, SavedMmio, SavedPci, VirtioHandle};
use turnstile_sys::{self as sys, Context};

use super::DeviceManager;
use crate::config::saved::{SaveContext, Saver};

/// What a snapshot holds of one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeviceSnapshot {
    transport: SavedTransport,
    #[serde(default)]
    pub(crate) pci_slot: Option<usize>,
    /// What the device's [`Saver`] returned.
    pub(crate) host: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedTransport {
    Pci(SavedPci),
    Mmio(SavedMmio),
}

impl DeviceSnapshot {
    pub(crate) fn has_requests_in_flight(&self) -> bool {
        match &self.transport {
            SavedTransport::Pci(saved) => saved.has_requests_in_flight(),
            SavedTransport::Mmio(saved) => saved.has_requests_in_flight(),
        }
    }
}

/// A copy of a device's entry, so that the table is not locked while the device is saved.
struct Entry {
    id: String,
    handle: VirtioHandle,
    pci_slot: Option<usize>,
    mmio: Weak<MmioTransport>,
    saver: Option<Arc<dyn Saver>>,
}

impl DeviceManager {
    /// The IDs of the devices that need a file in a snapshot, or why there can be none.
    pub(crate) fn snapshot_file_names(&self) -> Result<Vec<String>, String> {
        for (id, device) in sys::lock(&self.devices).iter() {
            if device.pci_slot.is_some() && device.virtio.is_none() {
                return Err(format!("{id} is passed through, and its state is in the hardware"));
            }
        }
        let mut names = Vec::new();
        for Entry { id, saver, .. } in self.entries() {
            let Some(saver) = saver else { continue };
            if let Some(reason) = saver.refusal() {
                return Err(format!("{id}: {reason}"));
            }
            if saver.needs_file() {
                names.push(id);
            }
        }
        Ok(names)
    }

    /// The ID of a device that has joined the running guest, and so is not in its configuration.
    pub(crate) fn first_added(&self) -> Option<String> {
        let devices = sys::lock(&self.devices);
        devices.iter().find(|(_, device)| device.is_removable).map(|(id, _)| id.clone())
    }

    /// Unlocks the images that stay in their place, or locks them all again. Fails with the ID of
    /// a device whose image it cannot have.
    pub(crate) fn set_images_locked(&self, is_locked: bool) -> Result<(), (String, io::Error)> {
        for Entry { id, handle, saver, .. } in self.entries() {
            if let Some(saver) = saver {
                saver.set_locked(&handle, is_locked).map_err(|error| (id, error))?;
            }
        }
        Ok(())
    }

    /// Saves the suspended devices, and adds the earlier files that they rely on to `kept`.
    pub(crate) fn save(
        &self,
        files: &BTreeMap<String, File>,
        kept: &mut Vec<(String, File)>,
    ) -> io::Result<BTreeMap<String, DeviceSnapshot>> {
        let mut devices = BTreeMap::new();
        for entry in self.entries() {
            let Entry { id, handle, .. } = &entry;
            let mut host = serde_json::Value::Null;
            if let Some(saver) = &entry.saver {
                let mut context =
                    SaveContext { id, device: handle, file: files.get(id), kept: Vec::new() };
                host = saver.save(&mut context).context(format!("save {id}"))?;
                kept.append(&mut context.kept);
            }
            let transport = self.save_transport(&entry).context(format!("save {id}"))?;
            devices.insert(entry.id, DeviceSnapshot { transport, pci_slot: entry.pci_slot, host });
        }
        Ok(devices)
    }

    /// Gives each new device its saved state, and leaves it suspended.
    pub(crate) fn restore(&self, saved: &BTreeMap<String, DeviceSnapshot>) -> io::Result<()> {
        for entry in self.entries() {
            let restored = match saved.get(&entry.id) {
                Some(saved) => self.restore_transport(&entry, &saved.transport),
                None => Err(io::Error::other("the snapshot has no state for it")),
            };
            restored.context(format!("restore {}", entry.id))?;
        }
        Ok(())
    }

    fn save_transport(&self, entry: &Entry) -> io::Result<SavedTransport> {
        match entry.mmio.upgrade() {
            Some(transport) => transport.save().map(SavedTransport::Mmio),
            None => self.with_pci(entry, |transport| transport.save()).map(SavedTransport::Pci),
        }
    }

    fn restore_transport(&self, entry: &Entry, saved: &SavedTransport) -> io::Result<()> {
        match saved {
            SavedTransport::Mmio(saved) => entry.mmio.upgrade().ok_or_else(absent)?.restore(saved),
            SavedTransport::Pci(saved) => {
                self.with_pci(entry, |transport| transport.restore(saved))
            }
        }
    }

    fn with_pci<T>(
        &self,
        entry: &Entry,
        work: impl FnOnce(&mut PciTransport) -> io::Result<T>,
    ) -> io::Result<T> {
        let (root, slot) = self.pci_root.as_ref().zip(entry.pci_slot).ok_or_else(absent)?;
        root.update(slot, work).ok_or_else(absent)?
    }

    fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (id, device) in sys::lock(&self.devices).iter() {
            if let Some((handle, _)) = &device.virtio {
                entries.push(Entry {
                    id: id.clone(),
                    handle: handle.clone(),
                    pci_slot: device.pci_slot,
                    mmio: device.mmio.clone(),
                    saver: device.saver.clone(),
                });
            }
        }
        entries
    }
}

fn absent() -> io::Error {
    io::Error::other("it is not on that transport")
}
