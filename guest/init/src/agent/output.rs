//! A process's output, which may end with the process even though what it left running holds it open.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// How long the output goes on after the process's end, for a filter such as `tee` to finish.
const LINGER: Duration = Duration::from_secs(1);

/// The most that a pipe holds, unless root has raised `fs.pipe-max-size`.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

pub struct Output<'a> {
    source: &'a File,
    stage: Stage,
}

enum Stage {
    /// The output goes on until its last writer has gone.
    Unlimited,
    /// This pipe closes when the process has ended.
    Running(Arc<PipeReader>),
    Lingering {
        until: Instant,
    },
    /// What is buffered may still be the process's own, if the host has been slow to read.
    Draining {
        bytes_left: usize,
    },
}

impl<'a> Output<'a> {
    /// The output of `source`, which is cut short soon after `running` has closed, if that is given.
    pub fn new(source: &'a File, running: Option<Arc<PipeReader>>) -> Self {
        Self { source, stage: running.map_or(Stage::Unlimited, Stage::Running) }
    }
}

impl Read for Output<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Stage::Running(running) = &self.stage {
            let mut polled =
                [PollFd::new(self.source, PollFlags::IN), PollFd::new(running, PollFlags::IN)];
            retry_on_intr(|| poll(&mut polled, None))?;
            let has_ended = !polled[1].revents().is_empty();
            if has_ended {
                self.stage = Stage::Lingering { until: Instant::now() + LINGER };
            }
        }
        if let Stage::Lingering { until } = self.stage {
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() || !is_readable_within(self.source, left)? {
                self.stage = Stage::Draining { bytes_left: MAX_BUFFERED_BYTES };
            }
        }
        let Stage::Draining { bytes_left } = &mut self.stage else {
            return self.source.read(buffer);
        };
        if *bytes_left == 0 || !is_readable_within(self.source, Duration::ZERO)? {
            return Ok(0);
        }
        let len = self.source.read(buffer)?;
        *bytes_left = bytes_left.saturating_sub(len);
        Ok(len)
    }
}

fn is_readable_within(source: &File, timeout: Duration) -> io::Result<bool> {
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&timeout)))? > 0)
}
