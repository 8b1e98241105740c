//! What the host and the agent say to each other over vsock.
//!
//! The agent makes every connection, so nothing in the guest listens. It first connects to
//! [`CONTROL_PORT`], sends its [`VERSION`], and takes [`Order`]s. Each process then has a connection
//! of its own, on which the host sends a [`Launch`] and [`Request`]s and the agent [`Report`]s, and
//! one for each standard stream. The host picks those ports at random, and accepts each once.
//!
//! A message is its length, in 4 little-endian bytes, and then its postcard encoding.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::setup::Device;

/// Changes whenever a message does.
pub const VERSION: u32 = 2;

/// The host's port for orders.
pub const CONTROL_PORT: u32 = 0xffff_0000;

/// The longest message from the guest.
pub const GUEST_LIMIT: usize = 4 << 10;

/// The longest message from the host. Linux gives a program at most 6 MiB of arguments.
pub const HOST_LIMIT: usize = 8 << 20;

/// But for a [`Chore`], since the drivers of a GPU have tens of MiB.
pub const CHORE_LIMIT: usize = 128 << 20;

/// From the host, on the control connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Connect to this port for a [`Launch`].
    Run(u32),
    /// End all processes, leave the disks clean and power off.
    ShutDown,
    /// Connect to this port for a [`Chore`], and give the [`Answer`] there.
    Tend(u32),
}

/// What the host needs of the guest's kernel, for the device in a slot of the PCI bus.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Chore {
    /// Find it, and wait until it can be used.
    Add {
        /// Its slot, and what to make of it.
        device: Device,
        /// The images of the modules to load first.
        modules: Vec<Vec<u8>>,
    },
    /// Name its disks.
    ListDisks {
        /// Its slot.
        slot: usize,
    },
    /// Let go of it, unless one of its disks is in use.
    Remove {
        /// Its slot.
        slot: usize,
    },
}

/// The disks that a [`Chore`] asked for, or why it failed.
pub type Answer = Result<Vec<String>, String>;

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// Looked for on the `PATH` unless it has a slash.
    pub program: OsString,
    /// Those after the program's name.
    pub args: Vec<OsString>,
    /// Added to the defaults, in order.
    pub env: Vec<(OsString, OsString)>,
    /// `/` by default.
    pub workdir: Option<OsString>,
    /// `USER[:GROUP]`, each a name or a number. Root by default.
    pub user: Option<String>,
    /// With one, the streams are a terminal.
    pub terminal: Option<WindowSize>,
    /// Whether its end is that of all other processes.
    pub is_main: bool,
    /// The host's ports for its streams.
    pub ports: Ports,
}

/// Where a process's streams lead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    /// Without one, there is nothing to read.
    pub stdin: Option<u32>,
    /// Always there.
    pub stdout: u32,
    /// Without one, it goes where `stdout` does.
    pub stderr: Option<u32>,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// From the host, about a running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Send it this signal.
    Signal(i32),
    /// Send this signal to its process group.
    SignalGroup(i32),
    /// Its terminal has a new size.
    Resize(WindowSize),
}

/// From the agent: one of the first three. `Started` is followed by `Used`, and by `Exited` or `Killed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// The program is running.
    Started,
    /// `execve` failed with this error number.
    ExecFailed(i32),
    /// Something before that failed.
    Refused(String),
    /// It exited with this status.
    Exited(u8),
    /// This signal ended it.
    Killed(u8),
    /// It has ended, and this is what it used.
    Used(Usage),
}

/// What a process did with the guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The largest resident set of the process, or of any descendant that was waited for.
    pub peak_memory_bytes: u64,
    /// How many processes the kernel killed for want of memory while this one ran.
    pub oom_kills: u32,
    /// Whether this one was among them.
    pub was_oom_killed: bool,
}

/// The bytes of one message.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(malformed)?;
    let len = u32::try_from(bytes.len() - 4).map_err(malformed)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    Ok(bytes)
}

/// Sends one message, in one write if it is small.
pub fn send(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    sink.write_all(&encode(message)?)
}

/// Waits for one message of at most `limit` bytes, and reads nothing beyond it.
pub fn receive<T: DeserializeOwned>(mut source: impl Read, limit: usize) -> io::Result<T> {
    let mut len = [0; 4];
    source.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > limit {
        return Err(malformed(format_args!("it has {len} bytes")));
    }
    let mut bytes = vec![0; len];
    source.read_exact(&mut bytes)?;
    match postcard::take_from_bytes(&bytes).map_err(malformed)? {
        (message, []) => Ok(message),
        _ => Err(malformed("it goes on after its end")),
    }
}

fn malformed(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a malformed message: {why}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn messages_arrive_one_at_a_time_with_any_bytes_in_them() {
        let launch = Launch { args: vec![OsString::from_vec(vec![0xff, 1])], ..Launch::default() };
        let wire = [encode(&launch).unwrap(), encode(&Request::Signal(9)).unwrap()].concat();
        let mut wire = &wire[..];
        assert_eq!(receive::<Launch>(&mut wire, HOST_LIMIT).unwrap(), launch);
        assert_eq!(receive::<Request>(&mut wire, HOST_LIMIT).unwrap(), Request::Signal(9));
        assert!(wire.is_empty());
    }

    #[test]
    fn malformed_reports_are_errors() {
        let too_long = &[0xff; 4][..];
        let unknown_kind = &[1, 0, 0, 0, 9];
        let trailing = &[2, 0, 0, 0, 0, 0];
        let text_longer_than_its_message = &[6, 0, 0, 0, 2, 0xff, 0xff, 0xff, 0xff, 0x0f];
        for wire in [too_long, unknown_kind, trailing, text_longer_than_its_message] {
            let error = receive::<Report>(wire, GUEST_LIMIT).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{wire:?}");
        }
    }
}
