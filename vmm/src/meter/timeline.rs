//! When each stage of a VM's start was done.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use turnstile_sys as sys;

use crate::stats::Stage;

#[derive(Debug)]
pub(crate) struct Timeline {
    origin: Instant,
    stages: Mutex<Vec<Stage>>,
}

impl Timeline {
    pub(crate) fn start() -> Self {
        Self { origin: Instant::now(), stages: Mutex::default() }
    }

    pub(crate) fn mark(&self, stage: &str) {
        sys::lock(&self.stages).push(Stage { stage: stage.into(), done_ns: self.elapsed_ns() });
    }

    pub(super) fn elapsed_ns(&self) -> u64 {
        nanos(self.origin.elapsed())
    }

    pub(super) fn stages(&self) -> Vec<Stage> {
        sys::lock(&self.stages).clone()
    }
}

pub(super) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
