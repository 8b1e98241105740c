//! The host's end of the guest's streams.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SocketFlags, accept_with};

use crate::stream::{Order, PIECE_BYTES, PORT, Pattern};

static PATTERN: LazyLock<Pattern<'static>> =
    LazyLock::new(|| Pattern::new(vec![0; Pattern::BYTES].leak()));

/// How long any wait for the guest may take.
const GUEST_TIMEOUT: Duration = Duration::from_secs(180);

/// Listens for the guest whose vsock device has `socket` in `directory`, by Firecracker's convention.
pub fn listen_beside(directory: &Path, socket: &str) -> io::Result<UnixListener> {
    // The directory's own path may be too long for a socket's.
    let directory = File::open(directory)?;
    let path = format!("/proc/self/fd/{}/{socket}_{PORT}", directory.as_raw_fd());
    // The bind reports a socket that could not be removed.
    let _ = fs::remove_file(&path);
    UnixListener::bind(path)
}

/// The guest's connection to a socket of either kind. Neither this nor its I/O waits for ever.
pub fn accept<S: From<OwnedFd>>(listener: impl AsFd) -> io::Result<S> {
    set_socket_timeout(&listener, Timeout::Recv, Some(GUEST_TIMEOUT))?;
    let connection = accept_with(listener, SocketFlags::CLOEXEC)?;
    for direction in [Timeout::Recv, Timeout::Send] {
        set_socket_timeout(&connection, direction, Some(GUEST_TIMEOUT))?;
    }
    Ok(connection.into())
}

/// The other end of [`crate::Step::Receive`].
pub fn give(mut connection: impl Write, bytes: u64) -> io::Result<()> {
    for offset in (0..bytes).step_by(PIECE_BYTES) {
        connection.write_all(PATTERN.piece(offset, bytes))?;
    }
    Ok(())
}

/// The other end of [`crate::Step::Send`], which checks every byte.
pub fn take(mut connection: impl Read, bytes: u64) -> io::Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    let mut offset = 0;
    while offset < bytes {
        let expected = PATTERN.piece(offset, bytes);
        let length = connection.read(&mut buffer[..expected.len()])?;
        if length == 0 {
            return Err(io::Error::other(format!("the stream ends after {offset} bytes")));
        } else if buffer[..length] != expected[..length] {
            return Err(io::Error::other(format!("wrong data after {offset} bytes")));
        }
        offset += length as u64;
    }
    Ok(())
}

/// The other end of [`crate::Step::StreamLoad`].
pub fn serve(mut connection: impl Read + Write) -> io::Result<()> {
    loop {
        let mut order = [0; _];
        connection.read_exact(&mut order)?;
        let order = Order::from_bytes(order);
        if order == Order::LAST {
            return Ok(());
        }
        take(&mut connection, order.take)?;
        give(&mut connection, order.give)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_short_or_has_one_wrong_bit_is_refused() {
        let mut stream = Vec::new();
        give(&mut stream, 300_000).unwrap();
        assert!(take(&stream[..], 300_000).is_ok());
        assert!(take(&stream[..], 300_001).is_err());
        stream[200_000] ^= 1;
        assert!(take(&stream[..], 300_000).is_err());
    }
}
