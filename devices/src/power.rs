//! The one-byte registers through which a guest ends its run.

use std::sync::Arc;

use crate::bus::BusDevice;

/// What the guest asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerEvent {
    /// The guest entered ACPI's S5.
    PowerOff,
    /// The guest pulsed the reset line.
    Reset,
    /// The guest's kernel panicked.
    Panic,
}

/// Told of a [`PowerEvent`], on the thread of the vCPU that caused it.
pub type PowerListener = Arc<dyn Fn(PowerEvent) + Send + Sync>;

/// The i8042 command that pulses the reset line.
pub const I8042_RESET: u8 = 0xfe;

/// The sleep type that the DSDT declares for S5.
pub const S5_SLEEP_TYPE: u8 = 5;

// ACPI 6.5, 4.8.3.7: Sleep Control and Status Registers.
const SLEEP_TYPE_SHIFT: u8 = 2;
const SLEEP_TYPE_MASK: u8 = 0b111 << SLEEP_TYPE_SHIFT;
const SLEEP_ENABLE: u8 = 1 << 5;

const PVPANIC_PANICKED: u8 = 1 << 0;

/// A register that raises one event when the bits under a mask are written with one value.
pub struct PowerRegister {
    reads_as: u8,
    mask: u8,
    trigger: u8,
    event: PowerEvent,
    listener: PowerListener,
}

impl PowerRegister {
    /// The keyboard controller's command port. It reads as idle, and knows the reset alone.
    pub fn i8042(listener: PowerListener) -> Self {
        Self { reads_as: 0, mask: 0xff, trigger: I8042_RESET, event: PowerEvent::Reset, listener }
    }

    /// The sleep control and status register of hardware-reduced ACPI.
    pub fn acpi_sleep(listener: PowerListener) -> Self {
        Self {
            reads_as: 0,
            mask: SLEEP_ENABLE | SLEEP_TYPE_MASK,
            trigger: SLEEP_ENABLE | (S5_SLEEP_TYPE << SLEEP_TYPE_SHIFT),
            event: PowerEvent::PowerOff,
            listener,
        }
    }

    /// A pvpanic port. A read gives the events that it understands.
    pub fn pvpanic(listener: PowerListener) -> Self {
        Self {
            reads_as: PVPANIC_PANICKED,
            mask: PVPANIC_PANICKED,
            trigger: PVPANIC_PANICKED,
            event: PowerEvent::Panic,
            listener,
        }
    }
}

impl BusDevice for PowerRegister {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        data.fill(self.reads_as);
    }

    fn write(&self, _offset: u64, data: &[u8]) {
        if data.first().is_some_and(|value| value & self.mask == self.trigger) {
            (self.listener)(self.event);
        }
    }
}
