//! IP and TCP, by smoltcp, with a bounded table of connections.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{EthernetAddress, HardwareAddress, IpCidr, IpProtocol, Ipv4Packet, TcpPacket};

use crate::api::Api;
use crate::connection::Connection;
use crate::port::Port;
use crate::store::Store;
use crate::token::random_bytes;

const HTTP_PORT: u16 = 80;
const MTU: usize = 1500;
const MAX_CONNECTIONS: usize = 32;
const RECEIVE_BUFFER: usize = 4 << 10;
const SEND_BUFFER: usize = 16 << 10;

/// A connection that has been silent for this long gives its place to a new one. Until then the
/// new one's SYN is dropped, and the guest repeats it.
const EVICTION_AGE: Duration = Duration::from_secs(2);

/// A connection that has been silent for this long is reset, which also ends its retransmissions.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// No state of a connection can make the device's thread wake more often than this.
const MIN_TIMER: Duration = Duration::from_millis(10);

/// The most that a guest may send on one connection. smoltcp compares sequence numbers modulo 2^32,
/// and can panic on one that is half of that away from those it expects.
const MAX_STREAM_BYTES: u32 = 1 << 30;

pub(crate) struct TcpStack {
    interface: Interface,
    sockets: SocketSet<'static>,
    peers: Vec<Peer>,
    api: Api,
    store: Store,
    /// The zero of smoltcp's clock.
    origin: Instant,
}

/// The guest's end of a connection.
struct Peer {
    address: SocketAddrV4,
    mac: EthernetAddress,
    /// The sequence number of its SYN.
    initial_sequence: u32,
    last_heard: Instant,
    socket: SocketHandle,
    connection: Connection,
}

impl TcpStack {
    pub(crate) fn new(address: Ipv4Addr, api: Api, store: Store) -> io::Result<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(random_bytes()?);
        let mut interface = Interface::new(config, &mut port(None), smoltcp::time::Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 32)]));
        let sockets = SocketSet::new(Vec::new());
        Ok(Self { interface, sockets, peers: Vec::new(), api, store, origin: Instant::now() })
    }

    /// Takes an IP packet from `mac`, and returns the packets that answer it at once.
    pub(crate) fn receive(
        &mut self,
        packet: &[u8],
        mac: EthernetAddress,
        now: Instant,
    ) -> Vec<Vec<u8>> {
        let Ok(ip) = Ipv4Packet::new_checked(packet) else {
            self.store.count().rx_accepted_err += 1;
            return Vec::new();
        };
        if ip.next_header() != IpProtocol::Tcp {
            self.store.count().rx_accepted_unusual += 1;
            return Vec::new();
        }
        if !self.admit(&ip, mac, now) {
            self.store.count().rx_accepted_err += 1;
            return Vec::new();
        }
        self.store.count().rx_count += 1;
        let mut port = port(Some(packet));
        self.interface.poll_ingress_single(self.clock(now), &mut port, &mut self.sockets);
        // A socket that still listens would take the next SYN, whoever sends it.
        self.remove_if(|_, socket| socket.remote_endpoint().is_none());
        port.outgoing.into_iter().map(with_one_hop).collect()
    }

    /// Answers requests, and returns at most one packet for each connection, with its destination.
    pub(crate) fn transmit(&mut self, now: Instant) -> Vec<(EthernetAddress, Vec<u8>)> {
        for peer in &mut self.peers {
            peer.connection.serve(self.sockets.get_mut(peer.socket), &self.api, now);
        }
        let mut port = port(None);
        self.interface.poll_egress(self.clock(now), &mut port, &mut self.sockets);
        let addressed = |packet: Vec<u8>| Some((self.mac_for(&packet)?, with_one_hop(packet)));
        let packets = port.outgoing.into_iter().filter_map(addressed).collect();
        // This link delays no segment, so TIME-WAIT would guard against nothing.
        self.remove_if(|_, socket| !socket.is_open());
        packets
    }

    pub(crate) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        let delay = self.interface.poll_delay(self.clock(now), &self.sockets)?;
        Some(now + Duration::from(delay).max(MIN_TIMER))
    }

    pub(crate) fn remove_all(&mut self) {
        self.remove_if(|_, _| true);
    }

    /// Returns whether smoltcp is to see the segment. A SYN gets a socket that listens for it.
    fn admit(&mut self, ip: &Ipv4Packet<&[u8]>, mac: EthernetAddress, now: Instant) -> bool {
        let Ok(segment) = TcpPacket::new_checked(ip.payload()) else { return false };
        if segment.dst_port() != HTTP_PORT {
            return true;
        }
        let address = SocketAddrV4::new(ip.src_addr(), segment.src_port());
        let sequence = segment.seq_number().0.cast_unsigned();
        let is_opening = segment.syn() && !segment.ack();
        if is_opening {
            // Unless it repeats its SYN, the guest has forgotten any connection from this port.
            self.remove_if(|peer, socket| {
                let is_repeat =
                    socket.state() == State::SynReceived && peer.initial_sequence == sequence;
                peer.address == address && !is_repeat
            });
        }
        if let Some(peer) = self.peers.iter_mut().find(|peer| peer.address == address) {
            peer.last_heard = now;
            return sequence.wrapping_sub(peer.initial_sequence) < MAX_STREAM_BYTES;
        }
        !is_opening || self.make_room(now) && self.listen(address, mac, sequence, now)
    }

    /// Returns whether there is room for another connection.
    fn make_room(&mut self, now: Instant) -> bool {
        if self.peers.len() >= MAX_CONNECTIONS
            && let Some(oldest) = self.peers.iter().min_by_key(|peer| peer.last_heard)
            && now - oldest.last_heard >= EVICTION_AGE
        {
            let address = oldest.address;
            self.remove_if(|peer, _| peer.address == address);
        }
        self.peers.len() < MAX_CONNECTIONS
    }

    fn listen(
        &mut self,
        address: SocketAddrV4,
        mac: EthernetAddress,
        initial_sequence: u32,
        now: Instant,
    ) -> bool {
        let buffer = |len| SocketBuffer::new(vec![0; len]);
        let mut socket = Socket::new(buffer(RECEIVE_BUFFER), buffer(SEND_BUFFER));
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        socket.set_timeout(Some(IDLE_TIMEOUT.into()));
        if socket.listen(HTTP_PORT).is_err() {
            return false;
        }
        let socket = self.sockets.add(socket);
        let connection = Connection::default();
        self.peers.push(Peer {
            address,
            mac,
            initial_sequence,
            last_heard: now,
            socket,
            connection,
        });
        self.store.count().connections_created += 1;
        true
    }

    fn remove_if(&mut self, condition: impl Fn(&Peer, &Socket<'_>) -> bool) {
        self.peers.retain(|peer| {
            let is_removed = condition(peer, self.sockets.get(peer.socket));
            if is_removed {
                self.sockets.remove(peer.socket);
                self.store.count().connections_destroyed += 1;
            }
            !is_removed
        });
    }

    fn mac_for(&self, packet: &[u8]) -> Option<EthernetAddress> {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        let port = TcpPacket::new_checked(ip.payload()).ok()?.dst_port();
        let address = SocketAddrV4::new(ip.dst_addr(), port);
        self.peers.iter().find(|peer| peer.address == address).map(|peer| peer.mac)
    }

    fn clock(&self, now: Instant) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + (now - self.origin).into()
    }
}

fn port(incoming: Option<&[u8]>) -> Port<'_> {
    let mut capabilities = DeviceCapabilities::default();
    capabilities.medium = Medium::Ip;
    capabilities.max_transmission_unit = MTU;
    capabilities.checksum.ipv4 = Checksum::Tx;
    capabilities.checksum.tcp = Checksum::Tx;
    Port::new(capabilities, incoming)
}

/// A guest that acts as a router cannot forward such a packet. A socket's own hop limit would
/// miss the acknowledgements and resets that smoltcp sends in direct reply.
fn with_one_hop(mut packet: Vec<u8>) -> Vec<u8> {
    let mut header = Ipv4Packet::new_unchecked(&mut packet);
    header.set_hop_limit(1);
    header.fill_checksum();
    packet
}
