//! `turnstile-image-driver STORE get|pull SOURCE` prints an image's ID, and its events on stderr.
//!
//! Tests and the benchmark use it for a pull that has an environment of its own, or is killed or
//! measured. It also fails if the call leaves a thread or a descriptor behind.

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use turnstile_image::{Event, Progress, Source, Store};

/// The kernel lists a thread for a moment after it has been joined.
const THREAD_EXIT_TIMEOUT: Duration = Duration::from_secs(1);

struct Stderr;

impl Progress for Stderr {
    fn report(&self, event: Event<'_>) {
        eprintln!("{event:?}");
    }
}

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("warning: {}", record.args());
    }

    fn flush(&self) {}
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).expect("/proc is mounted").count()
}

fn main() -> ExitCode {
    log::set_logger(&Stderr).expect("there is no other logger");
    log::set_max_level(log::LevelFilter::Warn);
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [store, verb, source] = &arguments[..] else {
        eprintln!("usage: turnstile-image-driver STORE get|pull SOURCE");
        return ExitCode::FAILURE;
    };
    let fetch = if verb == "get" { Store::get } else { Store::pull };

    let descriptors = count("/proc/self/fd");
    let result =
        Store::open(store).and_then(|store| fetch(&store, &Source::parse(source)?, &Stderr));
    assert_eq!(count("/proc/self/fd"), descriptors, "a descriptor is still open");
    let start = Instant::now();
    while count("/proc/self/task") > 1 {
        assert!(start.elapsed() < THREAD_EXIT_TIMEOUT, "a thread still runs");
        thread::yield_now();
    }

    match result {
        Ok(image) => {
            println!("{}", image.id);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
