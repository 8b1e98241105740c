//! What the host and the agent say to each other over vsock.
//!
//! The agent makes every connection, so nothing in the guest listens. It first connects to
//! [`CONTROL_PORT`], sends its [`VERSION`], and takes [`Order`]s. Each process then has a connection
//! of its own, on which the host sends a [`Launch`] and [`Request`]s and the agent [`Report`]s, and
//! one for each standard stream. The host picks those ports at random, and accepts each once.
//!
//! Each message is one frame of `turnstile-frame`.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
pub use turnstile_frame::{encode, receive, send};

use crate::setup::Device;

/// The protocol's version, which changes whenever a message does.
pub const VERSION: u32 = 2;

/// The host's port for orders.
pub const CONTROL_PORT: u32 = 0xffff_0000;

/// The longest message from the guest.
pub const GUEST_LIMIT: usize = 4 << 10;

/// The longest message from the host. Linux gives a program at most 6 MiB of arguments.
pub const HOST_LIMIT: usize = 8 << 20;

/// The longest [`DeviceRequest`]. The drivers of a GPU have tens of MiB.
pub const DEVICE_REQUEST_LIMIT: usize = 128 << 20;

/// A message from the host on the control connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Connect to this port for a [`Launch`].
    Run(u32),
    /// End all processes, leave the disks clean and power off.
    ShutDown,
    /// Connect to this port for a [`DeviceRequest`], and give the [`DeviceReply`] there.
    Device(u32),
}

/// What the host needs of the guest's kernel, for the device in a slot of the PCI bus.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceRequest {
    /// Find the device, and wait until it can be used.
    Add {
        /// The device's slot and settings.
        device: Device,
        /// The images of the modules to load first.
        modules: Vec<Vec<u8>>,
    },
    /// Name the device's disks.
    ListDisks {
        /// The device's slot.
        slot: usize,
    },
    /// Remove the device, unless one of its disks is in use.
    Remove {
        /// The device's slot.
        slot: usize,
    },
}

/// The disks that a [`DeviceRequest`] asked for, or why it failed.
pub type DeviceReply = Result<Vec<String>, String>;

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The program, which is looked for on the `PATH` unless it has a slash.
    pub program: OsString,
    /// The arguments after the program's name.
    pub args: Vec<OsString>,
    /// Variables to add to the defaults, in order.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory, `/` by default.
    pub workdir: Option<OsString>,
    /// `USER[:GROUP]`, each a name or a number. Root by default.
    pub user: Option<String>,
    /// The size of the terminal, if the streams are to be one.
    pub terminal: Option<WindowSize>,
    /// Whether all other processes are ended when this one ends.
    pub is_main: bool,
    /// The host's ports for the process's streams.
    pub ports: Ports,
}

/// Where a process's streams lead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    /// The port for input. `None` gives the process `/dev/null`.
    pub stdin: Option<u32>,
    /// The port for output.
    pub stdout: u32,
    /// The port for errors. `None` sends them to `stdout`.
    pub stderr: Option<u32>,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// A message from the host about a running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Send this signal to the process.
    Signal(i32),
    /// Send this signal to the process's group.
    SignalGroup(i32),
    /// The process's terminal has a new size.
    Resize(WindowSize),
}

/// A message from the agent about a process. The first is `Started`, `ExecFailed` or `Refused`.
/// `Started` is followed by `Used`, and then by `Exited` or `Killed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// The program is running.
    Started,
    /// `execve` failed with this error number.
    ExecFailed(i32),
    /// A step before `execve` failed.
    Refused(String),
    /// The process exited with this status.
    Exited(u8),
    /// This signal ended the process.
    Killed(u8),
    /// The process has ended, and this is what it used.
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

#[cfg(test)]
mod tests {
    use std::io;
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
