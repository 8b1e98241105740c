//! Requests and replies between the roles of the shim. All are one executable, so there are no
//! versions. What comes from the guest may be anything at all.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use turnstile_sys::frame;

/// The longest frame, which is as much as one of containerd's own messages may hold.
pub const MAX_FRAME_BYTES: usize = 4 << 20;

pub fn receive<T: DeserializeOwned>(source: impl Read) -> io::Result<T> {
    frame::receive(source, MAX_FRAME_BYTES)
}

/// Sends a request, and waits for its [`reply`]. The error is an [`io::Error`] only if the
/// connection is lost.
pub fn call<T: DeserializeOwned>(
    mut to: &UnixStream,
    from: &UnixStream,
    request: &impl Serialize,
) -> Result<T> {
    let request = frame::encode(request)
        .map_err(|error| anyhow!("a path that is not UTF-8 cannot reach a VM ({error})"))?;
    wait_for_reply(to.write_all(&request), to, from)
}

/// The second half of [`call`], for a request whose sending has ended in `sent`.
pub fn wait_for_reply<T: DeserializeOwned>(
    sent: io::Result<()>,
    to: &UnixStream,
    from: &UnixStream,
) -> Result<T> {
    let reply = sent.and_then(|()| receive::<Result<T, String>>(from));
    if reply.is_err() {
        // A late reply would be taken for the next one.
        hang_up(to);
    }
    reply.context("the VM has ended, or does not answer")?.map_err(anyhow::Error::msg)
}

pub fn reply(sink: impl Write, result: Result<impl Serialize, impl Display>) -> io::Result<()> {
    frame::send(sink, &result.map_err(|error| format!("{error:#}")))
}

/// Ends a connection, and wakes the threads that wait on it.
pub fn hang_up(stream: &UnixStream) {
    // This fails only if the other side has hung up already.
    let _ = stream.shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use super::*;

    #[test]
    fn a_guest_cannot_claim_memory_or_pass_data_off_as_a_message() {
        for frame in [&[0xff, 0xff, 0xff, 0xff][..], &[0, 0, 0, 0], &[2, 0, 0, 0, 1, b'7']] {
            assert_eq!(receive::<u32>(frame).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
        assert_eq!(receive::<u32>(&[1, 0, 0, 0, 7][..]).unwrap(), 7);
    }

    #[test]
    fn a_request_that_cannot_be_encoded_leaves_the_connection_usable() {
        let (shim, guest) = UnixStream::pair().unwrap();
        let error = call::<u32>(&shim, &shim, &Path::new(OsStr::from_bytes(b"\xff"))).unwrap_err();
        assert!(!error.is::<io::Error>() && error.to_string().contains("UTF-8"), "{error}");
        reply(&guest, io::Result::Ok(7_u32)).unwrap();
        assert_eq!(call::<u32>(&shim, &shim, &()).unwrap(), 7);
    }
}
