//! Carries a process's streams to and from the shim.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::termios::{Winsize, tcsetwinsize};
use turnstile_sys::frame;

use super::protocol::{DATA, ERRORS, RESIZE};
use crate::rpc::MAX_FRAME_BYTES;

/// After the exit, a pipe holds no more than this of the process's own. What it left behind could
/// write for ever.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// How long what a process left behind, such as the rest of a pipeline, may keep its output open.
/// runc's shim waits as long.
const LINGER: Duration = Duration::from_secs(2);

pub struct Streams {
    input: File,
    is_terminal: bool,
    /// Each output, with the first byte of its frames.
    outputs: Vec<(u8, File)>,
}

impl Streams {
    pub fn of_pipes(input: PipeWriter, output: PipeReader, errors: PipeReader) -> Self {
        let [input, output, errors] =
            [OwnedFd::from(input), output.into(), errors.into()].map(File::from);
        Self { input, is_terminal: false, outputs: vec![(DATA, output), (ERRORS, errors)] }
    }

    pub fn of_terminal(terminal: OwnedFd) -> io::Result<Self> {
        let outputs = vec![(DATA, terminal.try_clone()?.into())];
        Ok(Self { input: terminal.into(), is_terminal: true, outputs })
    }

    /// Returns once all that the process wrote has been sent. `ended` turns readable with its exit.
    pub fn relay(self, from_shim: File, ended: &OwnedFd) -> io::Result<()> {
        let Self { input, is_terminal, mut outputs } = self;
        thread::Builder::new().spawn(move || forward_input(&from_shim, input, is_terminal))?;
        let to_shim = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut chunk = vec![0; 64 << 10];
        let mut has_exited = false;
        let mut sent_after_exit = 0;
        // Only the time spent waiting for output counts, not that spent waiting for its reader.
        let mut linger = LINGER;
        while !outputs.is_empty() && sent_after_exit <= 2 * MAX_PIPE_BYTES {
            let mut sources: Vec<_> =
                outputs.iter().map(|(_, output)| PollFd::new(output, PollFlags::IN)).collect();
            if has_exited {
                let timeout = Timespec::try_from(linger).map_err(io::Error::other)?;
                let start = Instant::now();
                if retry_on_intr(|| poll(&mut sources, Some(&timeout)))? == 0 {
                    break;
                }
                linger = linger.saturating_sub(start.elapsed());
            } else {
                sources.push(PollFd::new(ended, PollFlags::IN));
                retry_on_intr(|| poll(&mut sources, None))?;
                has_exited = !sources[outputs.len()].revents().is_empty();
            }
            let ready: Vec<_> = sources.iter().map(|source| !source.revents().is_empty()).collect();
            for index in (0..outputs.len()).rev().filter(|index| ready[*index]) {
                let (kind, output) = &mut outputs[index];
                // A terminal ends with an error.
                match output.read(&mut chunk).unwrap_or(0) {
                    0 => drop(outputs.remove(index)),
                    len => {
                        frame::send_bytes(&to_shim, &[&[*kind], &chunk[..len]])?;
                        sent_after_exit += if has_exited { len } else { 0 };
                    }
                }
            }
        }
        Ok(())
    }
}

fn forward_input(from_shim: &File, input: File, is_terminal: bool) -> io::Result<()> {
    let mut input = Some(input);
    loop {
        match (&frame::receive_bytes(from_shim, MAX_FRAME_BYTES)?[..], &mut input) {
            // Input that the process does not want is dropped, so that the rest still gets through.
            ([DATA, bytes @ ..], Some(input)) => _ = input.write_all(bytes),
            (&[RESIZE, a, b, c, d], Some(terminal)) => {
                let [ws_row, ws_col] = [[a, b], [c, d]].map(u16::from_le_bytes);
                // This fails for a pipe, which has no size.
                let _ =
                    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
            }
            // As under runc, a terminal outlives its input.
            ([], _) if !is_terminal => input = None,
            _ => {}
        }
    }
}
