//! Carries the statistics out of the emulated host, and window sizes into it.
//!
//! The inner process answers each request for statistics with a line of JSON. It sends the final
//! ones unasked, since it is gone by the time that they are wanted.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use turnstile::Stats;
use turnstile_api::control::StatsSource;
use turnstile_emulator::Emulator;
use turnstile_sys::{frame, lock};

use crate::failure::Failure;
use crate::terminal::{Size, Sizes};
use crate::threads;

const MAX_REQUEST_BYTES: usize = 16;

#[derive(Serialize, Deserialize)]
enum Request {
    Stats,
    Resize(Size),
}

/// The outer process's view of the inner one.
struct Inner {
    requests: PipeWriter,
    answers: Receiver<Stats>,
    last: Option<Stats>,
}

/// Sends `sizes` to the inner process on `emulator`, and returns a source of its statistics.
pub(super) fn connect(emulator: &mut Emulator, sizes: Option<Sizes>) -> io::Result<StatsSource> {
    let (side_in, requests) = io::pipe()?;
    let (lines, side_out) = io::pipe()?;
    emulator.side_channel(side_in, side_out);
    // Each thread ends with an error once the inner process has gone.
    if let Some(sizes) = sizes {
        let requests = requests.try_clone()?;
        threads::spawn("sizes", move || -> io::Result<()> {
            for size in sizes {
                frame::send(&requests, &Request::Resize(size))?;
            }
            Ok(())
        })?;
    }
    let (sender, answers) = mpsc::channel();
    threads::spawn("stats", move || -> io::Result<()> {
        for line in BufReader::new(lines).lines() {
            sender.send(serde_json::from_str(&line?)?).map_err(io::Error::other)?;
        }
        Ok(())
    })?;
    let inner = Mutex::new(Inner { requests, answers, last: None });
    Ok(Arc::new(move || lock(&inner).stats()))
}

impl Inner {
    fn stats(&mut self) -> Option<Stats> {
        if self.last.as_ref().is_none_or(|stats| stats.end.is_none()) {
            // If the inner process has ended, its last answer is on the way.
            let _ = frame::send(&self.requests, &Request::Stats);
            self.last = self.answers.recv().ok();
        }
        self.last.clone()
    }
}

/// The inner process's view of the outer one.
pub struct Outer {
    requests: File,
    answers: Mutex<File>,
    sizes: Sender<Size>,
}

/// Sends the final statistics when dropped.
pub struct FinalStats(Arc<Outer>, StatsSource);

impl Outer {
    /// The sizes come once [`serve`](Self::serve) has been called.
    pub fn connect() -> io::Result<(Self, Sizes)> {
        let (requests, answers) = turnstile_emulator::open_side_channel()?;
        let (sender, sizes) = mpsc::channel();
        Ok((Self { requests, answers: Mutex::new(answers), sizes: sender }, sizes))
    }

    /// Answers in the background, until the outer process has gone.
    pub fn serve(self, source: StatsSource) -> Result<FinalStats, Failure> {
        let outer = Arc::new(self);
        let final_stats = FinalStats(Arc::clone(&outer), Arc::clone(&source));
        threads::spawn("stats", move || -> io::Result<()> {
            loop {
                match frame::receive(&outer.requests, MAX_REQUEST_BYTES)? {
                    Request::Stats => outer.send_stats(&source)?,
                    // Nobody receives once the command has ended.
                    Request::Resize(size) => _ = outer.sizes.send(size),
                }
            }
        })?;
        Ok(final_stats)
    }

    fn send_stats(&self, source: &StatsSource) -> io::Result<()> {
        // The lock comes first, so that older statistics cannot follow newer ones.
        let mut answers = lock(&self.answers);
        answers.write_all((serde_json::to_string(&source())? + "\n").as_bytes())
    }
}

impl Drop for FinalStats {
    fn drop(&mut self) {
        // The write fails only if the outer process is gone.
        let _ = self.0.send_stats(&self.1);
    }
}
