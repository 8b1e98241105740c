//! An open device as a function on the guest's bus.

mod bars;
mod deferred;
mod interrupts;
mod view;

use std::io;
use std::sync::{Arc, OnceLock};

use bars::Bars;
pub use deferred::DeferredFunction;
use interrupts::Interrupts;
use view::{POWER, View};

use super::device::CONFIG;
use super::{Bar, Counters, Device, DirectAccess};
use crate::hypervisor::{Gsi, Hypervisor};
use crate::pci::config::COMMAND;
use crate::pci::{MappedBar, PciDevice};

const COMMAND_MEMORY: u8 = 1 << 1;
const COMMAND_BUS_MASTER: u8 = 1 << 2;
/// From the start of its capability (PCI Power Management 1.2, 3.2.4).
const POWER_CONTROL: usize = 4;
const POWER_STATE: u8 = 0b11;
const D3: u8 = 3;

/// How a device is joined to its VM.
pub struct FunctionConfig {
    /// Each BAR, and its address until the guest moves it.
    pub bars: Vec<(Bar, u64)>,
    /// The line for INTx, which others may share.
    pub intx: Gsi,
    /// Routes the device's MSI and MSI-X interrupts.
    pub hypervisor: Arc<dyn Hypervisor>,
    /// Maps the device's BARs, and delivers its INTx.
    pub access: Arc<dyn DirectAccess>,
    /// Set once mapping the guest's memory for DMA is over, to whether it worked.
    pub is_mapped: Arc<OnceLock<bool>>,
    /// The device's counters.
    pub counters: Arc<Counters>,
    /// Told if its interrupts cannot be set up, for which a driver would wait for ever.
    pub on_failure: Box<dyn Fn(io::Error) + Send>,
}

/// A real device, for the guest's driver.
pub struct Function {
    view: View,
    // The BARs and the interrupts are dropped while the device is still open.
    bars: Bars,
    interrupts: Interrupts,
    device: Device,
    config: FunctionConfig,
    is_decoding: bool,
}

impl Function {
    /// The function starts with its BARs assigned, and with decoding and bus mastering off.
    pub fn new(device: Device, config: FunctionConfig) -> io::Result<Self> {
        device.write(CONFIG, COMMAND as u64, &[0, 0]);
        let len = usize::try_from(device.region_len(CONFIG)).map_err(io::Error::other)?;
        let mut view = View::new(len, |offset| {
            let mut word = [0; 4];
            device.read(CONFIG, offset as u64, &mut word);
            u32::from_le_bytes(word)
        });
        let interrupts = Interrupts::new(&device, &mut view, &config)?;
        let access = Arc::clone(&config.access);
        let bars = Bars::new(&config.bars, interrupts.trapped(), &device, &mut view, access);
        Ok(Self { view, bars, interrupts, device, config, is_decoding: false })
    }

    fn sync_interrupts(&mut self) {
        if let Err(error) = self.interrupts.sync(&self.view, &self.device) {
            (self.config.on_failure)(error);
        }
    }

    fn read_byte(&self, offset: usize) -> u8 {
        let mut byte = [0];
        self.device.read(CONFIG, offset as u64, &mut byte);
        byte[0]
    }
}

impl PciDevice for Function {
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.config.counters.config_accesses.add(1);
        self.view.read(offset, data, |data| self.device.read(CONFIG, offset as u64, data));
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config.counters.config_accesses.add(1);
        // DMA to a page that is not mapped yet would be dropped silently.
        let byte = data.first().copied().unwrap_or(0);
        let is_command = offset == COMMAND;
        let masters = is_command && byte & COMMAND_BUS_MASTER != 0;
        if masters && !self.config.is_mapped.wait() {
            return;
        }
        // The BARs are unmapped first, or another vCPU would fault on one that has gone.
        let power = self.view.capability(POWER).map(|capability| capability + POWER_CONTROL);
        if is_command && byte & COMMAND_MEMORY == 0
            || Some(offset) == power && byte & POWER_STATE == D3
        {
            self.bars.sync(&self.view, false);
        }
        self.view
            .write(offset, data, |offset, data| self.device.write(CONFIG, offset as u64, data));
        if is_command || Some(offset) == power {
            self.is_decoding = self.read_byte(COMMAND) & COMMAND_MEMORY != 0
                && power.is_none_or(|power| self.read_byte(power) & POWER_STATE != D3);
        }
        if masters {
            self.bars.sync(&self.view, self.is_decoding);
            self.bars.map_all();
        }
        self.bars.sync(&self.view, self.is_decoding);
        self.sync_interrupts();
    }

    fn mapped_bars(&self) -> Vec<MappedBar> {
        self.bars.decoded().to_vec()
    }

    fn read_bar(&mut self, bar: u8, offset: u64, data: &mut [u8]) {
        self.config.counters.register_accesses.add(1);
        if !self.interrupts.read_bar(bar, offset, data) {
            self.bars.map(bar);
            self.device.read(bar, offset, data);
        }
    }

    fn write_bar(&mut self, bar: u8, offset: u64, data: &[u8]) {
        self.config.counters.register_accesses.add(1);
        match self.interrupts.write_bar(bar, offset, data) {
            Ok(true) => self.sync_interrupts(),
            Ok(false) => {
                self.bars.map(bar);
                self.device.write(bar, offset, data);
            }
            Err(error) => (self.config.on_failure)(error),
        }
    }
}
