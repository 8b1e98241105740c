//! Keeps a VM's devices by ID, from the moment each is added until the VM ends.
//!
//! The manager knows two sorts of device: virtio ones, whatever their kind, and the host's own
//! functions, which `vfio` passes through. `hot_plug` adds either sort to a running guest.

mod bus;
mod context;
mod hot_plug;
mod saved;
pub(crate) mod vfio;

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use bus::{AttachTime, DeviceBus};
pub(crate) use context::VmContext;
pub(crate) use hot_plug::GuestDrivers;
pub(crate) use saved::DeviceSnapshot;
use turnstile_devices::counters::DeviceCounters;
use turnstile_devices::pci::PciRoot;
use turnstile_devices::rate_limit::{Limiter, Limits};
use turnstile_devices::virtio::{MmioTransport, VirtioHandle};
use turnstile_devices::window::Window;
use turnstile_sys as sys;
use vfio::{FunctionLease, VfioHotplug, VfioResources};

use crate::arch::{Board, Platform};
use crate::config::Transport;
use crate::config::device::{BuildContext, BuiltDevice, OpenDevice};
use crate::config::saved::Saver;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::kvm::SpareVcpu;
use crate::memory::{Collapser, Windows};

pub(crate) struct DeviceManager {
    /// Locked only for a moment, so that a pause or a resume never waits for a hot-plug.
    devices: Mutex<BTreeMap<String, Device>>,
    /// Locked for the whole of a hot-plug, which waits for the guest. `None` once the VM has ended.
    attachments: Mutex<Option<Attachments>>,
    pci_root: Option<Arc<PciRoot>>,
    ending: Arc<EndLatch>,
}

/// What the manager keeps of one device. The device itself belongs to its bus.
#[derive(Default)]
struct Device {
    pci_slot: Option<usize>,
    /// The transport, unless the device is on the PCI bus.
    mmio: Weak<MmioTransport>,
    is_removable: bool,
    window: Option<Arc<Window>>,
    saver: Option<Arc<dyn Saver>>,
    virtio: Option<(VirtioHandle, Arc<DeviceCounters>)>,
    /// Each limiter comes with what it adds to the device's ID, such as `-rx`.
    limiters: Vec<(&'static str, Arc<Limiter>)>,
    /// What a function that was hot-plugged holds of VFIO.
    _lease: Option<FunctionLease>,
}

/// All that it takes to add a device.
struct Attachments {
    vm: VmContext,
    bus: DeviceBus,
    drivers: GuestDrivers,
    vfio_hotplug: VfioHotplug,
    boot_groups: vfio::BootGroups,
}

impl DeviceManager {
    pub(crate) fn new(
        vm: VmContext,
        platform: Arc<Platform>,
        transport: Transport,
        high_pci_window: Range<u64>,
        drivers: GuestDrivers,
        vfio_hotplug: VfioHotplug,
    ) -> io::Result<Self> {
        let bus = DeviceBus::new(platform, transport, &vm, high_pci_window)?;
        Ok(Self {
            devices: Mutex::default(),
            pci_root: bus.pci_root.clone(),
            ending: Arc::clone(&vm.ending),
            attachments: Mutex::new(Some(Attachments {
                vm,
                bus,
                drivers,
                vfio_hotplug,
                boot_groups: vfio::BootGroups::default(),
            })),
        })
    }

    /// Builds a device that the guest boots with, and returns its host side if it has one.
    pub(crate) fn add_virtio(
        &self,
        id: &str,
        device: OpenDevice,
        pci_slot: Option<usize>,
        window: Option<Arc<Window>>,
        spare_vcpu: &SpareVcpu,
    ) -> Result<Option<Box<dyn Any>>, Error> {
        self.with_attachments(|attachments| {
            let mut built = attachments.build(id, device, window.clone(), spare_vcpu)?;
            let host_side = built.host_side.take();
            self.insert_virtio(attachments, id, built, window, AttachTime::AtBoot { pci_slot })?;
            Ok(host_side)
        })
    }

    /// Passes through the functions that the guest boots with. Pinned pages cannot be made huge, so
    /// that takes over the work of `collapser`.
    pub(crate) fn add_passthrough(
        &self,
        resources: VfioResources,
        windows: &Windows,
        collapser: &mut Option<Collapser>,
    ) -> Result<(), Error> {
        self.with_attachments(|attachments| {
            let Attachments { vm, bus, vfio_hotplug, boot_groups, .. } = attachments;
            let dma = vfio_hotplug.dma_regions();
            for (id, slot) in boot_groups.attach(resources, dma, vm, bus, windows, collapser)? {
                self.insert(&id, Device { pci_slot: Some(slot), ..Device::default() });
            }
            Ok(())
        })
    }

    /// Lets [`Self::set_limits`] reach a device that the platform has by itself.
    pub(crate) fn add_limiter(&self, id: &str, limiter: Arc<Limiter>) {
        self.insert(id, Device { limiters: vec![("", limiter)], ..Device::default() });
    }

    /// The devices' places, for the firmware's tables.
    pub(crate) fn board(&self) -> Result<Board, Error> {
        self.with_attachments(|attachments| Ok(attachments.bus.board.clone()))
    }

    /// The counters of every virtio device, each with its ID.
    pub(crate) fn virtio_counters(&self) -> Vec<(String, Arc<DeviceCounters>)> {
        self.virtio_devices().into_iter().map(|(id, _, counters)| (id, counters)).collect()
    }

    /// Completes the I/O in flight, and keeps all virtio devices off the guest's memory.
    pub(crate) fn suspend(&self) -> io::Result<()> {
        for (id, handle, _) in self.virtio_devices() {
            handle.suspend().context(format!("suspend {id}"))?;
        }
        Ok(())
    }

    pub(crate) fn resume(&self) -> io::Result<()> {
        for (id, handle, _) in self.virtio_devices() {
            handle.resume().context(format!("resume {id}"))?;
        }
        Ok(())
    }

    pub(crate) fn virtio_handle(&self, id: &str) -> Result<VirtioHandle, Error> {
        self.ending.check()?;
        let found = self.virtio_devices().into_iter().find(|(other, ..)| other == id);
        let (_, handle, _) = found.ok_or_else(|| unknown_device(id))?;
        Ok(handle)
    }

    /// `name` is a device's ID, followed by the direction if the device has two limiters.
    pub(crate) fn set_limits(&self, name: &str, limits: Limits) -> Result<(), Error> {
        self.ending.check()?;
        for (id, device) in sys::lock(&self.devices).iter() {
            for (suffix, limiter) in &device.limiters {
                if name.strip_suffix(suffix) == Some(id) {
                    limiter.set(limits);
                    return Ok(());
                }
            }
        }
        Err(unknown_device(name))
    }

    /// Waits for the I/O in flight and closes every device. The vCPUs must have stopped.
    pub(crate) fn close(&self) {
        // This comes before the lock, whose holder may be waiting for the agent until vsock closes.
        // Passed-through functions must also close before their groups do.
        if let Some(root) = &self.pci_root {
            root.clear();
        }
        let attachments = sys::lock(&self.attachments).take();
        sys::lock(&self.devices).clear();
        drop(attachments);
    }

    fn with_attachments<T>(
        &self,
        work: impl FnOnce(&mut Attachments) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match sys::lock(&self.attachments).as_mut() {
            Some(attachments) => work(attachments),
            None => Err(Error::Ended(self.ending.wait().clone())),
        }
    }

    fn insert_virtio(
        &self,
        attachments: &mut Attachments,
        id: &str,
        built: BuiltDevice,
        window: Option<Arc<Window>>,
        arrives: AttachTime,
    ) -> Result<(), Error> {
        let Attachments { vm, bus, .. } = attachments;
        let limiters = built.device.limiters();
        let placed = bus.add_virtio(id, built.device, arrives, vm).context("create a device")?;
        vm.meter.add_device(id, (built.probe)(Arc::clone(&placed.counters)));
        let device = Device {
            pci_slot: placed.pci_slot,
            mmio: placed.mmio,
            window,
            saver: built.saver,
            is_removable: arrives == AttachTime::ByHotPlug,
            virtio: Some((placed.handle, placed.counters)),
            limiters,
            _lease: None,
        };
        self.insert(id, device);
        Ok(())
    }

    fn insert(&self, id: &str, device: Device) {
        sys::lock(&self.devices).insert(id.into(), device);
    }

    /// A copy, so that the table is not locked while a device waits for its I/O.
    fn virtio_devices(&self) -> Vec<(String, VirtioHandle, Arc<DeviceCounters>)> {
        let mut found = Vec::new();
        for (id, device) in sys::lock(&self.devices).iter() {
            if let Some((handle, counters)) = device.virtio.clone() {
                found.push((id.clone(), handle, counters));
            }
        }
        found
    }
}

impl Drop for DeviceManager {
    fn drop(&mut self) {
        self.close();
    }
}

impl Attachments {
    fn build(
        &self,
        id: &str,
        device: OpenDevice,
        window: Option<Arc<Window>>,
        spare_vcpu: &SpareVcpu,
    ) -> Result<BuiltDevice, Error> {
        let VmContext { kvm_vm, ram, threads, ending, .. } = &self.vm;
        let huge_pages = self.vm.huge_pages;
        let context = BuildContext {
            id: id.into(),
            kvm_vm,
            ram,
            huge_pages,
            threads,
            ending,
            window,
            spare_vcpu,
        };
        Ok((device.build)(context).context("create a device")?)
    }
}

fn unknown_device(id: &str) -> Error {
    Error::setting("ID", format!("the VM has no device {id}"))
}
