//! Takes the connections that a runtime makes to `localhost` on the host's side of a pod, as
//! containerd does for `kubectl port-forward`.

mod bpf;
mod program;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use netlink_packet_route::link::LinkFlags;
use turnstile_sys::{Context, wait_readable};

use crate::lease::{Lease, Leases};
use crate::netlink::Netlink;
use crate::plan::LOOPBACK_INDEX;

/// The pause after a failure that may last, such as a lack of descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Listens on every TCP port of 127.0.0.1 in a pod's namespace.
#[derive(Debug)]
pub struct LoopbackListener {
    steered: Lease<Steered>,
}

#[derive(Debug)]
struct Steered {
    listener: TcpListener,
    /// Keeps the program attached, and the program keeps its map.
    _link: OwnedFd,
    /// The kernel may empty a map that no descriptor refers to.
    _map: OwnedFd,
}

impl LoopbackListener {
    /// Listens in this thread's namespace, which is `namespace`.
    pub(crate) fn open(namespace: BorrowedFd<'_>, leases: &Leases) -> io::Result<Self> {
        Netlink::open()?
            .set_link_flag(LOOPBACK_INDEX, LinkFlags::Up, true)
            .context("bring lo up")?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("listen on lo")?;
        listener.set_nonblocking(true)?;
        let map = bpf::create_sockmap(listener.as_fd()).context("make a BPF map of sockets")?;
        let program = bpf::load_sk_lookup(&program::steer_to(map.as_fd()))
            .context("load a BPF sk_lookup program")?;
        let link = bpf::attach_sk_lookup(program.as_fd(), namespace)
            .context("attach a BPF sk_lookup program")?;
        Ok(Self { steered: leases.grant(Steered { listener, _link: link, _map: map }) })
    }

    /// Waits for a connection, and returns it with the port that was dialled. Returns `None` once
    /// the [`Joined`](crate::Joined) is dropped.
    pub fn accept(&self) -> Option<(TcpStream, u16)> {
        loop {
            match self.try_accept(&self.steered.get()?.listener) {
                Ok(connection) => return Some(connection),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    log::warn!("cannot accept a connection to the pod's loopback: {error}");
                    // If this fails too, the next attempt only comes sooner.
                    let _ = wait_readable([self.steered.revoked()], Some(RETRY_DELAY));
                }
            }
        }
    }

    fn try_accept(&self, listener: &TcpListener) -> io::Result<(TcpStream, u16)> {
        wait_readable([listener.as_fd(), self.steered.revoked()], None)?;
        let (stream, _) = listener.accept()?;
        let port = stream.local_addr()?.port();
        Ok((stream, port))
    }
}
