//! The log of a confined server. The server writes lines to its stderr. If it is a child, that is a
//! pipe, and the parent hands each line to its own logger: a confined process gets no descriptor for the
//! user's terminal or log file.

use std::io::{self, PipeReader, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};

/// A guest can cause messages, as by resetting its device again and again.
const MAX_MESSAGES: usize = 10_000;

/// A pipe's capacity, so that one read takes whole lines.
const PIPE_BYTES: usize = 64 << 10;

/// Counts the messages of one server.
#[derive(Default)]
struct LogLimit(AtomicUsize);

impl LogLimit {
    fn admits_one_more(&self) -> bool {
        self.0.fetch_add(1, Relaxed) < MAX_MESSAGES
    }
}

struct StderrLogger {
    program: &'static str,
    budget: LogLimit,
}

impl Log for StderrLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Other crates are left out, because fuse-backend-rs reports every request that fails.
        metadata.target().starts_with("turnstile")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) && self.budget.admits_one_more() {
            let level = record.level().as_str().to_lowercase();
            let line = format!("{}: {level}: {}\n", self.program, record.args());
            // A message is dropped if stderr is full or closed.
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

/// Sends this process's log to stderr, up to `level`, in lines that start with `program`. A logger
/// that is installed already stays.
pub fn log_to_stderr(program: &'static str, level: LevelFilter) {
    let logger = StderrLogger { program, budget: LogLimit::default() };
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(level);
    }
}

/// The parent's end of a child's stderr.
pub struct ChildLog {
    pipe: PipeReader,
    name: String,
    budget: LogLimit,
}

impl ChildLog {
    /// Each message is logged after `name`.
    pub fn new(pipe: PipeReader, name: String) -> Self {
        Self { pipe, name, budget: LogLimit::default() }
    }

    /// Logs the lines that have arrived, without waiting for more.
    pub fn forward_pending(&self) {
        if crate::is_readable(&self.pipe) {
            self.forward_next();
        }
    }

    /// Waits for lines, and logs them. Returns false once the child has ended.
    pub fn forward_next(&self) -> bool {
        let mut text = vec![0; PIPE_BYTES];
        let Ok(len @ 1..) = (&self.pipe).read(&mut text) else { return false };
        for line in String::from_utf8_lossy(&text[..len]).lines() {
            // A panic's message is the only other thing that the child writes.
            let (level, message) = parse(line).unwrap_or((Level::Error, line));
            if !message.is_empty() && self.budget.admits_one_more() {
                let message = message.replace(char::is_control, " ");
                log::log!(level, "{}: {message}", self.name);
            }
        }
        true
    }
}

fn parse(line: &str) -> Option<(Level, &str)> {
    let (level, message) = line.split_once(": ")?.1.split_once(": ")?;
    Some((level.parse().ok()?, message))
}
