//! Carries a file or a tree between the host and a guest, for `turnstile cp`. Both run this code.
//!
//! The stream is a frame for each entry, parents first, and then one with `None`. A file's entry is
//! followed by its data in frames, the last of them empty. Unlike tar's, no part has an unbounded length.

mod receive;
mod send;

use std::ffi::OsString;

pub use receive::{Trust, receive};
pub use send::send;
use serde::{Deserialize, Serialize};

/// The argument with which PID 1's program runs [`send`]. The source and `true` or `false` follow.
pub const SEND_TOOL: &str = "send-1";

/// The argument with which PID 1's program runs [`receive`]. The destination follows.
pub const RECEIVE_TOOL: &str = "receive-1";

/// The most bytes in a frame.
const MAX_FRAME: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    /// For the first entry the source's name, which is empty if only its contents are meant. For the
    /// others, the path below the source.
    path: OsString,
    kind: Kind,
    mode: u32,
    /// The seconds and nanoseconds of the modification time.
    modified: (i64, i64),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Directory,
    File,
    Symlink(OsString),
    Fifo,
}

#[cfg(test)]
mod tests;
