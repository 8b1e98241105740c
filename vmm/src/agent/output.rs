//! Collects what a process prints.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use turnstile_sys::wait_readable;

use super::process::Process;
use crate::error::{Context, Error, MAX_OUTPUT};

/// How a process ended, and all that it printed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// The process's exit code, or its signal.
    pub status: ExitStatus,
    /// The process's output.
    pub stdout: Vec<u8>,
    /// The process's errors, unless they were merged with its output.
    pub stderr: Vec<u8>,
}

impl Output {
    /// The most bytes that are collected. A guest that prints more has its process killed.
    pub const LIMIT: usize = MAX_OUTPUT;

    pub(crate) fn collect(mut process: Process) -> Result<Self, Error> {
        process.stdin = None;
        let mut streams = [process.stdout.take(), process.stderr.take()];
        let mut texts = [Vec::new(), Vec::new()];
        while streams.iter().any(Option::is_some) {
            read_some(&mut streams, &mut texts).context("read a command's output")?;
            if texts.iter().map(Vec::len).sum::<usize>() > Self::LIMIT {
                process.signal_group(libc::SIGKILL)?;
                return Err(Error::TooMuchOutput);
            }
        }
        // The VM's end would have looked like the end of the streams.
        process.ending.check()?;
        let [stdout, stderr] = texts;
        Ok(Self { status: process.wait()?, stdout, stderr })
    }
}

/// Waits until an open stream has something to read, and closes a stream that has ended.
fn read_some(streams: &mut [Option<UnixStream>; 2], texts: &mut [Vec<u8>; 2]) -> io::Result<()> {
    let ready = match &*streams {
        [Some(stdout), Some(stderr)] => wait_readable([stdout.as_fd(), stderr.as_fd()], None)?,
        [Some(stream), None] | [None, Some(stream)] => {
            [wait_readable([stream.as_fd()], None)?[0]; 2]
        }
        [None, None] => return Ok(()),
    };
    for (index, is_ready) in ready.into_iter().enumerate() {
        if is_ready && let Some(stream) = &mut streams[index] {
            let mut chunk = [0; 64 << 10];
            match stream.read(&mut chunk)? {
                0 => streams[index] = None,
                len => texts[index].extend(&chunk[..len]),
            }
        }
    }
    Ok(())
}
