//! Reading a request from its buffers, and writing its reply.

use std::io;
use std::ops::Range;

use fuse_backend_rs::abi::fuse_abi::{InHeader, OutHeader};
use fuse_memory::ByteValued;
use rustix::io::Errno;
use turnstile_devices::virtio::{Buffers, Chain};

use crate::share::LockWait;

pub(super) const IN_HEADER: usize = size_of::<InHeader>();
pub(super) const OUT_HEADER: usize = size_of::<OutHeader>();

pub(super) enum Outcome {
    /// The reply has this many bytes after its header, and they are in place.
    Replied(usize),
    /// The request is of a kind that has no reply.
    Silent,
    /// Nothing was done, because it would take long.
    Deferred,
    /// Nothing was done, because another owner has the lock.
    Blocked(LockWait),
}

/// The fixed arguments that follow the request's header.
pub(super) fn arguments<T: ByteValued + Default>(chain: &Chain) -> io::Result<T> {
    read_value(chain, IN_HEADER)
}

pub(super) fn read_value<T: ByteValued + Default>(chain: &Chain, offset: usize) -> io::Result<T> {
    let mut value = T::default();
    read_request(chain, offset, value.as_mut_slice())?;
    Ok(value)
}

/// Fills `out` from `offset` in the request.
pub(super) fn read_request(chain: &Chain, offset: usize, out: &mut [u8]) -> io::Result<()> {
    checked_range(&chain.readable, offset, out.len())?;
    if chain.readable.read_at(offset, out) == out.len() { Ok(()) } else { Err(Errno::FAULT.into()) }
}

/// Stores all of `bytes` at `offset` in the reply.
pub(super) fn write_reply(chain: &Chain, offset: usize, bytes: &[u8]) -> io::Result<()> {
    checked_range(&chain.writable, offset, bytes.len())?;
    let written = chain.writable.write_at(offset, bytes);
    if written == bytes.len() { Ok(()) } else { Err(Errno::FAULT.into()) }
}

/// Puts `body` in its place after the reply's header.
pub(super) fn reply(chain: &Chain, body: &[u8]) -> io::Result<Outcome> {
    write_reply(chain, OUT_HEADER, body)?;
    Ok(Outcome::Replied(body.len()))
}

/// Fails with `EINVAL` unless `buffers` have `len` bytes from `offset` on.
pub(super) fn checked_range(
    buffers: &Buffers,
    offset: usize,
    len: usize,
) -> io::Result<Range<usize>> {
    match offset.checked_add(len) {
        Some(end) if end <= buffers.len() => Ok(offset..end),
        _ => Err(Errno::INVAL.into()),
    }
}
