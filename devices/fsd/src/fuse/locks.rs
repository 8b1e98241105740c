//! The requests for locks. fuse-backend-rs has no way to leave one unanswered for a while.

use std::io;

use fuse_backend_rs::abi::fuse_abi::{InHeader, InterruptIn, LkIn, LkOut};
use fuse_memory::ByteValued;
use turnstile_devices::virtio::Chain;

use super::message::{Outcome, arguments, reply};
use crate::share::Share;

pub(super) fn getlk(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    let request: LkIn = arguments(chain)?;
    reply(chain, LkOut { lk: share.test_lock(&request)? }.as_slice())
}

pub(super) fn setlk(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    share.set_lock(&arguments(chain)?)?;
    Ok(Outcome::Replied(0))
}

pub(super) fn setlkw(share: &Share, header: &InHeader, chain: &Chain) -> io::Result<Outcome> {
    match share.set_lock_or_wait(header, &arguments(chain)?)? {
        None => Ok(Outcome::Replied(0)),
        Some(wait) => Ok(Outcome::Blocked(wait)),
    }
}

pub(super) fn interrupt(share: &Share, chain: &Chain) -> io::Result<Outcome> {
    let request: InterruptIn = arguments(chain)?;
    share.interrupt(request.unique);
    Ok(Outcome::Silent)
}
