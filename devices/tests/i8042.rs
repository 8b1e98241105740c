//! The keyboard controller, driven as Linux's `i8042.c` and `atkbd.c` drive it.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::sync::Arc;

use turnstile_devices::i8042::I8042;
use turnstile_sys::Event;

struct Driver {
    device: Arc<I8042>,
    interrupt: Event,
}

impl Driver {
    fn new() -> Self {
        let interrupt = Event::new().unwrap();
        let line = Event::try_from(interrupt.fd().try_clone_to_owned().unwrap()).unwrap();
        Self { device: I8042::new(line, Arc::new(|_| {})), interrupt }
    }

    fn with_config(config: u8) -> Self {
        let driver = Self::new();
        driver.command(0x60, &[config]);
        driver
    }

    fn command(&self, command: u8, parameters: &[u8]) {
        self.device.command_port().write(0, &[command]);
        for parameter in parameters {
            self.device.data_port().write(0, &[*parameter]);
        }
    }

    fn poll(&self) -> Option<u8> {
        let mut byte = [0];
        self.device.command_port().read(0, &mut byte);
        if byte[0] & 1 == 0 {
            return None;
        }
        self.device.data_port().read(0, &mut byte);
        Some(byte[0])
    }

    /// Reads one byte for each interrupt.
    fn receive(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        while self.interrupt.take() > 0 {
            bytes.extend(self.poll());
        }
        bytes
    }

    fn ask_keyboard(&self, byte: u8) -> Vec<u8> {
        self.device.data_port().write(0, &[byte]);
        self.receive()
    }
}

#[test]
fn a_probe_gets_every_answer_at_once_and_finds_no_mouse() {
    let driver = Driver::new();
    driver.command(0xd1, &[0xdf]);
    driver.command(0xff, &[]);
    assert_eq!(driver.poll(), None);
    driver.command(0x20, &[]);
    assert_eq!(driver.poll(), Some(0x64));
    // Linux sees from the status that the looped byte is not a mouse's, and leaves it unread.
    driver.command(0xd3, &[0x5a]);
    driver.command(0xa9, &[]);
    assert_eq!([driver.poll(), driver.poll()], [Some(1), None]);
    assert!(!driver.device.press_ctrl_alt_del());

    driver.command(0x60, &[0x65]);
    assert_eq!(driver.ask_keyboard(0xf2), [0xfa, 0xab, 0x41]);
    for byte in [0xf5, 0xed, 0, 0xf3, 0] {
        assert_eq!(driver.ask_keyboard(byte), [0xfa]);
        assert!(!driver.device.press_ctrl_alt_del());
    }
    assert_eq!(driver.ask_keyboard(0xf4), [0xfa]);
    assert!(driver.device.press_ctrl_alt_del());
    assert_eq!(driver.receive(), [0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d]);
}

#[test]
fn keys_that_nobody_reads_do_not_pile_up_or_tear() {
    let driver = Driver::with_config(0x01);
    for _ in 0..100 {
        assert!(driver.device.press_ctrl_alt_del());
    }
    assert_eq!(
        driver.receive(),
        [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14]
    );
}

#[test]
fn a_restored_keyboard_interrupts_for_what_was_unread() {
    let saved = Driver::with_config(0x41);
    assert!(saved.device.press_ctrl_alt_del());
    let restored = Driver::new();
    restored.device.restore(&saved.device.save()).unwrap();
    assert_eq!(restored.receive().len(), 8);

    let mut state = serde_json::to_value(saved.device.save()).unwrap();
    state["from_keyboard"] = vec![0; 17].into();
    assert!(restored.device.restore(&serde_json::from_value(state).unwrap()).is_err());
}

#[test]
fn no_command_and_parameter_leave_more_than_linux_flushes() {
    let driver = Driver::new();
    for command in 0..=u8::MAX {
        for parameter in 0..=u8::MAX {
            driver.command(command, &[parameter]);
        }
        assert!(std::iter::from_fn(|| driver.poll()).take(18).count() <= 16, "{command:#x}");
    }
}
