//! Shows the records of the `log` facade: on stderr, or in Firecracker's log.

use std::thread;
use std::time::Instant;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::output::say;

/// Shows the records up to `level` on stderr.
pub fn log_to_stderr(level: LevelFilter) {
    install(Stderr { start: Instant::now() }, level);
}

/// Sends the records up to `level` to `log`, for the rest of the process's life.
pub fn install(log: impl Log + 'static, level: LevelFilter) {
    // Each mode of the command installs one logger, so there is no earlier one to refuse this.
    let _ = log::set_logger(Box::leak(Box::new(OtherCratesAsTrace(log))));
    log::set_max_level(level);
}

/// Other crates log what a guest can repeat without bound, such as a bad descriptor. Their records
/// therefore pass only where `trace` does.
struct OtherCratesAsTrace<L>(L);

impl<L: Log> Log for OtherCratesAsTrace<L> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let target = metadata.target();
        let level = if target.starts_with("turnstile") { metadata.level() } else { Level::Trace };
        self.0.enabled(&Metadata::builder().target(target).level(level).build())
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            self.0.log(record);
        }
    }

    fn flush(&self) {}
}

struct Stderr {
    start: Instant,
}

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let text = record.args();
        let level = match record.level() {
            Level::Error => return say!("error: {text}"),
            Level::Warn => return say!("warning: {text}"),
            Level::Info => "info",
            Level::Debug => "debug",
            Level::Trace => "trace",
        };
        let seconds = self.start.elapsed().as_secs_f64();
        let thread = thread::current();
        let thread = thread.name().unwrap_or("?");
        say!("{level}: {seconds:.6} [{thread}] {}: {text}", record.target());
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_errors_of_other_crates_show_only_at_trace() {
        let logger = OtherCratesAsTrace(Stderr { start: Instant::now() });
        let shows = |target| {
            logger.enabled(&Metadata::builder().target(target).level(Level::Error).build())
        };
        log::set_max_level(LevelFilter::Debug);
        assert!(shows("turnstile_vmm::vcpu") && !shows("virtio_queue::queue"));
        log::set_max_level(LevelFilter::Trace);
        assert!(shows("virtio_queue::queue"));
    }
}
