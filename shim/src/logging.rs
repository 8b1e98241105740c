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

/// Marks each line of a guest's text, so that [`forward`] takes none for a record with a level.
pub fn quote_guest(text: &str) -> String {
    text.lines().map(|line| format!("\nguest: {line}")).collect()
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
    /// In the VM's process, other crates log what a guest can repeat without bound, such as a bad
    /// descriptor. Their records therefore pass only at `trace`.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        matches!(self, Self::Shim(_))
            || metadata.target().contains("turnstile")
            || log::max_level() == LevelFilter::Trace
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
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

    #[test]
    fn a_guest_can_neither_choose_a_level_nor_provoke_records_of_other_crates() {
        assert_eq!(quote_guest("ERROR one\nDEBUG two\n"), "\nguest: ERROR one\nguest: DEBUG two");
        let passes =
            |target| Logger::VmProcess.enabled(&Metadata::builder().target(target).build());
        assert!(passes("turnstile_vmm::vcpu") && passes(module_path!()));
        assert!(!passes("virtio_queue::queue"));
    }
}
