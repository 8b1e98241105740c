//! A guest's network stack, which is a second smoltcp interface that checks every checksum.

#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::net::Ipv4Addr;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

use crate::port::Port;
use crate::server::Server;
use crate::settings::{Settings, Version};

/// Settings with an address that is reserved for documentation, as the [`Client`]'s is.
pub const SETTINGS: Settings =
    Settings { version: Version::V1, address: Ipv4Addr::new(192, 0, 2, 254), imds_compat: false };

/// One of a [`Client`]'s connections.
#[derive(Clone, Copy)]
pub struct Stream(SocketHandle);

/// A client of the service at the address of [`SETTINGS`].
pub struct Client {
    interface: Interface,
    sockets: SocketSet<'static>,
    next_port: u16,
    now: Instant,
}

impl Default for Client {
    fn default() -> Self {
        let config = Config::new(EthernetAddress([2, 0, 0, 0, 0, 1]).into());
        let mut interface = Interface::new(config, &mut port(None), Instant::ZERO);
        let own = IpCidr::new(Ipv4Addr::new(192, 0, 2, 1).into(), 24);
        interface.update_ip_addrs(|addresses| addresses.extend([own]));
        Self { interface, sockets: SocketSet::new(Vec::new()), next_port: 1000, now: Instant::ZERO }
    }
}

impl Client {
    /// Begins to connect to `port`.
    pub fn connect(&mut self, port: u16) -> Stream {
        let buffer = || SocketBuffer::new(vec![0; 32 << 10]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        self.next_port += 1;
        socket.connect(self.interface.context(), (SETTINGS.address, port), self.next_port).unwrap();
        Stream(self.sockets.add(socket))
    }

    /// The stream's socket.
    pub fn socket(&mut self, stream: Stream) -> &mut Socket<'static> {
        self.sockets.get_mut(stream.0)
    }

    /// Takes what has arrived on `stream`.
    pub fn read(&mut self, stream: Stream) -> Vec<u8> {
        let socket = self.socket(stream);
        let mut bytes = vec![0; socket.recv_queue()];
        let len = socket.recv_slice(&mut bytes).unwrap_or(0);
        assert_eq!(len, bytes.len());
        bytes
    }

    /// Moves the client's clock, which otherwise stands still.
    pub fn advance(&mut self, time: std::time::Duration) {
        self.now += time.into();
    }

    /// Takes a frame, if there is one, and returns the frames that the client has to send.
    pub fn poll(&mut self, incoming: Option<&[u8]>) -> Vec<Vec<u8>> {
        let mut port = port(incoming);
        self.interface.poll(self.now, &mut port, &mut self.sockets);
        port.outgoing
    }

    /// Passes frames both ways until neither side has any. Returns those that `server` sent.
    pub fn exchange(&mut self, server: &mut Server, now: std::time::Instant) -> Vec<Vec<u8>> {
        let mut answers: Vec<Vec<u8>> = Vec::new();
        let mut outgoing = self.poll(None);
        loop {
            for frame in outgoing {
                server.receive(&frame, now);
            }
            let Some(answer) = server.next_frame(now) else { return answers };
            outgoing = self.poll(Some(&answer));
            answers.push(answer);
        }
    }
}

fn port(incoming: Option<&[u8]>) -> Port<'_> {
    let mut capabilities = DeviceCapabilities::default();
    capabilities.medium = Medium::Ethernet;
    capabilities.max_transmission_unit = 1514;
    Port::new(capabilities, incoming)
}
