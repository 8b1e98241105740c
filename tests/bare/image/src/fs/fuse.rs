//! The few FUSE messages that the guest uses, as version 7.31 of the protocol lays them out.

use turnstile_bare_common::Name;
use turnstile_bare_common::line::Found;
use turnstile_bare_common::step::{Map, Operation};

use crate::memory::{Buffer, PAGE_BYTES};

pub const ROOT: u64 = 1;

pub const IN_HEADER_BYTES: u32 = 40;
pub const OUT_HEADER_BYTES: u32 = 16;

const MAJOR: u32 = 7;
const MINOR: u32 = 31;

const ASYNC_READ: u32 = 1 << 0;
const BIG_WRITES: u32 = 1 << 5;
const MAX_PAGES: u32 = 1 << 22;
const MAP_ALIGNMENT: u32 = 1 << 26;
/// What a server without `MAX_PAGES` takes.
const DEFAULT_PAGES: u16 = 32;
const READAHEAD_BYTES: u32 = 1 << 20;

const O_RDONLY: u32 = 0;
const O_RDWR: u32 = 2;

const MAPPING_WRITE: u64 = 1;
const MAPPING_READ: u64 = 2;

#[derive(Clone, Copy)]
pub enum Request<'a> {
    Init,
    Lookup(&'a Name),
    Getattr,
    Open {
        writable: bool,
    },
    /// The data is the whole of the slot's buffer.
    Transfer {
        operation: Operation,
        handle: u64,
        offset: u64,
    },
    SetupMapping {
        handle: u64,
        map: Map,
    },
}

/// What a request's header and descriptors need to know.
pub struct Shape {
    pub opcode: u32,
    pub argument_bytes: u32,
    /// The length of the reply, without its header and without the data of a read.
    pub result_bytes: u32,
}

impl Request<'_> {
    /// Writes the arguments to `out`.
    pub fn encode(self, out: &mut Buffer, data_bytes: u32) -> Shape {
        let mut words = |words: &[u64]| {
            for (&word, at) in words.iter().zip((0..).step_by(8)) {
                out.store(at, word);
            }
            size_of_val(words)
        };
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let (opcode, argument_bytes, result_bytes) = match self {
            Self::Init => {
                let flags = ASYNC_READ | BIG_WRITES | MAX_PAGES | MAP_ALIGNMENT;
                (26, words(&[pair(MAJOR, MINOR), pair(READAHEAD_BYTES, flags)]), 64)
            }
            Self::Lookup(name) => {
                let name = name.as_bytes();
                let out = out.contents();
                out[..name.len()].copy_from_slice(name);
                out[name.len()] = 0;
                (1, name.len() + 1, 128)
            }
            Self::Getattr => (3, words(&[0, 0]), 104),
            Self::Open { writable } => {
                (14, words(&[pair(if writable { O_RDWR } else { O_RDONLY }, 0)]), 16)
            }
            Self::Transfer { operation, handle, offset } => {
                let bytes = words(&[handle, offset, pair(data_bytes, 0), 0, 0]);
                if operation == Operation::Read { (15, bytes, 0) } else { (16, bytes, 8) }
            }
            Self::SetupMapping { handle, map } => {
                let flags = MAPPING_READ | if map.writable { MAPPING_WRITE } else { 0 };
                (48, words(&[handle, map.offset, map.bytes, flags, map.window_offset]), 0)
            }
        };
        let argument_bytes = argument_bytes.try_into().expect("arguments are short");
        Shape { opcode, argument_bytes, result_bytes }
    }
}

/// The results of a request that succeeded.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    pub fields: &'a Buffer,
    /// How much followed the header.
    pub bytes: u32,
}

impl Results<'_> {
    /// The largest request that a `fuse_init_out` allows.
    pub fn request_bytes(self) -> u32 {
        let flags: u32 = self.fields.load(12);
        let max_write: u32 = self.fields.load(20);
        let pages = if flags & MAX_PAGES == 0 { DEFAULT_PAGES } else { self.fields.load(28) };
        max_write.min(u32::from(pages) * PAGE_BYTES)
    }

    /// The node and the attributes in a `fuse_entry_out`. Node 0 says that there is no such name.
    pub fn entry(self) -> (u64, Found) {
        (self.fields.load(0), self.attributes_at(40))
    }

    /// The attributes in a `fuse_attr_out`.
    pub fn attributes(self) -> Found {
        self.attributes_at(16)
    }

    /// The handle in a `fuse_open_out`.
    pub fn handle(self) -> u64 {
        self.fields.load(0)
    }

    /// How much a read or a write moved.
    pub fn transferred(self, operation: Operation) -> u32 {
        if operation == Operation::Read { self.bytes } else { self.fields.load(0) }
    }

    fn attributes_at(self, start: u32) -> Found {
        let inode = self.fields.load(start);
        let bytes = self.fields.load(start + 8);
        Found { error: 0, inode, bytes, mode: self.fields.load(start + 60) }
    }
}
