//! COM1, polled.

use core::fmt::{self, Display, Write};

use turnstile_bare_common::END_OF_ECHO;
use turnstile_bare_common::line::{Flood, Line};

use crate::register::Register;

pub const COM1: u16 = 0x3f8;
const DATA: Register = Register::Port(COM1);
const LINE_STATUS: Register = Register::Port(COM1 + 5);
const DATA_READY: u8 = 0x01;
const TRANSMITTER_EMPTY: u8 = 0x20;

struct Console {
    /// How many bytes of the output have been sent by other means.
    already_sent: usize,
}

impl Console {
    fn print(mut self, line: impl Display) {
        // `write_str` never fails.
        let _ = writeln!(self, "{line}");
    }
}

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes().skip(self.already_sent) {
            send(byte);
        }
        self.already_sent = self.already_sent.saturating_sub(text.len());
        Ok(())
    }
}

fn send(byte: u8) {
    while LINE_STATUS.read8() & TRANSMITTER_EMPTY == 0 {}
    DATA.write8(byte);
}

fn receive() -> u8 {
    while LINE_STATUS.read8() & DATA_READY == 0 {}
    DATA.read8()
}

pub fn try_receive() -> Option<u8> {
    if LINE_STATUS.read8() & DATA_READY == 0 { None } else { Some(DATA.read8()) }
}

pub fn print(line: impl Display) {
    Console { already_sent: 0 }.print(line);
}

/// Follows up the byte that `entry.s` sent.
pub fn finish_first_line() {
    Console { already_sent: 1 }.print(Line::Started);
}

pub fn wait() {
    print(Line::Waiting);
    receive();
}

pub fn echo() {
    print(Line::Waiting);
    for byte in core::iter::repeat_with(receive).take_while(|&byte| byte != END_OF_ECHO) {
        send(byte);
    }
}

pub fn flood() {
    for number in 0.. {
        print(Line::Flood(Flood { number }));
    }
}
