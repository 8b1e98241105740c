//! Decides whether and when a failed request is made again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crate::error::{Error, Result};
use crate::progress::{Event, Progress};

const MAX_ATTEMPTS: u32 = 5;
/// The wait after the first failure. Each further one is twice as long.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// A registry that asks for a longer wait has a quota used up, and the user should know.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const CANCEL_POLL: Duration = Duration::from_millis(50);

/// Why one attempt failed.
pub(super) enum Failure {
    /// Another attempt may work, `after` the time that the server has asked for.
    Transient {
        error: Error,
        after: Option<Duration>,
    },
    Permanent(Error),
}

impl Failure {
    pub(super) fn transient(error: Error) -> Self {
        Self::Transient { error, after: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// Reads `Retry-After`, which is seconds or a date (RFC 9110, 10.2.3).
pub(super) fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

/// Counts the failures of one request.
pub(super) struct Retries<'a> {
    failures: u32,
    progress: &'a dyn Progress,
    cancelled: &'a AtomicBool,
}

impl<'a> Retries<'a> {
    pub(super) fn new(progress: &'a dyn Progress, cancelled: &'a AtomicBool) -> Self {
        Self { failures: 0, progress, cancelled }
    }

    /// Forgets the failures so far, because the request has got further than before.
    pub(super) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Waits until the next attempt is due, or returns the error if there will be none.
    pub(super) fn wait(&mut self, failure: Failure) -> Result<()> {
        let (error, after) = match failure {
            Failure::Transient { error, after } => (error, after),
            Failure::Permanent(error) => return Err(error),
        };
        let delay = after.unwrap_or(FIRST_DELAY * (1 << self.failures));
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            return Err(error.context(format_args!("gave up after {MAX_ATTEMPTS} attempts")));
        }
        if delay > MAX_RETRY_AFTER {
            let seconds = delay.as_secs();
            return Err(Error::origin(format_args!("{error}; try again in {seconds} s")));
        }
        log::debug!("trying again in {delay:?}: {error}");
        self.progress.report(Event::Retrying { reason: &error.to_string() });
        let start = Instant::now();
        while start.elapsed() < delay {
            if self.cancelled.load(Ordering::Relaxed) {
                return Err(error);
            }
            thread::sleep(CANCEL_POLL);
        }
        Ok(())
    }
}
