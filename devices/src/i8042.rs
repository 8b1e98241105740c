//! A PC's keyboard controller, with a keyboard whose only keys are Ctrl, Alt and Del, and no mouse.
//!
//! Every command that Linux's `i8042.c` and `atkbd.c` send is answered at once, since they wait up to
//! half a second for each answer that does not come.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use turnstile_sys::{self as sys, Event};

use crate::bus::BusDevice;
use crate::power::{I8042_RESET, PowerEvent, PowerListener};

// The status register.
const OUTPUT_FULL: u8 = 1 << 0;
const SELF_TESTED: u8 = 1 << 2;
const UNLOCKED: u8 = 1 << 4;

// The configuration byte.
const KEYBOARD_INTERRUPT: u8 = 1 << 0;
const KEYBOARD_DISABLED: u8 = 1 << 4;
const MOUSE_DISABLED: u8 = 1 << 5;
const TRANSLATE: u8 = 1 << 6;

// The controller's commands.
const READ_CONFIG: u8 = 0x20;
const WRITE_CONFIG: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xa9;
const SELF_TEST: u8 = 0xaa;
const TEST_KEYBOARD_PORT: u8 = 0xab;
const DISABLE_KEYBOARD: u8 = 0xad;
const ENABLE_KEYBOARD: u8 = 0xae;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const LOOP_KEYBOARD: u8 = 0xd2;
const LOOP_MOUSE: u8 = 0xd3;
const WRITE_MOUSE: u8 = 0xd4;

// The controller's replies.
const PORT_WORKS: u8 = 0;
const CLOCK_STUCK: u8 = 1;
const SELF_TEST_PASSED: u8 = 0x55;

// The keyboard's commands.
const ECHO: u8 = 0xee;
const IDENTIFY: u8 = 0xf2;
const START_SCANNING: u8 = 0xf4;
const STOP_SCANNING: u8 = 0xf5;
const RESET_KEYBOARD: u8 = 0xff;

// The keyboard's replies.
const ACK: u8 = 0xfa;
const RESET_PASSED: u8 = 0xaa;
const KEYBOARD_ID: [u8; 2] = [0xab, 0x83];
const TRANSLATED_KEYBOARD_ID: [u8; 2] = [0xab, 0x41];

/// The three keys go down and come up again, in scan code set 2 and as translated to set 1.
const CTRL_ALT_DEL: &[u8] = &[0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];
const TRANSLATED_CTRL_ALT_DEL: &[u8] = &[0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d];

/// Linux takes a controller that has more bytes than this to flush for a missing one.
const QUEUE_CAPACITY: usize = 16;

/// The controller and its keyboard.
pub struct I8042 {
    state: Mutex<SavedI8042>,
    interrupt: Event,
    power: PowerListener,
}

/// All the state of an [`I8042`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedI8042 {
    config: u8,
    /// The controller's command whose parameter is the next byte at the data port.
    command: Option<u8>,
    /// The controller's own reply, which is read before any byte of the keyboard's.
    reply: Option<u8>,
    from_keyboard: VecDeque<u8>,
    is_scanning: bool,
}

struct DataPort(Arc<I8042>);

struct CommandPort(Arc<I8042>);

impl I8042 {
    /// `interrupt` raises the keyboard's line, and `power` is told when the guest pulses the reset line.
    pub fn new(interrupt: Event, power: PowerListener) -> Arc<Self> {
        let state = SavedI8042 {
            config: SELF_TESTED | MOUSE_DISABLED | TRANSLATE,
            command: None,
            reply: None,
            from_keyboard: VecDeque::new(),
            is_scanning: true,
        };
        Arc::new(Self { state: Mutex::new(state), interrupt, power })
    }

    /// The register that a PC has at port 0x60.
    pub fn data_port(self: &Arc<Self>) -> Arc<dyn BusDevice> {
        Arc::new(DataPort(Arc::clone(self)))
    }

    /// The command and status register, which a PC has at port 0x64.
    pub fn command_port(self: &Arc<Self>) -> Arc<dyn BusDevice> {
        Arc::new(CommandPort(Arc::clone(self)))
    }

    /// Presses and releases the keys, unless the guest has yet to read so many earlier ones that
    /// they do not fit. Returns false, and presses nothing, if no driver has enabled the keyboard.
    #[must_use]
    pub fn press_ctrl_alt_del(&self) -> bool {
        self.update(|state| {
            let has_driver = state.may_interrupt() && state.is_scanning;
            if has_driver {
                state.send(if state.translates() { TRANSLATED_CTRL_ALT_DEL } else { CTRL_ALT_DEL });
            }
            has_driver
        })
    }

    /// The state for a snapshot.
    pub fn save(&self) -> SavedI8042 {
        sys::lock(&self.state).clone()
    }

    /// Takes the state of a snapshot, and interrupts if the guest has a byte to read.
    pub fn restore(&self, saved: &SavedI8042) -> io::Result<()> {
        if saved.from_keyboard.len() > QUEUE_CAPACITY {
            return Err(io::Error::other("the keyboard has more bytes than its queue holds"));
        }
        self.update(|state| state.clone_from(saved));
        Ok(())
    }

    /// A driver reads one byte for each interrupt, so every change that leaves one waiting raises another.
    fn update<T>(&self, change: impl FnOnce(&mut SavedI8042) -> T) -> T {
        let mut state = sys::lock(&self.state);
        let result = change(&mut state);
        if state.may_interrupt() && !state.from_keyboard.is_empty() {
            self.interrupt.raise();
        }
        result
    }
}

impl SavedI8042 {
    fn may_interrupt(&self) -> bool {
        self.config & (KEYBOARD_INTERRUPT | KEYBOARD_DISABLED) == KEYBOARD_INTERRUPT
    }

    fn translates(&self) -> bool {
        self.config & TRANSLATE != 0
    }

    fn status(&self) -> u8 {
        let has_output = self.reply.is_some() || !self.from_keyboard.is_empty();
        SELF_TESTED | UNLOCKED | if has_output { OUTPUT_FULL } else { 0 }
    }

    /// Queues all of `bytes` or none, as a part of a key's code would be another key.
    fn send(&mut self, bytes: &[u8]) {
        if self.from_keyboard.len() + bytes.len() <= QUEUE_CAPACITY {
            self.from_keyboard.extend(bytes);
        }
    }

    fn read_data(&mut self) -> u8 {
        self.reply.take().or_else(|| self.from_keyboard.pop_front()).unwrap_or(0)
    }

    fn write_command(&mut self, command: u8) {
        self.command = None;
        match command {
            READ_CONFIG => self.reply = Some(self.config),
            SELF_TEST => self.reply = Some(SELF_TEST_PASSED),
            TEST_KEYBOARD_PORT => self.reply = Some(PORT_WORKS),
            TEST_MOUSE_PORT => self.reply = Some(CLOCK_STUCK),
            DISABLE_KEYBOARD => self.config |= KEYBOARD_DISABLED,
            ENABLE_KEYBOARD => self.config &= !KEYBOARD_DISABLED,
            WRITE_CONFIG | WRITE_OUTPUT_PORT | LOOP_KEYBOARD | LOOP_MOUSE | WRITE_MOUSE => {
                self.command = Some(command);
            }
            _ => {}
        }
    }

    fn write_data(&mut self, byte: u8) {
        match self.command.take() {
            None => self.write_keyboard(byte),
            Some(WRITE_CONFIG) => self.config = byte,
            Some(LOOP_KEYBOARD) => self.send(&[byte]),
            // The status does not mark the byte as the mouse's, from which Linux sees that there is none.
            Some(LOOP_MOUSE) => self.reply = Some(byte),
            Some(_) => {}
        }
    }

    /// The parameters of commands, such as the LEDs' state, are below all commands, and only need an ACK.
    fn write_keyboard(&mut self, byte: u8) {
        // A keyboard forgets what it had to send when it gets a command.
        self.from_keyboard.clear();
        self.send(&[if byte == ECHO { ECHO } else { ACK }]);
        match byte {
            IDENTIFY if self.translates() => self.send(&TRANSLATED_KEYBOARD_ID),
            IDENTIFY => self.send(&KEYBOARD_ID),
            START_SCANNING => self.is_scanning = true,
            STOP_SCANNING => self.is_scanning = false,
            RESET_KEYBOARD => {
                self.is_scanning = true;
                self.send(&[RESET_PASSED]);
            }
            _ => {}
        }
    }
}

impl BusDevice for DataPort {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        if let Some(byte) = data.first_mut() {
            *byte = self.0.update(SavedI8042::read_data);
        }
    }

    fn write(&self, _offset: u64, data: &[u8]) {
        if let Some(&byte) = data.first() {
            self.0.update(|state| state.write_data(byte));
        }
    }
}

impl BusDevice for CommandPort {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        data.fill(sys::lock(&self.0.state).status());
    }

    fn write(&self, _offset: u64, data: &[u8]) {
        match data.first() {
            Some(&I8042_RESET) => (self.0.power)(PowerEvent::Reset),
            Some(&command) => self.0.update(|state| state.write_command(command)),
            None => {}
        }
    }
}
