//! What the host and the agent say to each other over vsock.
//!
//! The agent makes every connection, so nothing in the guest listens. It first connects to
//! [`CONTROL_PORT`], sends its [`VERSION`], and takes [`Order`]s. Each process then has a connection
//! of its own, on which the host sends a [`Launch`] and [`Request`]s and the agent [`Report`]s, and
//! one for each standard stream. The host picks those ports at random, and accepts each once.
//!
//! A restore breaks every connection. The agent then connects anew, and the host's first order is
//! [`Order::Restored`].
//!
//! Each message is one frame of `turnstile-frame`.
//!
//! The host accepts the first connection only from a privileged port, so no ordinary user of the
//! guest can take the agent's place. Root can, so the host bounds and checks every report, and
//! keeps `--timeout` by its own clock.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use turnstile_frame::{encode, receive, send};

use crate::setup::{Device, Interface};

/// The protocol's version.
///
/// A snapshot holds its agent, so every later host must go on speaking each version from
/// [`OLDEST_VERSION`]. No message may change, nor any type within one: the encoding has no names,
/// and numbers an enum's variants in order. To extend the protocol, add a variant at the end of an
/// enum, raise the version, and send the variant only to an agent that has named such a version.
pub const VERSION: u32 = 3;

/// The first version that is in snapshots.
pub const OLDEST_VERSION: u32 = 3;

/// The host's port for orders. It takes only a call from a privileged port, since after a restore
/// any process could try to be quicker than the agent.
pub const CONTROL_PORT: u32 = 0xffff_0000;

/// The longest message from the guest.
pub const GUEST_LIMIT: usize = 4 << 10;

/// The longest message from the host. Linux gives a program at most 6 MiB of arguments.
pub const HOST_LIMIT: usize = 8 << 20;

/// The longest [`DeviceRequest`]. The drivers of a GPU have tens of MiB.
pub const DEVICE_REQUEST_LIMIT: usize = 128 << 20;

/// A message from the host on the control connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Connect to this port for a [`Launch`].
    Run(u32),
    /// End all processes, leave the disks clean and power off.
    ShutDown,
    /// Connect to this port for a [`DeviceRequest`], and give the [`DeviceReply`] there.
    Device(u32),
    /// The guest has been restored from a snapshot. If the agent cannot do what that takes, it
    /// refuses every [`Launch`] with the reason.
    Restored(Restored),
}

/// Random bytes for the guest's kernel.
pub type Seed = [u8; 32];

/// What sets a restored guest apart from its snapshot. The agent reads the time for itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    /// Bytes that no other guest gets.
    pub seed: Seed,
    /// What each interface is to be from now on, in the order of the boot.
    pub interfaces: Vec<Interface>,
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
    /// Whether the output ends soon after the process, even if others still hold it open.
    pub ends_output: bool,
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
    /// Send SIGTERM to the process and to all that it has started, and SIGKILL after this time.
    Terminate(Duration),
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
    fn the_agents_in_stored_snapshots_are_still_understood() {
        fn body(message: &impl Serialize) -> Vec<u8> {
            encode(message).unwrap().split_off(4)
        }
        let interface = Interface {
            mac: [2; 6],
            addresses: vec![([10, 0, 0, 2].into(), 24)],
            gateways: vec![[10, 0, 0, 1].into()],
        };
        let restored = Order::Restored(Restored { seed: [7; 32], interfaces: vec![interface] });
        let ip = [1, 0, 10, 0, 0, 2, 24, 1, 0, 10, 0, 0, 1];
        assert_eq!(body(&restored), [&[3][..], &[7; 32], &[1], &[2; 6], &ip].concat());
        assert_eq!([body(&Order::Run(5)), body(&Order::ShutDown)].concat(), [0, 5, 1]);
        let ports = Ports { stdin: None, stdout: 8, stderr: Some(9) };
        let launch = Launch { program: "x".into(), is_main: true, ports, ..Launch::default() };
        assert_eq!(body(&launch), [0, 1, b'x', 0, 0, 0, 0, 0, 1, 0, 0, 8, 1, 9]);
        let reports = [Report::Started, Report::Used(Usage::default()), Report::Exited(6)];
        assert_eq!(body(&reports), [0, 5, 0, 0, 0, 3, 6]);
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
