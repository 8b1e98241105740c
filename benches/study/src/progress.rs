//! How far a study has come: a bar on a terminal, and a line for each trial elsewhere.

use std::env;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Set on the emulated host if its stderr leads to a terminal, which cannot be seen from there.
pub const TERMINAL_VARIABLE: &str = "TURNSTILE_STUDY_TERMINAL";

pub struct Progress {
    bar: ProgressBar,
    /// The time of day follows the user's own even on the instruction clock.
    start: SystemTime,
}

impl Progress {
    pub fn new(trials: usize) -> Self {
        let target = if io::stderr().is_terminal() || env::var_os(TERMINAL_VARIABLE).is_some() {
            ProgressDrawTarget::term_like(Box::new(console::Term::stderr()))
        } else {
            ProgressDrawTarget::hidden()
        };
        let bar = ProgressBar::with_draw_target(Some(trials as u64), target);
        let style =
            ProgressStyle::with_template("[{bar:16}] {wide_msg}").expect("the template is valid");
        Self { bar: bar.with_style(style.progress_chars("=> ")), start: SystemTime::now() }
    }

    /// The bar is drawn only here, so nothing of it runs during a trial.
    pub fn begin(&self, done: usize, what: impl Display) {
        let bar = &self.bar;
        let done = done as u64;
        let total = bar.length().unwrap_or(0);
        let mut left = String::new();
        if done > 0 {
            let elapsed = self.start.elapsed().unwrap_or_default();
            let time = elapsed.mul_f64((total - done) as f64 / done as f64);
            left = format!(", {} left", HumanDuration(time));
        }
        let text = format!("{}/{total}{left}: {what}", done + 1);
        if bar.is_hidden() {
            say(&text);
        }
        bar.set_position(done);
        bar.set_message(text);
    }

    pub fn say(&self, text: impl Display) {
        self.bar.suspend(|| say(text));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

pub fn say(text: impl Display) {
    // A closed stderr is no reason to lose hours of work.
    let _ = writeln!(io::stderr(), "turnstile: {text}");
}
