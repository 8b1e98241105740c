//! Takes the clients of published ports, and opens flows for them.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::table::{Flow, FlowTable};
use crate::addresses::{GATEWAY_V4, GUEST_V4, SUBNET_V4};
use crate::datagram::DatagramFlow;
use crate::flow::{BATCH, FlowKey, Io, Protocol};
use crate::poller::Token;
use crate::publish::GuestPort;
use crate::tcp::Connection;

/// In the guest's eyes, clients have the ports from here up. Those are taken in turn, so that a new
/// connection does not meet one that the guest still holds in TIME-WAIT.
const MIN_CLIENT_PORT: u16 = 1024;

/// How long a listener rests after the host lacked the descriptors or the memory for a client.
const RETRY_DELAY: Duration = Duration::from_millis(100);

enum Socket {
    Tcp(TcpListener),
    Udp(Rc<UdpSocket>),
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(socket) => socket.as_fd(),
            Self::Udp(socket) => socket.as_fd(),
        }
    }
}

#[derive(Default)]
pub(super) struct Listeners {
    /// Each socket, with the guest's port that it leads to.
    sockets: Vec<(Socket, u16)>,
    last_client_port: u16,
    resting: Vec<usize>,
    retry_at: Option<Instant>,
}

impl Listeners {
    pub fn new(io: &Io, bound: Vec<(OwnedFd, GuestPort)>) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for (index, (fd, port)) in bound.into_iter().enumerate() {
            if !port.is_udp {
                // Clients inherit this, so that one that is turned away is reset.
                rustix::net::sockopt::set_socket_linger(&fd, Some(Duration::ZERO))?;
            }
            io.poller.add(&fd, Token::Listener(index), EventFlags::IN)?;
            let socket =
                if port.is_udp { Socket::Udp(Rc::new(fd.into())) } else { Socket::Tcp(fd.into()) };
            sockets.push((socket, port.number));
        }
        // A restored guest remembers the ports that an earlier helper has used.
        let last_client_port = u16::from_ne_bytes(turnstile_sys::random_bytes()?);
        Ok(Self { sockets, last_client_port, ..Self::default() })
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Listens again on the sockets that have rested long enough.
    pub fn retry(&mut self, io: &Io) -> io::Result<()> {
        if self.retry_at.take_if(|time| *time <= io.now).is_some() {
            for index in self.resting.drain(..) {
                io.poller.add(&self.sockets[index].0, Token::Listener(index), EventFlags::IN)?;
            }
        }
        Ok(())
    }

    pub fn on_readable(
        &mut self,
        index: usize,
        io: &mut Io,
        flows: &mut FlowTable,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let (socket, port) = &self.sockets[index];
        let mut keys = Keys { guest_port: *port, last_client_port: &mut self.last_client_port };
        for _ in 0..BATCH {
            let taken = match socket {
                Socket::Tcp(listener) => accept(listener, &mut keys, io, flows),
                Socket::Udp(listener) => receive((index, listener), &mut keys, io, flows, buffer),
            };
            match taken {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    log::info!("cannot take a client for the guest's port {port} yet: {error}");
                    self.resting.push(index);
                    self.retry_at = Some(io.now + RETRY_DELAY);
                    return io.poller.remove(socket);
                }
            }
        }
        Ok(())
    }
}

fn accept(
    listener: &TcpListener,
    keys: &mut Keys<'_>,
    io: &mut Io,
    flows: &mut FlowTable,
) -> io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (client, address) = match rustix::net::acceptfrom_with(listener, flags) {
        Err(Errno::CONNABORTED) => return Ok(()),
        result => result?,
    };
    let address = SocketAddr::try_from(address.ok_or(Errno::NOTCONN)?)?;
    let key = keys.next_free(Protocol::Tcp, address, flows);
    let open = |token, size| Connection::accept(io, (key, token), client, size);
    if let Err(error) = flows.add_connection(key, open) {
        log::info!("a client at {address} is turned away: {error}");
    }
    Ok(())
}

fn receive(
    (listener_index, listener): (usize, &Rc<UdpSocket>),
    keys: &mut Keys<'_>,
    io: &mut Io,
    flows: &mut FlowTable,
    buffer: &mut [u8],
) -> io::Result<()> {
    let (len, address) = listener.recv_from(buffer)?;
    // What is left of the link's backlog is for answers that nobody would send again.
    if io.link.is_blocked() {
        return Ok(());
    }
    let client = (listener_index, address);
    let index = match flows.find_client(&client) {
        Some(index) => index,
        None => {
            let key = keys.next_free(Protocol::Udp, address, flows);
            let flow = DatagramFlow::accept(key, Rc::clone(listener), address, io.now);
            flows.add_datagram_flow(key, Some(client), |_| Ok(flow))?
        }
    };
    if let Some(Flow::Datagram(flow)) = flows.get(index) {
        flow.send_to_guest(io, &buffer[..len]);
    }
    Ok(())
}

/// Chooses how the guest sees the clients of one listener.
struct Keys<'a> {
    guest_port: u16,
    last_client_port: &'a mut u16,
}

impl Keys<'_> {
    /// Clients always come by IPv4, on which nearly every server listens. One whose address would
    /// mean something else in the guest gets the gateway's.
    fn next_free(&mut self, protocol: Protocol, client: SocketAddr, flows: &FlowTable) -> FlowKey {
        let address = match client.ip() {
            IpAddr::V4(own)
                if !own.is_loopback() && !own.is_unspecified() && !SUBNET_V4.contains(&own) =>
            {
                own
            }
            _ => GATEWAY_V4,
        };
        let guest = (GUEST_V4, self.guest_port).into();
        // There are far more ports than there can be flows.
        loop {
            let port = self.last_client_port.wrapping_add(1).max(MIN_CLIENT_PORT);
            *self.last_client_port = port;
            let key = FlowKey { protocol, guest, remote: (address, port).into() };
            if flows.find(&key).is_none() {
                return key;
            }
        }
    }
}
