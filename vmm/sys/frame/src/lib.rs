//! Messages on a byte stream. A frame is a length (4 bytes, little-endian) and that many bytes.
//!
//! The sender may be a hostile guest, so every read takes a limit. This is a crate of its own so
//! that the guest's PID 1 can use it without `turnstile-sys`.

use std::fmt::Display;
use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Sends `parts` as one frame, in one write.
pub fn send_bytes(mut sink: impl Write, parts: &[&[u8]]) -> io::Result<()> {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let mut frame = Vec::with_capacity(size_of::<u32>() + len);
    frame.extend(u32::try_from(len).map_err(malformed)?.to_le_bytes());
    for part in parts {
        frame.extend_from_slice(part);
    }
    sink.write_all(&frame)
}

/// Waits for one frame of at most `limit` bytes, and reads nothing beyond it.
pub fn receive_bytes(mut source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    source.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > limit {
        return Err(malformed(format_args!("it has {len} bytes")));
    }
    let mut bytes = vec![0; len];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Sends `message` as one frame, in postcard's format.
pub fn send(sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    send_bytes(sink, &[&postcard::to_allocvec(message).map_err(malformed)?])
}

/// The bytes that [`send`] writes.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    send(&mut frame, message)?;
    Ok(frame)
}

/// Waits for one message of at most `limit` bytes, and reads nothing beyond it.
pub fn receive<T: DeserializeOwned>(source: impl Read, limit: usize) -> io::Result<T> {
    match postcard::take_from_bytes(&receive_bytes(source, limit)?).map_err(malformed)? {
        (message, []) => Ok(message),
        _ => Err(malformed("it goes on after its end")),
    }
}

/// The error for a message that breaks its protocol.
pub fn malformed(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a malformed message: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_arrive_one_at_a_time() {
        let mut wire = encode(&(7u8, "seven")).unwrap();
        send_bytes(&mut wire, &[b"ab", b"", b"c"]).unwrap();
        let mut wire = &wire[..];
        assert_eq!(receive::<(u8, String)>(&mut wire, 7).unwrap(), (7, "seven".into()));
        assert_eq!(receive_bytes(&mut wire, 3).unwrap(), b"abc");
        assert_eq!(receive_bytes(&mut wire, 3).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn malformed_frames_are_errors() {
        let over_the_limit = &[9, 0, 0, 0][..];
        let trailing_byte = &[2, 0, 0, 0, 0, 0];
        let text_longer_than_its_frame = &[5, 0, 0, 0, 0xff, 0xff, 0xff, 0xff, 0x0f];
        for wire in [over_the_limit, trailing_byte, text_longer_than_its_frame] {
            let error = receive::<String>(wire, 8).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{wire:?}");
        }
    }
}
