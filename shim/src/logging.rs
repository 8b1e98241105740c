//! The way into containerd's log: the shim writes to the bundle's `log` FIFO, and the VM's process
//! to the shim.

use std::env;
use std::io::{self, BufRead, BufReader, Read, Write};

use containerd_shim::logger::{FifoLogger, LOG_ENV};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// A longer message is cut, since it may quote a guest.
const MAX_MESSAGE_CHARS: usize = 4000;

enum Logger {
    Shim(FifoLogger),
    VmProcess,
}

/// Starts the shim's log. containerd asks for `debug` when it runs at that level itself.
pub fn start_in_shim(debug: bool) -> anyhow::Result<()> {
    log::set_boxed_logger(Box::new(Logger::Shim(FifoLogger::with_path("log")?)))?;
    let level = level_from_environment();
    log::set_max_level(if debug { level.max(LevelFilter::Debug) } else { level });
    Ok(())
}

/// Starts the log of the VM's process, which the shim gives its own level in [`LOG_ENV`].
pub fn start_in_vm_process() -> anyhow::Result<()> {
    log::set_logger(&Logger::VmProcess)?;
    log::set_max_level(level_from_environment());
    Ok(())
}

/// Logs each line of the VM's stderr. A line without a level, such as a panic's, is a warning.
pub fn forward(stderr: impl Read) {
    for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let (first_word, message) = line.split_once(' ').unwrap_or_default();
        match Level::iter().find(|level| level.as_str() == first_word) {
            Some(level) => log::log!(level, "vm: {message}"),
            None => log::warn!("vm: {line}"),
        }
    }
}

fn level_from_environment() -> LevelFilter {
    env::var(LOG_ENV).unwrap_or_default().parse().unwrap_or(LevelFilter::Info)
}

/// Cuts and escapes a message, so that a guest's text can neither flood the log nor forge a line.
fn escape(message: &str) -> String {
    let quoted = format!("{:?}", format!("{message:.MAX_MESSAGE_CHARS$}"));
    quoted[1..quoted.len() - 1].into()
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = record.level();
        let message = record.args().to_string();
        match self {
            Self::Shim(fifo) => {
                let message = escape(&message);
                fifo.log(&Record::builder().level(level).args(format_args!("{message}")).build());
            }
            Self::VmProcess => {
                let line = format!("{level} {}: {}\n", record.target(), message.replace('\n', " "));
                // The write fails only if the shim has gone.
                let _ = io::stderr().write_all(line.as_bytes());
            }
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_text_stays_in_one_short_line() {
        assert_eq!(escape("it's\"\nlevel=error"), r#"it's\"\nlevel=error"#);
        assert_eq!(escape(&"é".repeat(1 << 20)).chars().count(), MAX_MESSAGE_CHARS);
    }
}
