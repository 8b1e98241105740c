//! This process's standard streams as the ends of the program's.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fstat;
use rustix::io::Errno;

/// Reads and writes without a buffer or a lock, and waits even if another process that shares the
/// descriptor has made it non-blocking.
pub struct Blocking<Fd>(pub Fd);

impl<Fd: AsFd> Blocking<Fd> {
    fn retry(
        &self,
        readiness: PollFlags,
        mut transfer: impl FnMut(&Fd) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match transfer(&self.0) {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&self.0, readiness)], None)?,
                result => return Ok(result?),
            };
        }
    }
}

impl<Fd: AsFd> Read for Blocking<Fd> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |fd| rustix::io::read(fd, &mut *buffer))
    }
}

impl<Fd: AsFd> Write for Blocking<Fd> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |fd| rustix::io::write(fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether a write to `sink` would have to wait for the reader.
pub fn is_full(sink: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&sink, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0)
}

/// Whether two descriptors lead to one file, pipe or terminal.
pub fn is_same_file(first: impl AsFd, second: impl AsFd) -> bool {
    let identity = |fd: BorrowedFd<'_>| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    identity(first.as_fd()).is_ok_and(|first| identity(second.as_fd()) == Ok(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_blocking_ends_of_a_pipe_lose_nothing() {
        let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::NONBLOCK).unwrap();
        assert!(is_same_file(&reader, &writer));
        let sender = std::thread::spawn(|| Blocking(writer).write_all(&vec![7; 1 << 20]));
        assert_eq!(io::copy(&mut Blocking(reader), &mut io::sink()).unwrap(), 1 << 20);
        sender.join().unwrap().unwrap();
    }
}
