//! How the parts of the shim talk. All are one executable, so there are no versions.
//!
//! A frame is a kind (1 byte), a length (4, little-endian) and that many bytes. What comes from
//! the guest may be anything at all.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// As much as one of containerd's own messages may hold.
const LIMIT: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// JSON.
    Message,
    /// Bytes of a process's input or output.
    Data,
    /// Bytes of its errors.
    Errors,
}

pub fn send_frame(mut sink: impl Write, kind: Kind, bytes: &[u8]) -> io::Result<()> {
    let len = u32::try_from(bytes.len()).map_err(io::Error::other)?;
    sink.write_all(&[&[kind as u8][..], &len.to_le_bytes(), bytes].concat())
}

pub fn receive_frame(mut source: impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut head = [0; 5];
    source.read_exact(&mut head)?;
    let [kind, len @ ..] = head;
    let kind = [Kind::Message, Kind::Data, Kind::Errors].get(usize::from(kind)).copied();
    let len = u32::from_le_bytes(len) as usize;
    let kind = kind.filter(|_| len <= LIMIT).ok_or(io::ErrorKind::InvalidData)?;
    let mut bytes = vec![0; len];
    source.read_exact(&mut bytes).map(|()| (kind, bytes))
}

pub fn send(sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    send_frame(sink, Kind::Message, &serde_json::to_vec(message)?)
}

pub fn receive<T: DeserializeOwned>(source: impl Read) -> io::Result<T> {
    match receive_frame(source)? {
        (Kind::Message, bytes) => Ok(serde_json::from_slice(&bytes)?),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Sends a question, and waits for its [`answer`].
pub fn exchange<T: DeserializeOwned>(
    to: &UnixStream,
    from: &UnixStream,
    question: &impl Serialize,
) -> anyhow::Result<T> {
    let answer = send(to, question).and_then(|()| receive::<Result<T, String>>(from));
    // A late answer would be taken for the next one.
    let answer = answer.inspect_err(|_| drop(to.shutdown(Shutdown::Both)));
    answer.context("the VM has ended, or does not answer")?.map_err(anyhow::Error::msg)
}

pub fn answer(sink: impl Write, result: Result<impl Serialize, impl Display>) -> io::Result<()> {
    send(sink, &result.map_err(|error| format!("{error:#}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_claim_memory_or_pass_data_off_as_a_message() {
        for frame in [&[0, 0xff, 0xff, 0xff, 0xff][..], &[9, 0, 0, 0, 0], &[1, 1, 0, 0, 0, b'7']] {
            assert_eq!(receive::<u32>(frame).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
        assert_eq!(receive::<u32>(&[0, 1, 0, 0, 0, b'7'][..]).unwrap(), 7);
    }
}
