//! JSON lines: the statistics so far at each interval, and the final ones at the end.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use turnstile_api::control::StatsSource;

use crate::failure::Failure;
use crate::output::ignore_broken_pipe;
use crate::threads;

pub struct Lines {
    /// Dropping this asks for the last line.
    running: Sender<()>,
    writer: JoinHandle<io::Result<()>>,
}

impl Lines {
    pub fn start(mut file: File, interval: Duration, source: StatsSource) -> Result<Self, Failure> {
        let (running, ended) = mpsc::channel();
        let write = move || {
            let mut due = Instant::now();
            loop {
                due = Instant::now().max(due + interval);
                let is_due =
                    ended.recv_timeout(due - Instant::now()) == Err(RecvTimeoutError::Timeout);
                let Some(stats) = source() else { return Ok(()) };
                // One write keeps a reader from seeing half of a line.
                file.write_all((serde_json::to_string(&stats)? + "\n").as_bytes())?;
                if !is_due || stats.end.is_some() {
                    return Ok(());
                }
            }
        };
        Ok(Self { running, writer: threads::spawn("stats-lines", write)? })
    }

    pub fn finish(self) -> io::Result<()> {
        drop(self.running);
        ignore_broken_pipe(threads::join(self.writer))
    }
}
