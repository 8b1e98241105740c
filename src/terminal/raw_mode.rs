//! Raw mode, on a terminal that several VMs may share.
//!
//! A VM that finds the terminal raw leaves it alone, or it would restore it to raw after the VM that
//! made it so has ended. It takes over if that one ends first.

use std::io::{self, IsTerminal};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use turnstile_sys as sys;

use crate::output::STDERR_IS_RAW;

/// What a terminal on stdin is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The guest's serial console.
    Console,
    /// A terminal of the guest's, which does all the editing and translating.
    Tty,
    /// A command's input, edited here line by line.
    Lines,
}

/// The raw mode of the terminal on stdin. Clones share it.
#[derive(Clone)]
pub(super) struct SharedMode {
    purpose: Purpose,
    state: Arc<Mutex<State>>,
}

enum State {
    /// Another process has made the terminal raw.
    Borrowed,
    /// This process has made the terminal raw, and these were the modes before.
    Owned(Termios),
    Restored,
}

/// Puts the terminal back as it was when dropped.
pub(super) struct RawMode(pub(super) SharedMode);

impl RawMode {
    pub(super) fn enter(purpose: Purpose) -> io::Result<Self> {
        let mode = SharedMode { purpose, state: Arc::new(Mutex::new(State::Borrowed)) };
        mode.keep_raw()?;
        let is_raw = purpose == Purpose::Tty && io::stderr().is_terminal();
        STDERR_IS_RAW.store(is_raw, Ordering::Relaxed);
        Ok(Self(mode))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.0.restore();
    }
}

impl SharedMode {
    /// Makes the terminal raw unless it is. Returns whether that still depends on another process.
    pub(super) fn keep_raw(&self) -> io::Result<bool> {
        let mut state = sys::lock(&self.state);
        if !matches!(*state, State::Borrowed) {
            return Ok(false);
        }
        let original = tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        if raw.input_modes == original.input_modes && raw.local_modes == original.local_modes {
            return Ok(true);
        }
        if self.purpose == Purpose::Console {
            // The lines of simple guests end without a carriage return.
            raw.output_modes = original.output_modes;
        }
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        *state = State::Owned(original);
        Ok(false)
    }

    pub(super) fn restore(&self) {
        let state = std::mem::replace(&mut *sys::lock(&self.state), State::Restored);
        if let State::Owned(original) = state {
            // This fails only if the terminal is gone.
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &original);
        }
        STDERR_IS_RAW.store(false, Ordering::Relaxed);
    }
}
