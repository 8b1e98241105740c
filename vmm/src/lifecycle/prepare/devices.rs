//! Checks and opens every virtio device, whatever its kind.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use turnstile_devices::pci::PciRoot;
use turnstile_init::setup::Setup;

use crate::arch::MmioSlot;
use crate::config::device::{OpenContext, OpenDevice};
use crate::config::{Transport, VmConfig};
use crate::error::Error;
use crate::memory::{HugePages, WindowRequest};
use crate::snapshot::Snapshot;

#[derive(Debug)]
pub(crate) struct PreparedDevice {
    pub(crate) id: String,
    /// The flag by which errors name the device.
    pub(super) setting: &'static str,
    pub(crate) opened: OpenDevice,
    /// The slot in which a restored guest knows the device.
    pub(crate) pci_slot: Option<usize>,
}

/// Returns the devices in the guest's order, and adds what they ask of PID 1 to `setup`.
pub(super) fn open(
    config: &mut VmConfig,
    mut files: BTreeMap<String, File>,
    cpus: u8,
    snapshot: Option<&Snapshot>,
    setup: &mut Setup,
    warnings: &mut Vec<String>,
) -> Result<Vec<PreparedDevice>, Error> {
    check_capacity(config, 0)?;

    let has_own_initrd = config.has_own_initrd();
    let devices = config.virtio.placed(config.root, has_own_initrd);
    let mut taken = BTreeSet::new();
    for device in &devices {
        device.config.check(device.setting, &mut taken)?;
        if !device.is_root {
            device.config.tell_pid_1(device.index, setup)?;
        }
    }

    let mut prepared = Vec::new();
    for device in devices {
        let saved = match snapshot {
            Some(snapshot) => Some(snapshot.device(&device.id)?),
            None => None,
        };
        let context = OpenContext {
            id: &device.id,
            setting: device.setting,
            is_root: device.is_root,
            cpus,
            file: files.remove(&device.id),
            saved,
            setup,
            warnings,
        };
        let opened = device.config.open(context)?;
        if let Some(resource) = device.config.host_resource() {
            log::debug!("{} is open: {resource:?}", device.id);
        }
        if opened.discards_ram && config.huge_pages == HugePages::Hugetlb {
            let problem = "a page that it gives back may be gone when the guest needs it again; \
                           leave out --huge-pages hugetlb";
            return Err(Error::setting(device.setting, problem));
        }
        if opened.discards_ram && config.prefault {
            let problem =
                "the guest faults again on the pages that it gives back; leave out --prefault";
            return Err(Error::setting(device.setting, problem));
        }
        let pci_slot = snapshot.and_then(|it| it.state.devices.get(&device.id)?.pci_slot);
        prepared.push(PreparedDevice { id: device.id, setting: device.setting, opened, pci_slot });
    }
    Ok(prepared)
}

pub(crate) fn window_requests(devices: &[PreparedDevice]) -> Vec<WindowRequest> {
    devices.iter().filter_map(|device| device.opened.window).collect()
}

/// Fails unless the transport has room for the VM's devices, and for `spare` more.
pub(super) fn check_capacity(config: &mut VmConfig, spare: usize) -> Result<(), Error> {
    let count = config.virtio.list().len() + config.passthrough.devices.len() + spare;
    let capacity = match config.transport {
        Transport::Pci => PciRoot::CAPACITY,
        Transport::Mmio => MmioSlot::all().count(),
    };
    if count > capacity {
        let problem = format!(
            "{count} disks and other devices are given, and this --transport takes {capacity}"
        );
        return Err(Error::setting("--disk", problem));
    }
    Ok(())
}
