//! The user's terminal. Every key can go to the guest, apart from the escape key.

mod raw_mode;
mod size;

use std::io::{self, IsTerminal, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

pub use raw_mode::Purpose;
use raw_mode::{RawMode, SharedMode};
use rustix::process::{Signal, getpgrp, getpid, kill_process};
use rustix::termios::tcgetpgrp;
pub use size::{Size, Sizes, sizes};
use turnstile_sys::wait_readable;

use crate::signals::Signals;

/// Ctrl-]
const ESCAPE: u8 = 0x1d;

/// How often a VM looks whether the one that made its terminal raw has ended.
const TAKEOVER_INTERVAL: Duration = Duration::from_millis(200);

/// This process's stdin as the guest's input. Dropping it restores the terminal.
pub struct Stdin {
    bytes: OwnedFd,
    _raw_mode: Option<RawMode>,
}

impl Stdin {
    /// Makes a terminal raw, and watches it for the escape key, if `purpose` needs that.
    pub fn open(purpose: Purpose, signals: &Signals) -> io::Result<Self> {
        let stdin = io::stdin();
        let is_terminal = stdin.is_terminal();
        // A background job that touched its terminal would be stopped, so it gets an empty input.
        if is_terminal && tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != getpgrp()) {
            log::debug!("this is a background job, so the guest gets no input");
            return Ok(Self { bytes: io::pipe()?.0.into(), _raw_mode: None });
        }
        if !is_terminal || purpose == Purpose::Lines {
            return Ok(Self { bytes: stdin.as_fd().try_clone_to_owned()?, _raw_mode: None });
        }
        let (reader, writer) = io::pipe()?;
        let raw_mode = RawMode::enter(purpose)?;
        let mode = raw_mode.0.clone();
        signals.before_forced_exit(move || mode.restore());
        let mode = raw_mode.0.clone();
        crate::sandbox::spawn("keyboard", move || {
            if let Err(error) = relay_keys(purpose, &mode, writer) {
                log::debug!("no more keys reach the guest: {error}");
            }
        })?;
        Ok(Self { bytes: reader.into(), _raw_mode: Some(raw_mode) })
    }

    /// A descriptor from which the guest's input can be read.
    pub fn reader(&self) -> io::Result<OwnedFd> {
        self.bytes.try_clone()
    }

    /// The input and the output of a serial console on this and stdout.
    pub fn console(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        Ok((self.reader()?, io::stdout().as_fd().try_clone_to_owned()?))
    }
}

fn relay_keys(purpose: Purpose, mode: &SharedMode, mut guest: PipeWriter) -> io::Result<()> {
    let mut escape = Escape { purpose, pressed: false };
    let mut typed = [0; 8192];
    loop {
        let timeout = if mode.keep_raw()? { Some(TAKEOVER_INTERVAL) } else { None };
        // Whoever had the terminal before may have left it non-blocking.
        if wait_readable([io::stdin().as_fd()], timeout)? == [false] {
            continue;
        }
        let len = match io::stdin().read(&mut typed) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            read => read?,
        };
        let (keys, signals) = escape.filter(&typed[..len]);
        for signal in signals {
            kill_process(getpid(), signal)?;
        }
        guest.write_all(&keys)?;
    }
}

struct Escape {
    purpose: Purpose,
    pressed: bool,
}

impl Escape {
    /// The keys for the guest, and the signals that stand for the user's commands.
    fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, Vec<Signal>) {
        let mut keys = Vec::new();
        let mut signals = Vec::new();
        for &key in typed {
            match (std::mem::take(&mut self.pressed), key) {
                (false, ESCAPE) => self.pressed = true,
                (true, b'q') if self.purpose == Purpose::Tty => signals.push(Signal::HUP),
                (true, b'k') if self.purpose == Purpose::Tty => {
                    signals.extend([Signal::HUP, Signal::INT, Signal::TERM]);
                }
                (true, b'q') => signals.push(Signal::INT),
                // Two signals of one kind could merge into one.
                (true, b'k') => signals.extend([Signal::INT, Signal::TERM]),
                (true, ESCAPE) | (false, _) => keys.push(key),
                (true, _) => keys.extend([ESCAPE, key]),
            }
        }
        (keys, signals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_escape_key_takes_only_its_own_commands_from_the_guest() {
        let mut escape = Escape { purpose: Purpose::Console, pressed: false };
        assert_eq!(
            escape.filter(b"q\x03\x1d\x1dk\x1dz\x1d"),
            (b"q\x03\x1dk\x1dz".to_vec(), vec![])
        );
        assert_eq!(escape.filter(b"qa"), (b"a".to_vec(), vec![Signal::INT]));
    }
}
