//! The size of the user's window.

use std::io;
use std::sync::mpsc::{self, Receiver};

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::tcgetwinsize;
use serde::{Deserialize, Serialize};
use turnstile_init::signals::SignalFd;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// The size at the start, and then each change.
pub type Sizes = Receiver<Size>;

impl Default for Size {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

/// [`Signals`](crate::signals::Signals) must have been taken over, which blocks SIGWINCH.
pub fn sizes() -> io::Result<Sizes> {
    let (sender, sizes) = mpsc::channel();
    let changes = SignalFd::catch(&[libc::SIGWINCH])?;
    let send_all = move || while sender.send(current()).is_ok() && changes.next().is_ok() {};
    crate::sandbox::spawn("window", send_all)?;
    Ok(sizes)
}

fn current() -> Size {
    let windows = [stdin(), stdout(), stderr()].into_iter().flat_map(tcgetwinsize);
    let mut sizes = windows.map(|window| Size { rows: window.ws_row, columns: window.ws_col });
    sizes.find(|size| size.rows > 0 && size.columns > 0).unwrap_or_default()
}
