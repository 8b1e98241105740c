//! The host's ends of a process's streams: containerd's FIFOs, or a file.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

/// No event tells that a FIFO has been emptied, or has lost or gained a reader, so it is probed.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

pub enum Sink {
    Null,
    File(File),
    Fifo {
        writer: File,
        /// A reader that is never read, so that the process outlives a restart of the real reader.
        keeper: Option<File>,
    },
}

/// Whether a client has a sink's FIFO open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Present,
    Absent,
}

pub struct Source(File);

impl Sink {
    /// Opens a stream as containerd names it. An empty name is no stream.
    pub fn open(name: &str) -> Result<Self> {
        let opened = match name.split_once("://") {
            None if name.is_empty() => return Ok(Self::Null),
            None if fs::metadata(name).is_ok_and(|it| it.file_type().is_fifo()) => {
                Self::open_fifo(name)
            }
            None => File::options().append(true).open(name).map(Self::File),
            Some(("file", path)) => {
                let path = PathBuf::from(decode(path));
                if let Some(parent) = path.parent() {
                    fs::create_dir_all(parent)?;
                }
                File::options().append(true).create(true).mode(0o640).open(path).map(Self::File)
            }
            Some((scheme, _)) => bail!("output cannot go to a {scheme}:// address"),
        };
        opened.with_context(|| format!("cannot open {name}"))
    }

    fn open_fifo(path: &str) -> io::Result<Self> {
        let keeper = Some(open_reader(path)?);
        let writer = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        Ok(Self::Fifo { writer, keeper })
    }

    /// While a FIFO stays full, asks `keep_waiting` from time to time whether to go on.
    pub fn write(&mut self, mut bytes: &[u8], keep_waiting: impl Fn(Reader) -> bool) -> Result<()> {
        let timeout = Timespec::try_from(PROBE_INTERVAL)?;
        while !bytes.is_empty() {
            let (Self::File(file) | Self::Fifo { writer: file, .. }) = self else { break };
            match file.write(bytes) {
                Ok(len) => bytes = &bytes[len..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let mut room = [PollFd::new(file, PollFlags::OUT)];
                    if retry_on_intr(|| poll(&mut room, Some(&timeout)))? == 0 {
                        ensure!(keep_waiting(self.reader()), "nobody has read it");
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Waits until a FIFO has been read empty, and asks `keep_waiting` as [`write`](Self::write)
    /// does.
    pub fn drain(&mut self, keep_waiting: impl Fn(Reader) -> bool) -> Result<()> {
        let mut pause = Duration::from_millis(1);
        while let Self::Fifo { writer, .. } = self
            && ioctl_fionread(writer)? > 0
        {
            ensure!(keep_waiting(self.reader()), "nobody has read it");
            thread::sleep(pause);
            pause = PROBE_INTERVAL.min(2 * pause);
        }
        Ok(())
    }

    pub fn reader(&mut self) -> Reader {
        let Self::Fifo { writer, keeper } = self else { return Reader::Absent };
        // A FIFO without readers polls as an error. Its contents stay while the writer is open.
        *keeper = None;
        let mut probe = [PollFd::new(writer, PollFlags::empty())];
        let has_error = retry_on_intr(|| poll(&mut probe, Some(&Timespec::default()))) == Ok(1);
        // If this fails, a write fails too once the reader has gone, and is reported.
        *keeper = open_reader(&format!("/proc/self/fd/{}", writer.as_raw_fd())).ok();
        if has_error { Reader::Absent } else { Reader::Present }
    }
}

/// What a part of an address stands for.
pub fn decode(part: &str) -> OsString {
    OsString::from_vec(percent_encoding::percent_decode_str(part).collect())
}

fn open_reader(fifo: &str) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fifo)
}

impl Source {
    /// Opens a FIFO, and also returns a writer. While that is open, a client that leaves does not
    /// end the input.
    pub fn open(name: &str) -> io::Result<(Self, File)> {
        let reader = open_reader(name)?;
        let writer = File::options().write(true).open(name)?;
        rustix::io::ioctl_fionbio(&reader, false)?;
        Ok((Self(reader), writer))
    }

    /// Returns 0 at the end, or once the other end of `agent` has gone.
    pub fn read(&mut self, chunk: &mut [u8], agent: impl AsFd) -> io::Result<usize> {
        let mut sources =
            [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&agent, PollFlags::RDHUP)];
        retry_on_intr(|| poll(&mut sources, None))?;
        if sources[1].revents().is_empty() { self.0.read(chunk) } else { Ok(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_in_a_file_address_is_decoded() {
        let dir = tempfile::tempdir().unwrap();
        Sink::open(&format!("file://{}/my%20logs/a+b", dir.path().display())).unwrap();
        assert!(dir.path().join("my logs/a+b").exists());
    }
}
