//! What this machine and the supervisor say to each other.
//!
//! Both ends are the same executable, so the format needs no version.

use serde::{Deserialize, Serialize};

/// The most bytes of a stream that one message carries.
pub(crate) const MAX_PAYLOAD: usize = 16 << 10;
/// The size of the largest message, with room for its kind, stream and length.
pub(crate) const MAX_MESSAGE: usize = MAX_PAYLOAD + 8;

/// A one-way flow of bytes to or from the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// The program's standard input.
    Stdin,
    /// The program's standard output.
    Stdout,
    /// The program's standard error.
    Stderr,
    /// The side channel towards the program.
    SideIn,
    /// The side channel from the program.
    SideOut,
    /// A stream of a [`Mux`](crate::Mux) that the program and its caller run on the side channel.
    Numbered(u64),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Message<C> {
    /// The next bytes of a stream.
    Data(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// A stream's source has no more.
    End(Stream),
    /// A stream's sink has taken one `Data`, so there is room for another.
    Taken(Stream),
    /// A stream's sink takes no more.
    Refused(Stream),
    Control(C),
}

/// A message about the run, not about one of its streams.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Means nothing, and is sent for the interrupt that announces it.
    Wake,
}

#[cfg(test)]
mod tests {
    use turnstile_sys::frame;

    use super::*;

    #[test]
    fn every_kind_of_message_survives_the_wire() {
        let messages = [
            Message::Data(Stream::SideOut, vec![0xff; MAX_PAYLOAD]),
            Message::End(Stream::Stdin),
            Message::Taken(Stream::Stdout),
            Message::Refused(Stream::Stderr),
            Message::Control(Control::Started),
            Message::Control(Control::Signal(15)),
            Message::Control(Control::Exited(125 << 8)),
            Message::Control(Control::Failed("no disk".into())),
            Message::Control(Control::AskTime),
            Message::Control(Control::Time(i64::MAX)),
            Message::Control(Control::Wake),
        ];
        for message in messages {
            let wire = frame::encode(&message).unwrap();
            assert_eq!(
                frame::receive::<Message<Control>>(&wire[..], MAX_MESSAGE).unwrap(),
                message
            );
        }
    }
}
