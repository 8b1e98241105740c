//! The ACPI power button, which the kernel presents as an input device.

use std::fs::{self, File};
use std::io::{self, Read};
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use libc::input_event;

use crate::sysfs;

// From linux/input-event-codes.h.
const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;

pub struct Button(File);

impl Button {
    /// `None` if the kernel lacks the button's driver or evdev.
    pub fn open() -> Option<Self> {
        for input in sysfs::entries("/sys/class/input") {
            let name = fs::read_to_string(input.join("device/name")).unwrap_or_default();
            if name.trim_end() == "Power Button"
                && let Ok(device) = File::open(Path::new("/dev/input").join(input.file_name()?))
            {
                return Some(Self(device));
            }
        }
        None
    }

    /// Waits for the next event, and says whether it is the button's.
    pub fn next_is_press(&self) -> io::Result<bool> {
        let mut event = [0; size_of::<input_event>()];
        (&self.0).read_exact(&mut event)?;
        let field = |offset: usize| u16::from_ne_bytes([event[offset], event[offset + 1]]);
        Ok(field(offset_of!(input_event, type_)) == EV_KEY
            && field(offset_of!(input_event, code)) == KEY_POWER)
    }
}

impl AsFd for Button {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
