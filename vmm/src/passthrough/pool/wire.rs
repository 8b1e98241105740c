//! What a VM and the pool say to each other. Messages are framed as the agent's are.

use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use turnstile_init::protocol;
use turnstile_sys::descriptors;

/// It is sent first and alone, so that a pool of any version can read it.
pub(super) const VERSION: u32 = 1;

pub(super) const LIMIT: usize = 4 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) address: String,
    /// The size of the VM's RAM, if it would take the pool's.
    pub(super) ram_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The reason. This stays first in every version.
    Refused(String),
    /// It is not one of the pool's.
    Unknown,
    /// Another VM has it.
    Taken,
    /// The pool cannot open its group, and will leave it alone while the connection lasts.
    Unready,
    /// With the container, the group, each of `devices`, and then the files of the RAM. A group that
    /// was not ready comes without either.
    Lent { devices: Vec<String>, unused_ram_bytes: Option<u64> },
}

pub(super) fn send_reply(vm: &UnixStream, reply: &Reply, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    descriptors::send(vm, &protocol::encode(reply)?, fds)
}

pub(super) fn receive_reply(pool: &UnixStream) -> io::Result<(Reply, Vec<OwnedFd>)> {
    let (first, fds) = descriptors::receive(pool)?;
    Ok((protocol::receive([first].chain(pool), LIMIT)?, fds))
}
