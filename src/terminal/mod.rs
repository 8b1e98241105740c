//! The user's terminal. Every key can go to the guest, apart from the escape key.

mod raw_mode;
mod size;

use std::io::{self, IsTerminal, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

pub use raw_mode::RawMode;
use raw_mode::SharedMode;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpgrp, getpid, kill_process};
use rustix::termios::tcgetpgrp;
pub use size::{Size, Sizes, sizes};

use crate::signals::Signals;

/// Ctrl-]
const ESCAPE: u8 = 0x1d;

/// How often a VM looks whether the one that made its terminal raw has ended.
const TAKEOVER_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// Whether a line feed on stderr now moves down without returning to the left.
static NEEDS_RETURNS: AtomicBool = AtomicBool::new(false);

/// What a terminal on stdin is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// The guest's serial console.
    Console,
    /// A terminal of the guest's, which does all the editing and translating.
    Tty,
    /// A command's input, edited here line by line.
    Lines,
}

/// What the guest is to read, and the terminal's guard if stdin is one.
pub fn input(purpose: Use, signals: &Signals) -> io::Result<(OwnedFd, Option<RawMode>)> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        return Ok((stdin.as_fd().try_clone_to_owned()?, None));
    }
    let (reader, writer) = io::pipe()?;
    // A background job that touched its terminal would be stopped.
    if tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != getpgrp()) {
        return Ok((reader.into(), None));
    }
    if purpose == Use::Lines {
        return Ok((stdin.as_fd().try_clone_to_owned()?, None));
    }
    let raw_mode = RawMode::enter(purpose)?;
    let mode = raw_mode.0.clone();
    signals.before_forced_exit(move || mode.restore());
    let mode = raw_mode.0.clone();
    crate::sandbox::spawn("keyboard", move || drop(relay_keys(purpose, &mode, writer)))?;
    Ok((reader.into(), Some(raw_mode)))
}

pub fn needs_returns() -> bool {
    NEEDS_RETURNS.load(Ordering::Relaxed)
}

pub fn set_needs_returns(needs_returns: bool) {
    NEEDS_RETURNS.store(needs_returns, Ordering::Relaxed);
}

/// Turnstile's own `text` as stderr needs it.
pub fn with_line_ends(text: String) -> String {
    if needs_returns() { text.replace('\n', "\r\n") } else { text }
}

fn relay_keys(purpose: Use, mode: &SharedMode, mut guest: PipeWriter) -> io::Result<()> {
    let mut escape = Escape { purpose, pressed: false };
    let mut typed = [0; 8192];
    loop {
        let timeout = if mode.keep_raw()? { Some(&TAKEOVER_INTERVAL) } else { None };
        // Whoever had the terminal before may have left it non-blocking.
        if poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], timeout)? == 0 {
            continue;
        }
        let len = match io::stdin().read(&mut typed) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            read => read?,
        };
        let (keys, signals) = escape.filter(&typed[..len]);
        signals.into_iter().try_for_each(|signal| kill_process(getpid(), signal))?;
        guest.write_all(&keys)?;
    }
}

struct Escape {
    purpose: Use,
    pressed: bool,
}

impl Escape {
    /// The keys for the guest, and the signals that stand for the user's commands.
    fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, Vec<Signal>) {
        let (mut keys, mut signals) = (Vec::new(), Vec::new());
        for &key in typed {
            match (std::mem::take(&mut self.pressed), key) {
                (false, ESCAPE) => self.pressed = true,
                (true, b'q') if self.purpose == Use::Tty => signals.push(Signal::HUP),
                (true, b'k') if self.purpose == Use::Tty => {
                    signals.extend([Signal::HUP, Signal::INT, Signal::TERM]);
                }
                (true, b'q') => signals.push(Signal::INT),
                // Two of one kind could merge into one.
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
        let mut escape = Escape { purpose: Use::Console, pressed: false };
        assert_eq!(
            escape.filter(b"q\x03\x1d\x1dk\x1dz\x1d"),
            (b"q\x03\x1dk\x1dz".to_vec(), vec![])
        );
        assert_eq!(escape.filter(b"qa"), (b"a".to_vec(), vec![Signal::INT]));
    }
}
