//! Notices that a namespace's network has changed.
//!
//! Docker 28 and `ctr run --cni` add the interface between Create and Start, and `docker network
//! connect` adds one at any time. Changes of sysctls and permanent neighbours raise no event here,
//! so they follow only with the next other change.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use turnstile_sys::{Context, wait_readable};

use crate::lease::{Lease, Leases};

const GROUPS: [u32; 7] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// A burst has settled once nothing has changed for this long.
const QUIET_TIME: Duration = Duration::from_millis(50);
/// Changes that never cease are reported this often.
const MAX_BURST_TIME: Duration = Duration::from_secs(1);

/// Says when to call [`Joined::refresh`](crate::Joined::refresh).
#[derive(Debug)]
pub struct Watcher {
    socket: Lease<OwnedFd>,
}

impl Watcher {
    /// Watches this thread's namespace.
    pub(crate) fn open(leases: &Leases) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        bind(&socket, &SocketAddrNetlink::new(0, groups)).context("watch the network namespace")?;
        Ok(Self { socket: leases.grant(socket) })
    }

    /// Blocks until a burst of changes of links, addresses, routes or routing rules has settled.
    /// Returns false once the [`Joined`](crate::Joined) is dropped.
    pub fn wait(&mut self) -> bool {
        self.wait_for_burst().unwrap_or_else(|error| {
            log::warn!("changes of the pod's network are no longer noticed: {error}");
            false
        })
    }

    fn wait_for_burst(&self) -> io::Result<bool> {
        let Some(socket) = self.socket.get() else { return Ok(false) };
        let mut started: Option<Instant> = None;
        loop {
            let timeout = started.and(Some(QUIET_TIME));
            let [has_changed, is_revoked] =
                wait_readable([socket.as_fd(), self.socket.revoked()], timeout)?;
            if is_revoked {
                return Ok(false);
            }
            if !has_changed || started.get_or_insert_with(Instant::now).elapsed() > MAX_BURST_TIME {
                return Ok(true);
            }
            // A refresh reads everything anew, so neither a message nor its loss matters.
            match recv(&socket, &mut [0; 1], RecvFlags::empty()) {
                Ok(_) | Err(Errno::NOBUFS | Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
