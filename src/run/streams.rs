//! Joins the command's standard streams to this process's own.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::thread::JoinHandle;

use rustix::stdio::{stderr, stdout};
use turnstile::Process;
use turnstile_emulator::{Blocking, is_full, is_same_file};
use turnstile_sys::Context;

use crate::failure::Failure;
use crate::threads;

const CHUNK_BYTES: usize = 128 << 10;

/// The threads that copy the output, with the name of each stream.
pub struct Streams(Vec<(&'static str, JoinHandle<io::Result<()>>)>);

/// Whether stdout and stderr lead to one place, where they should keep their order.
pub fn are_merged() -> bool {
    is_same_file(stdout(), stderr())
}

/// Whether it is a reader here, and not the guest, that holds the output up.
pub fn are_waiting_for_reader() -> bool {
    is_full(stdout()) || is_full(stderr())
}

impl Streams {
    /// A stream whose reader goes is closed in turn, so the command sees a broken pipe.
    pub fn start(input: OwnedFd, process: &mut Process) -> Result<Self, Failure> {
        if let Some(sink) = process.stdin.take() {
            // Nobody waits for this thread: the command need not read its input to the end.
            threads::spawn("stdin", move || {
                if let Err(error) = copy(Blocking(input), &sink) {
                    log::warn!("cannot read stdin: {error}");
                }
            })?;
        }
        let mut outputs = Vec::new();
        for (name, source, sink) in [
            ("stdout", process.stdout.take(), stdout()),
            ("stderr", process.stderr.take(), stderr()),
        ] {
            if let Some(source) = source {
                outputs.push((name, threads::spawn(name, move || copy(source, Blocking(sink)))?));
            }
        }
        Ok(Self(outputs))
    }

    /// Waits until all output has been delivered.
    pub fn finish(self) -> Result<(), Failure> {
        for (name, thread) in self.0 {
            threads::join(thread).context(format!("write to {name}"))?;
        }
        Ok(())
    }
}

/// Copies until either side closes, which is no error.
fn copy(source: impl Read, mut sink: impl Write) -> io::Result<()> {
    match io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, source), &mut sink) {
        Err(error)
            if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}
