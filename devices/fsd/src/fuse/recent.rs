//! The requests that fuse-backend-rs does not know, or knows only in an older form.

use std::ffi::CStr;
use std::io;

use fuse_backend_rs::abi::fuse_abi::{
    Attr, CopyFileRangeIn, CreateIn, EntryOut, InHeader, OpenOut, SetxattrIn, WriteOut,
};
use fuse_backend_rs::api::filesystem::{Context, FileSystem};
use fuse_memory::ByteValued;
use rustix::fs::{StatxFlags, XattrFlags, major, minor};
use rustix::io::Errno;
use turnstile_devices::virtio::Chain;

use super::message::{IN_HEADER, Outcome, arguments, read_request, read_value, reply};
use crate::share::Share;

/// The flag of `FUSE_INIT` that adds two words to a `SetxattrIn`, of which the first holds flags.
pub(super) const SETXATTR_EXT: u32 = 1 << 29;
const SETXATTR_EXT_LEN: usize = 8;
const SETXATTR_ACL_KILL_SGID: u32 = 1;

/// Linux's limits for a name with its NUL, and for a value.
const MAX_XATTR_LEN: usize = 256 + (64 << 10);

pub(super) fn tmpfile(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    let request: CreateIn = arguments(chain)?;
    let (entry, opened) = share.create_temporary(&Context::from(header), header.nodeid, request)?;
    let open = OpenOut { fh: opened.handle, open_flags: opened.caching.bits(), passthrough: 0 };
    reply(chain, &[EntryOut::from(entry).as_slice(), open.as_slice()].concat())
}

pub(super) fn copy_file_range(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    let request: CopyFileRangeIn = arguments(chain)?;
    reply(chain, WriteOut { size: share.copy_range(&request)?, padding: 0 }.as_slice())
}

/// Replies with a `fuse_statx_out`: a `FUSE_GETATTR`'s answer, and the time of birth.
pub(super) fn statx(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    const STATX_OUT_LEN: usize = 288;
    let (stat, timeout) = share.getattr(&Context::from(header), header.nodeid, None)?;
    let attr = Attr::from(stat);
    let birth = share.birth(header.nodeid);
    let mut mask = StatxFlags::BASIC_STATS;
    mask.set(StatxFlags::BTIME, birth.is_some());
    let (birth_seconds, birth_nanoseconds) = birth.unwrap_or_default();
    // FUSE is little-endian here, so two 32-bit fields make one word, as do a field and its padding.
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let words = [
        [timeout.as_secs(), timeout.subsec_nanos().into()],
        [0, 0],
        [pair(mask.bits(), attr.blksize), 0],
        [pair(attr.nlink, attr.uid), pair(attr.gid, attr.mode)],
        [attr.ino, attr.size],
        [attr.blocks, 0],
        [attr.atime, attr.atimensec.into()],
        [birth_seconds.cast_unsigned(), birth_nanoseconds.into()],
        [attr.ctime, attr.ctimensec.into()],
        [attr.mtime, attr.mtimensec.into()],
        [pair(major(attr.rdev.into()), minor(attr.rdev.into())), 0],
    ];
    let mut out: Vec<u8> = words.into_iter().flatten().flat_map(u64::to_le_bytes).collect();
    out.resize(STATX_OUT_LEN, 0);
    reply(chain, &out)
}

/// `is_extended` says whether [`SETXATTR_EXT`] has been agreed on.
pub(super) fn setxattr(
    share: &Share,
    header: &InHeader,
    chain: &Chain,
    is_extended: bool,
) -> io::Result<Outcome> {
    let SetxattrIn { size, flags } = arguments(chain)?;
    let mut start = IN_HEADER + size_of::<SetxattrIn>();
    let mut clear_set_gid = false;
    if is_extended {
        clear_set_gid = read_value::<u32>(chain, start)? & SETXATTR_ACL_KILL_SGID != 0;
        start += SETXATTR_EXT_LEN;
    }
    let len = (header.len as usize).checked_sub(start).ok_or(Errno::INVAL)?;
    if len > MAX_XATTR_LEN {
        return Err(Errno::TOOBIG.into());
    }
    let mut body = vec![0; len];
    read_request(chain, start, &mut body)?;
    let (name, value) = body.split_at(len.checked_sub(size as usize).ok_or(Errno::INVAL)?);
    let name = CStr::from_bytes_with_nul(name).map_err(|_| Errno::INVAL)?;
    let flags = XattrFlags::from_bits_retain(flags);
    share.set_xattr(header.nodeid, name, value, flags, clear_set_gid)?;
    Ok(Outcome::Replied(0))
}
