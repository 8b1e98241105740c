//! Raw mode, on a terminal that several VMs may share.
//!
//! A VM that finds the terminal raw leaves it alone, or it would restore it to raw after the VM that
//! made it so has ended. It takes over if that one ends first.

use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use turnstile_sys as sys;

use super::{Use, set_needs_returns};

/// The raw mode of the terminal on stdin. Clones share it.
#[derive(Clone)]
pub(super) struct SharedMode {
    purpose: Use,
    state: Arc<Mutex<State>>,
}

enum State {
    /// Another process has made the terminal raw.
    Borrowed,
    /// This process has, and these were the modes before.
    Owned(Termios),
    Restored,
}

/// Puts the terminal back as it was when dropped.
pub struct RawMode(pub(super) SharedMode);

impl RawMode {
    pub(super) fn enter(purpose: Use) -> io::Result<Self> {
        let mode = SharedMode { purpose, state: Arc::new(Mutex::new(State::Borrowed)) };
        mode.keep_raw()?;
        set_needs_returns(purpose == Use::Tty && io::stderr().is_terminal());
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
        if self.purpose == Use::Console {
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
            // It fails only if the terminal is gone.
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &original);
        }
        set_needs_returns(false);
    }
}
