//! The requests that a guest which keeps no names sends most. They are simple to decode, and
//! fuse-backend-rs would take longer over that than the host's kernel takes to answer them.

use std::ffi::CStr;
use std::io;

use fuse_backend_rs::abi::fuse_abi::{
    AttrOut, EntryOut, ForgetIn, GETATTR_FH, GetattrIn, InHeader,
};
use fuse_backend_rs::api::filesystem::{Context, FileSystem};
use fuse_memory::ByteValued;
use rustix::io::Errno;
use turnstile_devices::virtio::Chain;

use super::message::{IN_HEADER, Outcome, arguments, read_request, reply};
use crate::share::Share;

/// The room for a name and its NUL on most file systems.
const NAME_ROOM: usize = 256;

/// The longest request that [`lookup`] takes.
pub(super) const MAX_LOOKUP_LEN: usize = IN_HEADER + NAME_ROOM;

pub(super) fn lookup(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    let mut room = [0; NAME_ROOM];
    let len = (header.len as usize).checked_sub(IN_HEADER).ok_or(Errno::INVAL)?;
    let name = room.get_mut(..len).ok_or(Errno::INVAL)?;
    read_request(chain, IN_HEADER, name)?;
    let name = CStr::from_bytes_until_nul(name).map_err(|_| Errno::INVAL)?;
    let entry = share.lookup(&Context::from(header), header.nodeid, name)?;
    reply(chain, EntryOut::from(entry).as_slice())
}

pub(super) fn getattr(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    let request: GetattrIn = arguments(chain)?;
    let handle = if request.flags & GETATTR_FH != 0 { Some(request.fh) } else { None };
    let (stat, timeout) = share.getattr(&Context::from(header), header.nodeid, handle)?;
    let out = AttrOut {
        attr_valid: timeout.as_secs(),
        attr_valid_nsec: timeout.subsec_nanos(),
        dummy: 0,
        attr: stat.into(),
    };
    reply(chain, out.as_slice())
}

pub(super) fn forget(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    let request: ForgetIn = arguments(chain)?;
    share.forget(&Context::from(header), header.nodeid, request.nlookup);
    Ok(Outcome::Silent)
}
