//! The host bridge: one bus, reached through ports 0xCF8 and 0xCFC, ECAM, and windows for BARs.

use std::any::Any;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use turnstile_sys as sys;

use super::config::COMMAND;
use super::{ConfigSpace, Identity, MappedBar, PciDevice};
use crate::bus::{BusDevice, Space, read_from, value_of};

/// Red Hat's ID for a generic PCI Express host bridge, which no guest has quirks for.
const HOST_BRIDGE: Identity =
    Identity { vendor: 0x1b36, device: 0x0008, revision: 0, class: 0x0600 };

/// Where the slot's number starts in an ECAM offset.
const SLOT_SHIFT: u32 = 15;
const SLOTS: usize = 32;

/// Every slot is taken.
#[derive(Debug, thiserror::Error)]
#[error("the PCI bus has room for {} devices", PciRoot::CAPACITY)]
pub struct BusFull;

/// Bus 0 and its devices, which may come and go while the guest runs.
pub struct PciRoot {
    devices: [Mutex<Option<Box<dyn PciDevice>>>; SLOTS],
    /// The BARs of each slot that is taken. They are a copy, so that finding one device never waits
    /// for another's lock.
    bars: RwLock<[Option<Vec<MappedBar>>; SLOTS]>,
}

impl PciRoot {
    /// The slots that the host bridge leaves.
    pub const CAPACITY: usize = SLOTS - 1;

    /// A bus with the host bridge alone.
    pub fn new() -> Arc<Self> {
        let root = Self { devices: Default::default(), bars: RwLock::default() };
        // There is room on an empty bus.
        let _ = root.insert(HostBridge(ConfigSpace::new(HOST_BRIDGE)));
        Arc::new(root)
    }

    /// Puts `device` in the first free slot, and returns its number.
    pub fn insert(&self, device: impl PciDevice + 'static) -> Result<usize, BusFull> {
        self.insert_from(0, device)
    }

    /// Puts `device` in the first free slot from `first` on, and returns its number.
    pub fn insert_from(
        &self,
        first: usize,
        device: impl PciDevice + 'static,
    ) -> Result<usize, BusFull> {
        let mut bars = sys::write(&self.bars);
        let slot = (first..SLOTS).find(|&slot| bars[slot].is_none()).ok_or(BusFull)?;
        bars[slot] = Some(device.mapped_bars());
        drop(bars);
        *sys::lock(&self.devices[slot]) = Some(Box::new(device));
        Ok(slot)
    }

    /// Empties a slot. Its device is gone when this returns, whatever the guest was doing with it.
    pub fn remove(&self, slot: usize) {
        let Some(mut device) = self.devices.get(slot).and_then(|it| sys::lock(it).take()) else {
            return;
        };
        // A device that decodes nothing leaves nothing of its own with the hypervisor.
        device.write_config(COMMAND, &[0, 0]);
        drop(device);
        sys::write(&self.bars)[slot] = None;
    }

    /// Drops every device, for a guest that has stopped.
    pub fn clear(&self) {
        for device in &self.devices {
            *sys::lock(device) = None;
        }
    }

    /// Runs `change` on the function in `slot`, or returns `None` if that is no `D`.
    pub fn update<D: PciDevice, T>(
        &self,
        slot: usize,
        change: impl FnOnce(&mut D) -> T,
    ) -> Option<T> {
        let mut place = sys::lock(self.devices.get(slot)?);
        let device: &mut dyn Any = place.as_deref_mut()?;
        let device: &mut D = device.downcast_mut()?;
        let result = change(device);
        sys::write(&self.bars)[slot] = Some(device.mapped_bars());
        Some(result)
    }

    /// The eight ports from 0xCF8.
    pub fn config_ports(self: &Arc<Self>) -> Arc<dyn BusDevice> {
        Arc::new(ConfigPorts { root: Arc::clone(self), address: AtomicU32::new(0) })
    }

    /// The memory-mapped configuration space.
    pub fn ecam(self: &Arc<Self>) -> Arc<dyn BusDevice> {
        Arc::new(Ecam(Arc::clone(self)))
    }

    /// A window at `start` in `space`, within which the guest may place BARs.
    pub fn window(self: &Arc<Self>, space: Space, start: u64) -> Arc<dyn BusDevice> {
        Arc::new(Window { root: Arc::clone(self), space, start })
    }

    /// Gives `work` the device in `slot`, or returns `None` if the slot is empty.
    fn with_device(&self, slot: usize, work: impl FnOnce(&mut dyn PciDevice)) -> Option<()> {
        work(sys::lock(self.devices.get(slot)?).as_deref_mut()?);
        Some(())
    }

    fn read_config(&self, address: u64, data: &mut [u8]) {
        let len = data.len();
        let read = |(slot, register)| self.with_device(slot, |it| it.read_config(register, data));
        if decode(address, len).and_then(read).is_none() {
            data.fill(0xff);
        }
    }

    fn write_config(&self, address: u64, data: &[u8]) {
        if let Some((slot, register)) = decode(address, data.len()) {
            self.with_device(slot, |device| {
                device.write_config(register, data);
                sys::write(&self.bars)[slot] = Some(device.mapped_bars());
            });
        }
    }

    /// Gives `work` the device that answers at `address`, its BAR, and the offset into that.
    /// Only that device is locked meanwhile.
    fn with_bar(
        &self,
        space: Space,
        address: u64,
        work: impl FnOnce(&mut dyn PciDevice, u8, u64),
    ) -> Option<()> {
        let find = |bars: &[MappedBar]| {
            let bar = bars.iter().find(|bar| bar.space == space && bar.range.contains(&address))?;
            Some((bar.index, address - bar.range.start))
        };
        let (slot, (bar, offset)) = (0..)
            .zip(&*sys::read(&self.bars))
            .find_map(|(slot, bars)| Some((slot, find(bars.as_ref()?)?)))?;
        self.with_device(slot, |device| work(device, bar, offset))
    }
}

/// The slot and the register that an access at an ECAM offset means (PCI Express 4.0, 7.2.2).
fn decode(address: u64, len: usize) -> Option<(usize, usize)> {
    let address = usize::try_from(address).ok()?;
    let slot = address >> SLOT_SHIFT;
    let function = address >> 12 & 7;
    let register = address & 0xfff;
    if function == 0 && register % 4 + len <= 4 { Some((slot, register)) } else { None }
}

struct HostBridge(ConfigSpace);

impl PciDevice for HostBridge {
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.0.read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.0.write(offset, data);
    }

    fn mapped_bars(&self) -> Vec<MappedBar> {
        Vec::new()
    }

    fn read_bar(&mut self, _bar: u8, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&mut self, _bar: u8, _offset: u64, _data: &[u8]) {}
}

/// Configuration mechanism 1 (PCI Local Bus 3.0, 3.2.2.3.2).
struct ConfigPorts {
    root: Arc<PciRoot>,
    address: AtomicU32,
}

impl ConfigPorts {
    const DATA: u64 = 4;
    const ENABLE: u64 = 1 << 31;

    /// The ECAM offset that an access to the data port selects.
    fn target(&self, port: u64) -> Option<u64> {
        let address = u64::from(self.address.load(Ordering::Relaxed));
        let byte = port.checked_sub(Self::DATA)?;
        if address & Self::ENABLE == 0 {
            return None;
        }
        Some((address & 0xff_ff00) << 4 | address & 0xfc | byte)
    }
}

impl BusDevice for ConfigPorts {
    fn read(&self, port: u64, data: &mut [u8]) {
        if port < Self::DATA {
            read_from(&self.address.load(Ordering::Relaxed).to_le_bytes(), port, data);
        } else if let Some(target) = self.target(port) {
            self.root.read_config(target, data);
        } else {
            data.fill(0xff);
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        if port == 0 && data.len() == 4 {
            self.address.store(value_of(data), Ordering::Relaxed);
        } else if let Some(target) = self.target(port) {
            self.root.write_config(target, data);
        }
    }
}

/// Leaves out the host bridge's function. A guest needs that only to trust the ports, and would
/// spend a hundred exits on finding that it has no BAR and no capability.
struct Ecam(Arc<PciRoot>);

impl BusDevice for Ecam {
    fn read(&self, offset: u64, data: &mut [u8]) {
        match offset >> SLOT_SHIFT {
            0 => data.fill(0xff),
            _ => self.0.read_config(offset, data),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0.write_config(offset, data);
    }
}

struct Window {
    root: Arc<PciRoot>,
    space: Space,
    start: u64,
}

impl BusDevice for Window {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let address = self.start + offset;
        if self
            .root
            .with_bar(self.space, address, |it, bar, offset| it.read_bar(bar, offset, data))
            .is_none()
        {
            data.fill(0xff);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let address = self.start + offset;
        let mut doorbell = None;
        self.root.with_bar(self.space, address, |device, bar, offset| {
            doorbell = device.doorbell_at(bar, offset);
            if doorbell.is_none() {
                device.write_bar(bar, offset, data);
            }
        });
        if let Some(notifier) = doorbell {
            notifier.kick();
        }
    }
}
