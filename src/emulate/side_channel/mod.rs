//! Carries what the outer process is asked about the VM to the inner one: statistics, window sizes,
//! `exec`, `stop`, `snapshot` and the connections of `--vsock`.
//!
//! The side channel has a [`Mux`] of its own. The outer process makes numbered calls, which the inner
//! one answers in any order. A guest that has taken over the emulated host can forge the answers.

mod connections;
mod inner;
mod outer;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

pub use inner::Outer;
pub use outer::Inner;
use serde::{Deserialize, Serialize};
use turnstile_emulator::{Mux, Stream};

use crate::control::Exec;
use crate::failure::Failure;
use crate::terminal::Size;

/// Room for the longest command, and for the statistics of the largest VM.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

#[derive(Serialize, Deserialize)]
enum Message {
    // From the outer process.
    Call(u64, Call),
    Resize(Size),
    Kill,
    Resume,
    EndAsSaved,
    /// The launcher has been told that the VM is up.
    GoOn,
    /// Whether a program listens for the last [`Self::CallHost`].
    HostAnswer(bool),

    // From the inner process.
    /// The text is the statistics' JSON, or empty.
    Answer(u64, Result<String, Failure>),
    /// A detached VM is up.
    Up,
    /// These come unasked, since the inner process is gone by the time that they are wanted.
    FinalStats(String),
    /// The guest connects to the host's `port` by vsock. The inner process numbers these connections.
    CallHost {
        number: u32,
        port: u32,
    },
}

#[derive(Serialize, Deserialize)]
enum Call {
    Stats,
    /// The process's sockets are joined to the call's [`ProcessStreams`].
    Spawn(Exec),
    /// A program has connected to the socket of `--vsock`.
    ConnectToGuest,
    CheckSnapshot,
    /// The snapshot goes to the staging directory.
    Save {
        stop: bool,
    },
}

/// The streams of the process that one call starts. Each side adds its sinks before the message that
/// lets the other add the sources.
struct ProcessStreams {
    requests: Stream,
    reports: Stream,
    stdin: Stream,
    stdout: Stream,
    stderr: Stream,
}

impl ProcessStreams {
    fn of(call: u64) -> Self {
        let [requests, reports, stdin, stdout, stderr] =
            [0, 1, 2, 3, 4].map(|index| Stream::Numbered(call * 8 + index));
        Self { requests, reports, stdin, stdout, stderr }
    }
}

/// Writes `stream` to a socket that is also being read, whose close would thus not pass the end on.
fn add_session_sink(mux: &Mux<Message>, stream: Stream, session: &UnixStream) -> io::Result<()> {
    let ended = session.try_clone()?;
    // The call fails only if the other end has gone.
    mux.add_sink(stream, session.try_clone()?, move |_| drop(ended.shutdown(Shutdown::Write)));
    Ok(())
}
