//! The guest's half of the relay, which stands at the address in a container's resolv.conf.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use netlink_packet_route::link::LinkFlags;
use turnstile_sys::{Context, lock, spawn};

use super::frame::{
    Frame, MAX_MESSAGE_LEN, QUERY_TIMEOUT, READY, Transport, read_message, write_message,
};
use crate::netlink::Netlink;
use crate::plan::LOOPBACK_INDEX;
use crate::resolver;

const MAX_CONNECTIONS: usize = 128;
/// A client that neither asks nor reads for this long is hung up on.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause after a failure that may last, such as a lack of memory.
const RETRY_DELAY: Duration = Duration::from_millis(200);

struct Relay {
    udp: UdpSocket,
    to_host: Mutex<File>,
    /// Where the answers for each TCP client go.
    connections: Mutex<HashMap<SocketAddrV4, SyncSender<Vec<u8>>>>,
}

/// Binds 127.0.0.11:53 for UDP and TCP, tells the host's [`DnsRelay`](crate::DnsRelay) so, and
/// relays queries to it.
///
/// This returns only once the host has hung up, or on a failure. Its threads and sockets last until
/// the process ends.
pub fn relay_dns_in_guest(from_host: File, mut to_host: File) -> io::Result<()> {
    let address = resolver::ADDRESS;
    Netlink::open()?.set_link_flag(LOOPBACK_INDEX, LinkFlags::Up, true).context("bring lo up")?;
    let udp = UdpSocket::bind(address).context(format_args!("bind UDP {address}"))?;
    let listener = TcpListener::bind(address).context(format_args!("bind TCP {address}"))?;
    to_host.write_all(&[READY]).context("tell the host that DNS is ready")?;

    let relay = Arc::new(Relay { udp, to_host: to_host.into(), connections: Mutex::default() });
    let for_udp = relay.clone();
    let mut buffer = vec![0; MAX_MESSAGE_LEN];
    spawn("dns-udp".into(), move || repeat(|| for_udp.forward_datagram(&mut buffer)))?;
    let for_tcp = relay.clone();
    spawn("dns-tcp".into(), move || repeat(|| for_tcp.accept(&listener)))?;

    let mut from_host = BufReader::new(from_host);
    loop {
        match Frame::read(&mut from_host) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            answer => relay.deliver(answer.context("read a DNS answer from the host")?),
        }
    }
}

fn repeat(mut step: impl FnMut() -> io::Result<()>) {
    loop {
        if let Err(error) = step() {
            log::debug!("a DNS query is dropped: {error}");
            thread::sleep(RETRY_DELAY);
        }
    }
}

impl Relay {
    fn forward_datagram(&self, buffer: &mut [u8]) -> io::Result<()> {
        let (len, SocketAddr::V4(client)) = self.udp.recv_from(buffer)? else { return Ok(()) };
        self.send(&Frame { transport: Transport::Udp, client, message: buffer[..len].to_vec() })
    }

    fn accept(self: &Arc<Self>, listener: &TcpListener) -> io::Result<()> {
        let (stream, SocketAddr::V4(client)) = listener.accept()? else { return Ok(()) };
        let mut connections = lock(&self.connections);
        if connections.len() >= MAX_CONNECTIONS {
            return Err(io::Error::other("too many connections are open"));
        }
        let (sender, answers) = mpsc::sync_channel(1);
        let relay = self.clone();
        spawn("dns-client".into(), move || {
            if let Err(error) = relay.serve_connection(&stream, client, &answers) {
                log::trace!("the DNS connection of {client} ends: {error}");
            }
            lock(&relay.connections).remove(&client);
        })?;
        connections.insert(client, sender);
        Ok(())
    }

    fn serve_connection(
        &self,
        stream: &TcpStream,
        client: SocketAddrV4,
        answers: &mpsc::Receiver<Vec<u8>>,
    ) -> io::Result<()> {
        stream.set_read_timeout(Some(IDLE_TIMEOUT))?;
        stream.set_write_timeout(Some(IDLE_TIMEOUT))?;
        loop {
            let message = read_message(stream)?;
            self.send(&Frame { transport: Transport::Tcp, client, message })?;
            // The query may have to wait for its turn on the host.
            let answer = answers.recv_timeout(2 * QUERY_TIMEOUT).map_err(io::Error::other)?;
            if answer.is_empty() {
                return Ok(());
            }
            write_message(stream, &answer)?;
        }
    }

    fn send(&self, query: &Frame) -> io::Result<()> {
        query.write(&*lock(&self.to_host))
    }

    /// A client that has gone misses its answer, as it would with any server.
    fn deliver(&self, answer: Frame) {
        match answer.transport {
            Transport::Udp if answer.message.is_empty() => {}
            Transport::Udp => {
                let _ = self.udp.send_to(&answer.message, answer.client);
            }
            Transport::Tcp => {
                if let Some(connection) = lock(&self.connections).get(&answer.client) {
                    let _ = connection.try_send(answer.message);
                }
            }
        }
    }
}
