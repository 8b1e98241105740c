//! Counts and latencies by operation, and the data moved, in memory that the server shares with its parent.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::ProtFlags;
use turnstile_devices::working_set::WorkingSet;

use crate::mapping::Mapping;

const BUCKETS: usize = 40;

/// The operations' names, by opcode. The first row also counts the opcodes that have none.
#[rustfmt::skip]
const NAMES: [&str; 53] = [
    UNKNOWN, "lookup", "forget", "getattr", "setattr", "readlink", "symlink", UNKNOWN, "mknod",
    "mkdir", "unlink", "rmdir", "rename", "link", "open", "read", "write", "statfs", "release",
    UNKNOWN, "fsync", "setxattr", "getxattr", "listxattr", "removexattr", "flush", "init",
    "opendir", "readdir", "releasedir", "fsyncdir", "getlk", "setlk", "setlkw", "access", "create",
    "interrupt", "bmap", "destroy", "ioctl", "poll", "notify_reply", "batch_forget", "fallocate",
    "readdirplus", "rename2", "lseek", "copy_file_range", "setupmapping", "removemapping",
    "syncfs", "tmpfile", "statx",
];
const UNKNOWN: &str = "unknown";

/// What the server did for one kind of FUSE request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operation {
    /// The opcode's name in lower case, such as `read` or `setupmapping`.
    pub name: &'static str,
    /// How many were served.
    pub count: u64,
    /// How many of them failed. A lookup of a name that does not exist is one.
    pub errors: u64,
    /// The time from taking each off its queue until its reply was written, summed.
    pub total_ns: u64,
    /// Bucket n counts those that took under 2^n ns, and are in no earlier bucket.
    pub latency: [u64; BUCKETS],
}

/// The data of `FUSE_READ` and `FUSE_WRITE`. What a guest maps through DAX is not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfers {
    /// Bytes delivered to the guest.
    pub bytes_read: u64,
    /// Bytes accepted from the guest.
    pub bytes_written: u64,
    /// An estimate of how many of the bytes that were read are distinct.
    pub working_set_bytes: u64,
}

#[repr(C)]
struct Row {
    errors: AtomicU64,
    total_ns: AtomicU64,
    latency: [AtomicU64; BUCKETS],
}

/// Each queue has a table of its own, so that their threads share no cache line.
#[repr(C, align(64))]
struct Table {
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    working_set: WorkingSet,
    rows: [Row; NAMES.len()],
}

pub(crate) struct Statistics {
    mapping: Mapping,
    tables: usize,
}

impl Statistics {
    /// The file's size is sealed: a server that could shrink it would crash its parent.
    pub fn new_file(request_queues: u16) -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("fsd-statistics", flags)?);
        file.set_len((u64::from(request_queues) + 1) * size_of::<Table>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn map(file: &File) -> io::Result<Self> {
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let mapping = Mapping::new(file, 0, len, ProtFlags::READ | ProtFlags::WRITE)?;
        Ok(Self { mapping, tables: len / size_of::<Table>() })
    }

    pub fn record(&self, queue: usize, opcode: u32, failed: bool, took: Duration) {
        let known = NAMES.get(opcode as usize).is_some_and(|&name| name != UNKNOWN);
        let row = &self.tables()[queue].rows[if known { opcode as usize } else { 0 }];
        let ns = u64::try_from(took.as_nanos()).unwrap_or(u64::MAX);
        let bucket = (u64::BITS - ns.leading_zeros()) as usize;
        row.latency[bucket.min(BUCKETS - 1)].fetch_add(1, Relaxed);
        row.total_ns.fetch_add(ns, Relaxed);
        if failed {
            row.errors.fetch_add(1, Relaxed);
        }
    }

    pub fn record_read(&self, queue: usize, file: u64, offset: u64, len: usize) {
        let table = &self.tables()[queue];
        table.bytes_read.fetch_add(len as u64, Relaxed);
        table.working_set.record(file, offset, len as u64);
    }

    pub fn record_write(&self, queue: usize, len: usize) {
        self.tables()[queue].bytes_written.fetch_add(len as u64, Relaxed);
    }

    pub fn transfers(&self) -> Transfers {
        let sketches: Vec<_> = self.tables().iter().map(|table| &table.working_set).collect();
        Transfers {
            bytes_read: self.sum(|table| &table.bytes_read),
            bytes_written: self.sum(|table| &table.bytes_written),
            working_set_bytes: WorkingSet::estimate_bytes(&sketches),
        }
    }

    pub fn operations(&self) -> Vec<Operation> {
        let operation = |(opcode, &name): (usize, _)| {
            let sum =
                |cell: &dyn Fn(&Row) -> &AtomicU64| self.sum(|table| cell(&table.rows[opcode]));
            let latency: [u64; BUCKETS] = std::array::from_fn(|n| sum(&|row| &row.latency[n]));
            let count = latency.into_iter().fold(0, u64::saturating_add);
            let errors = sum(&|row| &row.errors).min(count);
            Operation { name, count, errors, total_ns: sum(&|row| &row.total_ns), latency }
        };
        NAMES.iter().enumerate().map(operation).filter(|operation| operation.count > 0).collect()
    }

    /// Adds one cell up over the queues. The server may have written anything, so the sum saturates.
    fn sum(&self, cell: impl Fn(&Table) -> &AtomicU64) -> u64 {
        self.tables().iter().map(|table| cell(table).load(Relaxed)).fold(0, u64::saturating_add)
    }

    fn tables(&self) -> &[Table] {
        // SAFETY: the mapping is aligned and this long, and any bits are valid atomics.
        unsafe { std::slice::from_raw_parts(self.mapping.start().cast(), self.tables) }
    }
}
