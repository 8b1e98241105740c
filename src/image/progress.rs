//! Shows how far a pull has come.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use turnstile_image::{Event, Progress};
use turnstile_sys::lock;

use crate::output::{printable, say};
use crate::units::bytes;

/// How often the line on a terminal is redrawn.
const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a log gets a new line.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Progress on stderr. A terminal has one line that changes, and goes when this is dropped.
#[derive(Default)]
pub struct Stderr {
    last_shown: Mutex<Option<Instant>>,
}

impl Progress for Stderr {
    fn report(&self, event: Event<'_>) {
        match event {
            Event::Pulling { source } => self.print_line(&format!("pulling {source}")),
            Event::Retrying { reason } => self.print_line(&format!("trying again: {reason}")),
            Event::Downloading { done_bytes, total_bytes } => {
                self.update(|| {
                    format!("downloaded {} of {}", bytes(done_bytes), bytes(total_bytes))
                });
            }
            Event::Converting { layer, layers } => {
                self.update(|| format!("converting layer {layer} of {layers}"));
            }
        }
    }
}

impl Stderr {
    fn print_line(&self, text: &str) {
        let mut last_shown = lock(&self.last_shown);
        redraw("");
        say!("{}", printable(text));
        *last_shown = Some(Instant::now());
    }

    fn update(&self, text: impl FnOnce() -> String) {
        let mut last_shown = lock(&self.last_shown);
        let is_terminal = io::stderr().is_terminal();
        let interval = if is_terminal { TERMINAL_INTERVAL } else { LOG_INTERVAL };
        if last_shown.is_some_and(|time| time.elapsed() < interval) {
            return;
        }
        *last_shown = Some(Instant::now());
        if is_terminal {
            redraw(&format!("turnstile: {}", text()));
        } else {
            say!("{}", text());
        }
    }
}

impl Drop for Stderr {
    fn drop(&mut self) {
        if lock(&self.last_shown).is_some() {
            redraw("");
        }
    }
}

/// Replaces the current line of a terminal.
fn redraw(text: &str) {
    if io::stderr().is_terminal() {
        // A closed stderr leaves nobody to tell.
        let _ = io::stderr().write_all(format!("\r\x1b[K{text}").as_bytes());
    }
}
