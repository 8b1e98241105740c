//! The requests for locks. fuse-backend-rs has no way to leave one unanswered for a while.

use std::io;

use fuse_backend_rs::abi::fuse_abi::{InHeader, InterruptIn, LkIn, LkOut};
use fuse_memory::ByteValued;

use super::{IN_HEADER, Outcome, read, reply};
use crate::share::Share;
use crate::transport::Chain;

pub(super) fn getlk(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    let request: LkIn = read(&chain.request, IN_HEADER)?;
    reply(chain, LkOut { lk: share.test_lock(&request)? }.as_slice())
}

pub(super) fn setlk(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    share.set_lock(&read(&chain.request, IN_HEADER)?)?;
    Ok(Outcome::Replied(0))
}

pub(super) fn setlkw(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    match share.set_lock_or_wait(header, &read(&chain.request, IN_HEADER)?)? {
        None => Ok(Outcome::Replied(0)),
        Some(wait) => Ok(Outcome::Blocked(wait)),
    }
}

pub(super) fn interrupt(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    let request: InterruptIn = read(&chain.request, IN_HEADER)?;
    share.interrupt(request.unique);
    Ok(Outcome::Silent)
}
