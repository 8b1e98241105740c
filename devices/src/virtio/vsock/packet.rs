//! The header that starts every packet (5.10.6).

use serde::{Deserialize, Serialize};

/// The host's address (5.10.4).
pub(super) const HOST_CID: u32 = 2;

/// The one type of socket that the device has.
pub(super) const STREAM: u16 = 1;

/// What a packet does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    Invalid = 0,
    Request = 1,
    Response = 2,
    Reset = 3,
    Shutdown = 4,
    Data = 5,
    CreditUpdate = 6,
    CreditRequest = 7,
}

impl From<u16> for Op {
    fn from(code: u16) -> Self {
        match code {
            1 => Self::Request,
            2 => Self::Response,
            3 => Self::Reset,
            4 => Self::Shutdown,
            5 => Self::Data,
            6 => Self::CreditUpdate,
            7 => Self::CreditRequest,
            _ => Self::Invalid,
        }
    }
}

/// What tells one connection from another (5.10.6.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// What one end will no longer do (5.10.6.5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ShutdownFlags {
    pub receive: bool,
    pub send: bool,
}

impl ShutdownFlags {
    pub(super) const BOTH: Self = Self { receive: true, send: true };
}

/// The room that a packet's sender has for the other end's data (5.10.6.3).
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Space {
    /// `buf_alloc`: the most bytes that it holds.
    pub capacity: u32,
    /// `fwd_cnt`: how many it has passed on so far. This wraps.
    pub forwarded: u32,
}

/// A header, less the two addresses, which are always the host's and the guest's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub ports: Ports,
    pub len: u32,
    pub socket_type: u16,
    pub op: Op,
    pub shut: ShutdownFlags,
    pub space: Space,
}

impl Header {
    pub(super) const LEN: usize = 44;

    /// The header of a packet with no payload and no flags.
    pub(super) fn new(op: Op, ports: Ports, space: Space) -> Self {
        Self { ports, len: 0, socket_type: STREAM, op, shut: ShutdownFlags::default(), space }
    }

    /// `None` unless the packet goes from this guest to the host.
    pub(super) fn from_guest(bytes: &[u8; Self::LEN], guest_cid: u32) -> Option<Self> {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| bytes[at + byte]));
        let half = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        if [0, 4, 8, 12].map(word) != [guest_cid, 0, HOST_CID, 0] {
            return None;
        }
        Some(Self {
            ports: Ports { guest: word(16), host: word(20) },
            len: word(24),
            socket_type: half(28),
            op: half(30).into(),
            shut: ShutdownFlags { receive: word(32) & 1 != 0, send: word(32) & 2 != 0 },
            space: Space { capacity: word(36), forwarded: word(40) },
        })
    }

    pub(super) fn to_guest(self, guest_cid: u32) -> [u8; Self::LEN] {
        let words = [
            HOST_CID,
            0,
            guest_cid,
            0,
            self.ports.host,
            self.ports.guest,
            self.len,
            u32::from(self.socket_type) | (self.op as u32) << 16,
            u32::from(self.shut.receive) | u32::from(self.shut.send) << 1,
            self.space.capacity,
            self.space.forwarded,
        ];
        let mut bytes = [0; Self::LEN];
        bytes.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        bytes
    }
}
