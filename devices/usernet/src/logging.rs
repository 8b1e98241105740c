//! The helper's log. Its stderr is a pipe to the parent, and each line starts with its level.

use std::io::{self, PipeReader, Read, Write};
use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};

/// A guest causes a message with each connection that it is refused.
const MAX_LINES: usize = 10_000;

/// All that a pipe holds, so that a read never ends within a line.
const READ_BYTES: usize = 64 << 10;

struct PipeLogger;

impl Log for PipeLogger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        // The helper does not wait for a parent that reads late, so the line may be lost.
        let _ = io::stderr().write(format!("{} {}\n", record.level(), record.args()).as_bytes());
    }

    fn flush(&self) {}
}

/// Sends this process's log to its parent.
pub(crate) fn log_to_parent(level: LevelFilter) {
    if log::set_logger(&PipeLogger).is_ok() {
        log::set_max_level(level);
    }
}

/// The parent's end of the helper's stderr, which does not block.
pub(crate) struct HelperLog {
    pub pipe: PipeReader,
    lines: Mutex<usize>,
}

impl HelperLog {
    pub fn new(pipe: PipeReader) -> Self {
        Self { pipe, lines: Mutex::new(0) }
    }

    /// Logs the lines that have arrived. Returns false once the helper has ended.
    pub fn forward(&self) -> bool {
        let mut lines = turnstile_sys::lock(&self.lines);
        let mut bytes = vec![0; READ_BYTES];
        let len = match (&self.pipe).read(&mut bytes) {
            Ok(0) => return false,
            Ok(len) => len,
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        };
        for line in String::from_utf8_lossy(&bytes[..len]).lines().filter(|line| !line.is_empty()) {
            let tagged =
                line.split_once(' ').and_then(|(tag, rest)| Some((tag.parse().ok()?, rest)));
            // A line without a level is part of a panic's message.
            let (level, message) = tagged.unwrap_or((Level::Error, line));
            if *lines < MAX_LINES {
                *lines += 1;
                log::log!(level, "user network: {}", message.replace(char::is_control, " "));
            }
        }
        true
    }
}
