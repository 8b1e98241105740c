//! A pseudo-terminal that outlives the commands run on it, so that tests can see how they left it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::fcntl_getfl;
use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Termios, Winsize, tcgetattr, tcsetwinsize};
use turnstile_sys::wait_readable;

/// A terminal for [`Process::spawn_on`](crate::Process::spawn_on).
pub struct Terminal {
    controller: File,
    device: File,
}

impl Terminal {
    /// A new terminal, in the usual line-by-line mode.
    pub fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let controller = openpt(flags).expect("open a pseudo-terminal");
        unlockpt(&controller).expect("unlock the pseudo-terminal");
        let device = ioctl_tiocgptpeer(&controller, flags).expect("open the terminal's device");
        Self { controller: controller.into(), device: device.into() }
    }

    /// Every mode and descriptor flag, as text to compare.
    pub fn settings(&self) -> String {
        format!("{:?} {:?}", self.modes(), fcntl_getfl(&self.device))
    }

    /// Whether keys reach the program one by one, without an echo.
    pub fn is_raw(&self) -> bool {
        !self.modes().local_modes.intersects(LocalModes::ICANON | LocalModes::ECHO)
    }

    /// Changes the window's size, which signals the process in its foreground.
    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.controller, size).expect("resize the terminal");
    }

    fn modes(&self) -> Termios {
        tcgetattr(&self.device).expect("read the terminal's modes")
    }

    /// Makes the terminal on `command`'s standard input its controlling one.
    pub(crate) fn control(&self, command: &mut Command) {
        let take_terminal = || Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?);
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(take_terminal) };
    }

    /// The end that a program has as its terminal.
    pub fn device(&self) -> File {
        self.device.try_clone().expect("duplicate the terminal's device")
    }

    pub(crate) fn keyboard(&self) -> File {
        self.controller.try_clone().expect("duplicate the pseudo-terminal")
    }

    /// The output of the process whose pidfd is `exited`.
    pub(crate) fn screen(&self, exited: OwnedFd) -> Screen {
        Screen { controller: self.keyboard(), exited }
    }
}

/// What one process shows on the terminal. The device stays open, so its exit is the only end.
pub(crate) struct Screen {
    controller: File,
    exited: OwnedFd,
}

impl Read for Screen {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The exit is looked at first: by the time it shows, all of the output does.
        let [_, has_output] = wait_readable([self.exited.as_fd(), self.controller.as_fd()], None)?;
        if has_output { self.controller.read(buffer) } else { Ok(0) }
    }
}
