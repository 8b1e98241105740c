//! The 16550 UART that carries the guest's console.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use turnstile_sys::{self as sys, Event};
use vm_superio::serial::{NoEvents, SerialState};

use crate::bus::BusDevice;

const MODEM_CONTROL: u8 = 4;
const REQUEST_TO_SEND: u8 = 1 << 1;
const LOOPBACK: u8 = 1 << 4;

/// When the UART takes input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowControl {
    /// Whenever its FIFO has room.
    None,
    /// Only while the guest raises RTS. Linux empties the FIFO when it probes and opens the
    /// port and raises RTS afterwards, so input that was typed ahead survives the boot.
    Rts,
}

/// What a snapshot holds of a [`Serial`]: its registers, and the input in its FIFO.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedSerial(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Clone)]
struct InterruptLine(Arc<Event>);

impl vm_superio::Trigger for InterruptLine {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.raise();
        Ok(())
    }
}

type Uart = vm_superio::Serial<InterruptLine, NoEvents, Vec<u8>>;

struct State {
    uart: Uart,
    flow_control: FlowControl,
    sender_waits: bool,
}

impl State {
    fn room(&mut self) -> usize {
        let control = self.uart.read(MODEM_CONTROL);
        let held_back = self.flow_control == FlowControl::Rts && control & REQUEST_TO_SEND == 0;
        if held_back || control & LOOPBACK != 0 { 0 } else { self.uart.fifo_capacity() }
    }
}

/// A serial port.
pub struct Serial {
    state: Mutex<State>,
    output: Box<dyn Fn(u8) + Send + Sync>,
    has_room: Event,
}

impl Serial {
    /// Makes a port that raises `interrupt`, and gives what the guest sends to `output`.
    /// `output` runs on a vCPU's thread, and may block to slow the guest down.
    pub fn new(
        interrupt: Event,
        flow_control: FlowControl,
        output: impl Fn(u8) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let uart = Uart::new(InterruptLine(Arc::new(interrupt)), Vec::new());
        Ok(Self {
            state: Mutex::new(State { uart, flow_control, sender_waits: false }),
            output: Box::new(output),
            has_room: Event::new()?,
        })
    }

    /// Offers `input` to the guest, and returns how much was taken. If that is not all of it,
    /// [`Self::has_room`] is raised when there is room again.
    pub fn receive(&self, input: &[u8]) -> usize {
        let mut state = sys::lock(&self.state);
        let fitting = &input[..state.room().min(input.len())];
        let taken = state.uart.enqueue_raw_bytes(fitting).unwrap_or(0);
        state.sender_waits = taken < input.len();
        taken
    }

    /// The event that says when [`Self::receive`] takes more.
    pub fn has_room(&self) -> &Event {
        &self.has_room
    }

    /// The state of the port.
    pub fn save(&self) -> SavedSerial {
        SavedSerial(sys::lock(&self.state).uart.state())
    }

    /// Takes the state of a saved port, and raises the interrupt that it had pending.
    pub fn restore(&self, saved: &SavedSerial) -> io::Result<()> {
        let uart = &mut sys::lock(&self.state).uart;
        let line = uart.interrupt_evt().clone();
        *uart = Uart::from_state(&saved.0, line, NoEvents, Vec::new())
            .map_err(|_| io::Error::other("the serial port has more input than its FIFO holds"))?;
        Ok(())
    }

    fn access<T>(&self, access: impl FnOnce(&mut Uart) -> T) -> T {
        let mut state = sys::lock(&self.state);
        let result = access(&mut state.uart);
        if state.sender_waits && state.room() > 0 {
            state.sender_waits = false;
            self.has_room.raise();
        }
        result
    }
}

impl BusDevice for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (Ok(register), [byte]) = (u8::try_from(offset), data) {
            *byte = self.access(|uart| uart.read(register));
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(register), &[byte]) = (u8::try_from(offset), data) else { return };
        let sent = self.access(|uart| {
            // Neither a vector nor the interrupt line can fail.
            let _ = uart.write(register, byte);
            uart.writer_mut().pop()
        });
        // Outside the lock, so that stalled output does not stall input too.
        if let Some(byte) = sent {
            (self.output)(byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const DATA: u64 = 0;

    fn read(serial: &Serial) -> u8 {
        let mut byte = [0];
        serial.read(DATA, &mut byte);
        byte[0]
    }

    #[test]
    fn input_waits_for_rts_and_then_for_room() {
        let serial = Serial::new(Event::new().unwrap(), FlowControl::Rts, drop).unwrap();
        let input: Vec<u8> = (1..=100).collect();
        assert_eq!(serial.receive(&input), 0);
        serial.write(MODEM_CONTROL.into(), &[REQUEST_TO_SEND]);
        assert_eq!(serial.has_room().take(), 1);

        assert_eq!(serial.receive(&input), 64);
        assert_eq!(serial.has_room().take(), 0);
        assert_eq!([read(&serial), read(&serial)], [1, 2]);
        assert_eq!(serial.has_room().take(), 1);
    }

    #[test]
    fn output_is_passed_on_unless_it_loops_back() {
        let (sender, sent) = mpsc::channel();
        let output = move |byte| sender.send(byte).unwrap();
        let serial = Serial::new(Event::new().unwrap(), FlowControl::None, output).unwrap();
        serial.write(DATA, b"a");
        serial.write(MODEM_CONTROL.into(), &[LOOPBACK]);
        serial.write(DATA, b"b");
        assert_eq!((sent.try_iter().collect::<Vec<_>>(), read(&serial)), (vec![b'a'], b'b'));
    }
}
