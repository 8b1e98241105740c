//! What a Linux guest can be asked to do, and what the two sides agree on.

use serde::{Deserialize, Serialize};
use turnstile_bare::step::{Link, Operation};

pub const BLOCK_BYTES: usize = 4 << 10;
pub const MIB: usize = 1 << 20;

/// Every byte of the data before a task writes it.
pub const OLD_BYTE: u8 = 0x5a;
/// Every byte that a task writes or sends.
pub const NEW_BYTE: u8 = 0xa5;

/// The names within the share: the data, the tree that is walked, and where another is unpacked.
pub const DATA_FILE: &str = "data";
pub const WALKED_TREE: &str = "walked";
pub const UNPACKED_TREE: &str = "unpacked";

/// The archive of a tree, in the guest's root.
pub const ARCHIVE: &str = "tree.tar";

/// Starts the console's line with a [`Window`] for each task, in JSON.
pub const RESULTS: &str = "results: ";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Fio(FioJob),
    /// Direct requests of so many bytes to a file of the share, one at a time.
    FileIo(Operation, usize),
    Walk,
    Unpack,
    ReadPmem,
    WriteDax,
    Stream(Link, Operation),
    RoundTrips(Link),
}

/// Random direct requests of one block to a disk, through libaio.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FioJob {
    pub operation: Operation,
    pub depth: u16,
    /// Whether all requests are submitted at once, after the last ones have all completed.
    pub is_batched: bool,
    /// Whether another thread keeps the vCPU from ever halting.
    pub is_beside_spinner: bool,
}

/// Tasks of one kind need the same devices, so one boot serves them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Disk,
    Share,
    /// DAX and pmem.
    Mapping,
    Socket,
}

/// What the guest saw between the two marks of a task.
#[derive(Serialize, Deserialize)]
pub struct Window {
    /// The requests, files or MiB that were done.
    pub units: usize,
    pub nanoseconds: f64,
    /// Those of virtio devices.
    pub interrupts: u64,
    pub p99_ns: Option<f64>,
}

impl Task {
    pub fn kind(self) -> Kind {
        match self {
            Self::Fio(_) => Kind::Disk,
            Self::FileIo(..) | Self::Walk | Self::Unpack => Kind::Share,
            Self::ReadPmem | Self::WriteDax => Kind::Mapping,
            Self::Stream(..) | Self::RoundTrips(_) => Kind::Socket,
        }
    }

    pub fn link(self) -> Option<Link> {
        match self {
            Self::Stream(link, _) | Self::RoundTrips(link) => Some(link),
            _ => None,
        }
    }

    /// How much of the data each unit of the task overwrites.
    pub fn written_bytes(self) -> usize {
        match self {
            Self::Fio(FioJob { operation: Operation::Write, .. }) => BLOCK_BYTES,
            Self::FileIo(Operation::Write, bytes) => bytes,
            Self::WriteDax => MIB,
            _ => 0,
        }
    }
}

impl Kind {
    /// The size of the disk, the shared file or the pmem image, which is a power of two.
    pub fn data_bytes(self) -> usize {
        if self == Self::Mapping { 256 * MIB } else { 16 * MIB }
    }
}
