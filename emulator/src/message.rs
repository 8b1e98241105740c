//! What this machine and the supervisor say to each other.
//!
//! A frame is a kind (1 byte), a stream (2), a payload length (4) and the payload, little-endian.
//! Both ends are the same executable, so the format needs no version.

use std::io::{self, Read};

/// The most payload that one frame carries.
pub(crate) const MAX_PAYLOAD: usize = 16 << 10;

/// Names a one-way flow of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stream(u16);

impl Stream {
    pub const STDIN: Self = Self(0);
    pub const STDOUT: Self = Self(1);
    pub const STDERR: Self = Self(2);
    pub const SIDE_IN: Self = Self(3);
    pub const SIDE_OUT: Self = Self(4);
    /// Has neither a source nor a sink.
    pub const NONE: Self = Self(u16::MAX);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// The next bytes of a stream.
    Data(Stream, Vec<u8>),
    /// A stream's source has no more.
    End(Stream),
    /// A stream's sink has taken one `Data`, so there is room for another.
    Taken(Stream),
    /// A stream's sink takes no more.
    Refused(Stream),
    Control(Control),
}

/// A message about the program, not about one of its streams.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// The program is running.
    Started,
    /// Send the program this signal.
    Signal(i32),
    /// The program ended with this `wait` status.
    Exited(i32),
    /// The supervisor cannot go on.
    Failed(String),
    /// The supervisor wants the time.
    AskTime,
    /// This machine's time, in nanoseconds since 1970.
    Time(i64),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let no_stream = Stream(0);
        let (kind, stream, payload): (u8, Stream, &[u8]) = match self {
            Self::Data(stream, bytes) => (0, *stream, bytes),
            Self::End(stream) => (1, *stream, &[]),
            Self::Taken(stream) => (2, *stream, &[]),
            Self::Refused(stream) => (3, *stream, &[]),
            Self::Control(Control::Started) => (4, no_stream, &[]),
            Self::Control(Control::Signal(number)) => (5, no_stream, &number.to_le_bytes()),
            Self::Control(Control::Exited(status)) => (6, no_stream, &status.to_le_bytes()),
            Self::Control(Control::Failed(reason)) => (7, no_stream, reason.as_bytes()),
            Self::Control(Control::AskTime) => (8, no_stream, &[]),
            Self::Control(Control::Time(nanoseconds)) => (9, no_stream, &nanoseconds.to_le_bytes()),
        };
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        [&[kind][..], &stream.0.to_le_bytes(), &length.to_le_bytes(), payload].concat()
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; 7];
        from.read_exact(&mut header)?;
        let [kind, stream_low, stream_high, length @ ..] = header;
        let stream = Stream(u16::from_le_bytes([stream_low, stream_high]));
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_PAYLOAD {
            return Err(malformed());
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload)?;

        let number = || payload[..].try_into().map(i32::from_le_bytes).map_err(|_| malformed());
        Ok(match kind {
            0 => Self::Data(stream, payload),
            1 => Self::End(stream),
            2 => Self::Taken(stream),
            3 => Self::Refused(stream),
            4 => Self::Control(Control::Started),
            5 => Self::Control(Control::Signal(number()?)),
            6 => Self::Control(Control::Exited(number()?)),
            7 => Self::Control(Control::Failed(String::from_utf8_lossy(&payload).into_owned())),
            8 => Self::Control(Control::AskTime),
            9 => {
                let bytes = payload[..].try_into().map_err(|_| malformed())?;
                Self::Control(Control::Time(i64::from_le_bytes(bytes)))
            }
            _ => return Err(malformed()),
        })
    }
}

pub(crate) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a malformed message arrived")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_message_survives_the_wire() {
        let messages = [
            Message::Data(Stream(300), vec![0xff; MAX_PAYLOAD]),
            Message::End(Stream::STDIN),
            Message::Taken(Stream::STDOUT),
            Message::Refused(Stream::STDERR),
            Message::Control(Control::Started),
            Message::Control(Control::Signal(15)),
            Message::Control(Control::Exited(125 << 8)),
            Message::Control(Control::Failed("no disk".into())),
            Message::Control(Control::AskTime),
            Message::Control(Control::Time(i64::MAX)),
        ];
        let wire: Vec<u8> = messages.iter().flat_map(Message::encode).collect();
        let mut wire = &wire[..];
        for message in messages {
            assert_eq!(Message::read(&mut wire).unwrap(), message);
        }
        assert!(wire.is_empty());
    }

    #[test]
    fn malformed_frames_are_errors() {
        let unknown_kind = [99, 0, 0, 0, 0, 0, 0];
        let huge_payload = [0, 0, 0, 0xff, 0xff, 0xff, 0xff];
        let signal_without_number = [5, 0, 0, 0, 0, 0, 0];
        for frame in [unknown_kind, huge_payload, signal_without_number] {
            let error = Message::read(&mut &frame[..]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }
}
