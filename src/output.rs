//! Turnstile's own text, on stdout and stderr.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use turnstile_sys::Context;

use crate::failure::Failure;

/// Whether stderr is a raw terminal, where a line feed moves down without returning to the left.
pub static STDERR_IS_RAW: AtomicBool = AtomicBool::new(false);

/// Writes a line to stderr, whatever the log level. Unlike `eprintln!`, it survives a closed one.
macro_rules! say {
    ($($text:tt)*) => {
        $crate::output::write_line(format_args!($($text)*))
    };
}
pub(crate) use say;

/// Makes one `write`, so that lines do not mix, and no other call that a sandbox would forbid.
pub fn write_line(text: Arguments<'_>) {
    let mut line = format!("turnstile: {text}\n");
    if STDERR_IS_RAW.load(Ordering::Relaxed) {
        line = line.replace('\n', "\r\n");
    }
    // A closed stderr leaves nobody to tell.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Writes a subcommand's result to stdout, and returns the status 0.
pub fn print(text: impl AsRef<[u8]>) -> Result<u8, Failure> {
    ignore_broken_pipe(io::stdout().write_all(text.as_ref())).context("print")?;
    Ok(0)
}

/// Text from a guest, an image or another user, without the characters that would steer a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The titles and then each row as a line, in columns.
pub fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut lines = vec![titles.map(String::from)];
    lines.extend(rows.map(|cells| cells.map(|cell| printable(&cell))));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..N).map(width).collect();
    let mut text = String::new();
    for line in &lines {
        let padded = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}   "));
        text += padded.collect::<String>().trim_end();
        text.push('\n');
    }
    text
}

/// A reader that has had enough is no failure.
pub fn ignore_broken_pipe(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
