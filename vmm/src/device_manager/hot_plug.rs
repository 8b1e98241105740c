//! Adds devices to the PCI bus of a running guest, and takes them away.
//!
//! The agent has the guest's kernel look for them and let go of them, so there is no hot-plug
//! controller for every guest to find while it boots. In a guest without the agent its user does
//! that, as with Firecracker.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use log::debug;
use turnstile_devices::window::Window;
use turnstile_init::protocol::DeviceRequest;
use turnstile_init::setup::{self, Setup};
use turnstile_initramfs::Modules;
use turnstile_sys as sys;

use super::bus::AttachTime;
use super::{Attachments, Device, DeviceManager, unknown_device};
use crate::agent::Agent;
use crate::config::PciDevice;
use crate::config::device::{DeviceConfig, OpenContext};
use crate::error::{Context, Error};
use crate::kvm::SpareVcpu;
use crate::memory::WindowRequest;

/// How long the guest's driver for a virtio device may take. It has no hardware to wait for.
const VIRTIO_DRIVER_TIMEOUT: Duration = Duration::from_mins(1);

/// The modules of the guest's kernel, and which of them the guest has been sent.
pub(crate) struct GuestDrivers {
    modules: Option<Modules>,
    sent: BTreeSet<String>,
}

impl DeviceManager {
    /// Adds a device that needs no window and no server, and returns its ID. The guest's errors
    /// call the device `name`.
    pub(crate) fn hot_add_virtio(
        &self,
        config: &dyn DeviceConfig,
        name: String,
        file: Option<File>,
        agent: &Agent,
    ) -> Result<String, Error> {
        self.with_attachments(|attachments| {
            let (id, device_id) = self.plug_virtio(attachments, config, file)?;
            let modalias = format!("virtio:d{device_id:08X}v00001AF4");
            let device = setup::Device {
                slot: self.pci_slot(&id)?,
                name,
                addresses: Vec::new(),
                gateways: Vec::new(),
                timeout: VIRTIO_DRIVER_TIMEOUT,
            };
            self.announce(attachments, &id, device, Some(&modalias), agent)?;
            Ok(id)
        })
    }

    /// Adds a device of which the guest is not told, and returns its ID.
    pub(crate) fn plug(&self, config: &dyn DeviceConfig, file: File) -> Result<String, Error> {
        self.with_attachments(|attachments| {
            Ok(self.plug_virtio(attachments, config, Some(file))?.0)
        })
    }

    /// Takes a device away, whether or not the guest has let go of it.
    pub(crate) fn unplug(&self, id: &str) -> Result<(), Error> {
        self.with_attachments(|attachments| {
            self.remove(attachments, id, self.pci_slot(id)?);
            Ok(())
        })
    }

    /// Returns the device's ID, and that of its kind in the virtio specification.
    fn plug_virtio(
        &self,
        attachments: &mut Attachments,
        config: &dyn DeviceConfig,
        file: Option<File>,
    ) -> Result<(String, u32), Error> {
        let id = self.free_id(|index| config.id(index));
        let setting = config.setting();
        config.check(setting, &mut BTreeSet::new())?;
        let mut warnings = Vec::new();
        let opened = config.open(OpenContext {
            id: &id,
            setting,
            is_root: false,
            cpus: attachments.vm.cpus,
            file,
            saved: None,
            setup: &mut Setup::default(),
            warnings: &mut warnings,
        })?;
        for warning in warnings {
            log::warn!("{warning}");
        }
        if opened.server.is_some() && !attachments.vm.is_sealed {
            let problem = "a vhost-user device can join only a VM that has started with one";
            return Err(Error::setting(setting, problem));
        }
        let mut window = None;
        if let Some(request) = opened.window {
            window = Some(self.add_window(attachments, request).context("place the device")?);
        }
        let built = attachments.build(&id, opened, window.clone(), &SpareVcpu::default());
        let inserted = built.and_then(|built| {
            let device_id = built.device.device_id();
            self.insert_virtio(attachments, &id, built, window.clone(), AttachTime::ByHotPlug)?;
            Ok((id, device_id))
        });
        if let (Err(_), Some(window)) = (&inserted, &window) {
            remove_window(attachments, window);
        }
        inserted
    }

    fn add_window(
        &self,
        attachments: &Attachments,
        request: WindowRequest,
    ) -> io::Result<Arc<Window>> {
        let mut taken = Vec::new();
        for device in sys::lock(&self.devices).values() {
            taken.extend(device.window.as_deref().map(Window::guest_range));
        }
        let lowest = attachments.bus.board.high_pci_window.end;
        let window = Arc::new(request.place_among(lowest, &taken)?);
        attachments.vm.kvm_vm.add_window(&window, &request)?;
        Ok(window)
    }

    /// Passes a function through, and returns its ID.
    pub(crate) fn hot_add_passthrough(
        &self,
        config: &PciDevice,
        agent: &Agent,
    ) -> Result<String, Error> {
        self.with_attachments(|attachments| {
            let id = self.free_id(super::vfio::device_id);
            attachments.vm.ram.add_unlogged_writer();
            let opened = attachments.vfio_hotplug.open(config, &attachments.vm)?;
            let slot =
                attachments.bus.add_function(&id, opened.function).context("add a device")?;
            let device = config.for_pid_1(slot, opened.probe.counters.address().to_string());
            attachments.vm.meter.add_device(&id, opened.probe);
            let entry = Device {
                pci_slot: Some(slot),
                is_removable: true,
                _lease: Some(opened.lease),
                ..Device::default()
            };
            self.insert(&id, entry);
            self.announce(attachments, &id, device, opened.modalias.as_deref(), agent)?;
            Ok(id)
        })
    }

    pub(crate) fn disks_of(&self, id: &str, agent: &Agent) -> Result<Vec<PathBuf>, Error> {
        // The lock keeps another device from taking the slot meanwhile.
        self.with_attachments(|_| {
            agent.request_device(&DeviceRequest::ListDisks { slot: self.pci_slot(id)? })
        })
    }

    pub(crate) fn hot_remove(&self, id: &str, agent: &Agent) -> Result<(), Error> {
        self.with_attachments(|attachments| {
            let slot = self.pci_slot(id)?;
            if !sys::lock(&self.devices).get(id).is_some_and(|device| device.is_removable) {
                return Err(Error::setting(
                    "ID",
                    format!("{id} was there from the start, and stays"),
                ));
            }
            agent.request_device(&DeviceRequest::Remove { slot })?;
            self.remove(attachments, id, slot);
            Ok(())
        })
    }

    fn pci_slot(&self, id: &str) -> Result<usize, Error> {
        let slot = sys::lock(&self.devices).get(id).and_then(|device| device.pci_slot);
        slot.ok_or_else(|| unknown_device(id))
    }

    /// IDs are used again, so that the accounts of threads do not grow without end.
    fn free_id(&self, id_for: impl Fn(usize) -> String) -> String {
        let devices = sys::lock(&self.devices);
        id_for((0..devices.len()).take_while(|index| devices.contains_key(&id_for(*index))).count())
    }

    /// Has the guest take up a device. One that the guest cannot use is removed again.
    fn announce(
        &self,
        attachments: &mut Attachments,
        id: &str,
        device: setup::Device,
        modalias: Option<&str>,
        agent: &Agent,
    ) -> Result<(), Error> {
        let slot = device.slot;
        let outcome = attachments.drivers.send_with(device, modalias, agent);
        if outcome.is_err() {
            if let Err(error) = agent.request_device(&DeviceRequest::Remove { slot }) {
                debug!("the guest did not let go of {id}, which it could not use: {error}");
            }
            self.remove(attachments, id, slot);
        }
        outcome
    }

    fn remove(&self, attachments: &Attachments, id: &str, slot: usize) {
        attachments.vm.meter.remove_device(id);
        if let Some(root) = &self.pci_root {
            root.remove(slot);
        }
        let device = sys::lock(&self.devices).remove(id);
        if let Some(window) = device.and_then(|device| device.window) {
            remove_window(attachments, &window);
        }
        debug!("{id} is removed");
    }
}

/// Takes a window from the guest, and the file from behind it.
fn remove_window(attachments: &Attachments, window: &Window) {
    let Range { start, end } = window.guest_range();
    let removed = attachments.vm.kvm_vm.remove_slot(start);
    if let Err(error) = removed.and_then(|()| window.unmap(0, end - start)) {
        log::warn!("a device has gone, but its image is still mapped: {error}");
    }
}

impl GuestDrivers {
    pub(crate) fn new(modules: Option<Modules>) -> Self {
        Self { modules, sent: BTreeSet::new() }
    }

    /// Tells the guest of `device`, with the modules for `modalias` that it does not have yet.
    fn send_with(
        &mut self,
        device: setup::Device,
        modalias: Option<&str>,
        agent: &Agent,
    ) -> Result<(), Error> {
        let mut drivers = Vec::new();
        if let Some(modules) = &self.modules
            && let Some(modalias) = modalias
        {
            drivers = modules
                .read_drivers(modalias, &self.sent)
                .map_err(|error| Error::setting("--kernel", error))?;
        }
        let (names, modules): (Vec<_>, _) = drivers.into_iter().unzip();
        debug!("the guest is told of {}, with the modules {names:?}", device.name);
        agent.request_device(&DeviceRequest::Add { device, modules })?;
        self.sent.extend(names);
        Ok(())
    }
}
