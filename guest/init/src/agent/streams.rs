//! Joins a process's pipes, or its terminal, to the host.
//!
//! The process does not get the sockets themselves, because `/dev/stdout` cannot open one.
//!
//! A restore cuts the sockets off, and the process must not notice: its input stays open and silent,
//! and its output is discarded.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetpgrp, tcsetwinsize};
use turnstile_init::account::Account;
use turnstile_init::protocol::{Launch, WindowSize};

use super::output::Output;
use super::vsock;
use crate::background::spawn_thread;

const CHUNK_BYTES: usize = 64 << 10;

/// Ctrl-D, the only end of input that a terminal has. Within a line it takes two.
const END_OF_INPUT: u8 = 4;

/// The agent's ends of a process's streams.
pub struct Streams {
    input: Option<File>,
    terminal: Option<File>,
    /// A pipe that closes with this, if the output is to end with the process.
    running: Option<(Arc<PipeReader>, PipeWriter)>,
}

impl Streams {
    /// Also returns the process's own standard input, output and error.
    pub fn connect(launch: &Launch, owner: &Account) -> io::Result<(Self, [OwnedFd; 3])> {
        let input = match launch.ports.stdin {
            Some(port) => Some(vsock::connect(port)?),
            None => None,
        };
        let output = vsock::connect(launch.ports.stdout)?;
        let mut streams = Self { input, terminal: None, running: None };
        if launch.ends_output {
            let (reader, writer) = io::pipe()?;
            streams.running = Some((Arc::new(reader), writer));
        }
        let ends = match launch.terminal {
            Some(size) => streams.through_terminal(output, size)?,
            None => streams.through_pipes(output, launch.ports.stderr)?,
        };
        // Without input, the first end may be /dev/null, which must keep its owner.
        for end in ends.iter().skip(usize::from(streams.input.is_none())) {
            std::os::unix::fs::fchown(end, Some(owner.uid), Some(owner.gid))?;
        }
        Ok((streams, ends))
    }

    pub fn resize(&self, size: WindowSize) {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        if let Some(terminal) = &self.terminal {
            // This fails only if the terminal has hung up.
            let _ = tcsetwinsize(terminal, size);
        }
    }

    /// Refuses further input, and leaves the output as it is.
    pub fn end_input(&self) {
        if let Some(input) = &self.input {
            hang_up(input);
        }
    }

    fn running(&self) -> Option<Arc<PipeReader>> {
        self.running.as_ref().map(|(reader, _)| Arc::clone(reader))
    }

    fn through_pipes(&self, output: File, errors: Option<u32>) -> io::Result<[OwnedFd; 3]> {
        let stdin = match &self.input {
            Some(input) => {
                let input = input.try_clone()?;
                let (stdin, sink) = io::pipe()?;
                spawn_thread(move || match copy(&input, &sink) {
                    Ok(_) => {}
                    Err(error) if vsock::is_cut_off(&error) => wait_for_last_reader(&sink),
                    // The host then learns that nobody reads.
                    Err(_) => hang_up(&input),
                })?;
                stdin.into()
            }
            None => File::open("/dev/null")?.into(),
        };
        let pipe_to = |socket: File| {
            let (source, end) = io::pipe()?;
            let source = File::from(OwnedFd::from(source));
            let running = self.running();
            // If the host stops reading, the pipe closes and the process gets SIGPIPE.
            spawn_thread(move || drop(copy_output(&source, running, socket)))?;
            io::Result::Ok(OwnedFd::from(end))
        };
        let stdout = pipe_to(output)?;
        let stderr = match errors {
            Some(port) => pipe_to(vsock::connect(port)?)?,
            None => stdout.try_clone()?,
        };
        Ok([stdin, stdout, stderr])
    }

    fn through_terminal(&mut self, output: File, size: WindowSize) -> io::Result<[OwnedFd; 3]> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = File::from(openpt(flags)?);
        unlockpt(&terminal)?;
        let device = ioctl_tiocgptpeer(&terminal, flags)?;
        if let Some(input) = &self.input {
            let input = input.try_clone()?;
            let mut keyboard = terminal.try_clone()?;
            spawn_thread(move || {
                let presses = match copy(input, &keyboard) {
                    Err(error) if vsock::is_cut_off(&error) => return,
                    Ok(None | Some(b'\n')) => 1,
                    _ => 2,
                };
                // This fails only if the terminal has hung up.
                let _ = keyboard.write_all(&[END_OF_INPUT; 2][..presses]);
            })?;
        }
        let screen = terminal.try_clone()?;
        let running = self.running();
        spawn_thread(move || {
            // EIO is the terminal's normal end. Any other error means that the host has stopped
            // reading, and a process that waited for it would wait for ever.
            if copy_output(&screen, running, output)
                .is_err_and(|error| error.raw_os_error() != Some(libc::EIO))
            {
                // Both fail only once the terminal's processes have gone.
                let _ = tcgetpgrp(&screen).and_then(|group| kill_process_group(group, Signal::HUP));
                let _ = copy(&screen, io::sink());
            }
        })?;
        self.terminal = Some(terminal);
        self.resize(size);
        Ok([device.try_clone()?, device.try_clone()?, device])
    }
}

fn hang_up(socket: &File) {
    // This fails only if the host has hung up already.
    let _ = shutdown(socket, Shutdown::Both);
}

fn wait_for_last_reader(pipe: &PipeWriter) {
    // A pipe without readers reports an error, whatever is asked. A failure only ends the input.
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(pipe, PollFlags::empty())], None));
}

fn copy_output(source: &File, running: Option<Arc<PipeReader>>, socket: File) -> io::Result<()> {
    match copy(Output::new(source, running), socket) {
        Err(error) if !vsock::is_cut_off(&error) => Err(error),
        // Whoever still writes must neither block nor get SIGPIPE.
        _ => copy(source, io::sink()).map(drop),
    }
}

/// Returns the last byte. Unlike `io::copy` it moves as much at once as a pipe or a packet holds.
fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<Option<u8>> {
    let mut chunk = vec![0; CHUNK_BYTES];
    let mut last = None;
    loop {
        match source.read(&mut chunk) {
            Ok(0) => return Ok(last),
            Ok(len) => {
                last = Some(chunk[len - 1]);
                sink.write_all(&chunk[..len])?;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
