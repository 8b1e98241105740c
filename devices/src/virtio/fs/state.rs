//! Carries a server's state between a file and the server's channel, which is a pipe unless the
//! server has chosen another. The server never gets the file itself.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A pipe's capacity.
const CHUNK_BYTES: usize = 64 << 10;

/// Copies until `source` ends. `io::copy` may choose system calls that the sandbox forbids.
pub(super) fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        match source.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(len) => sink.write_all(&chunk[..len])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// The frontend's end of a channel, on which no call waits for longer than a timeout.
pub(super) struct Channel {
    file: File,
    timeout: Duration,
}

impl Channel {
    pub(super) fn new(file: File, timeout: Duration) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Self { file, timeout })
    }

    fn when_ready(
        &self,
        readiness: PollFlags,
        mut call: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let timeout = Timespec::try_from(self.timeout).map_err(io::Error::other)?;
        loop {
            match call(&self.file) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            if poll(&mut [PollFd::new(&self.file, readiness)], Some(&timeout))? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Channel {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |mut file| file.read(out))
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
