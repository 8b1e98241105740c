//! The service on one interface: Ethernet and ARP, and the frames that wait for the guest.
//!
//! An answer goes to the MAC address that asked. smoltcp's own Ethernet would first ask for it by
//! ARP, which a guest may ignore: it has no address in the service's subnet.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::time::Instant;

use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
};

use crate::api::Api;
use crate::route::{Route, route};
use crate::settings::Settings;
use crate::store::Store;
use crate::tcp::TcpStack;

/// The service's MAC address, which is Firecracker's. A restored guest has it in its ARP cache.
const MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);

/// The most frames that wait for a guest without receive buffers. Data waits in its connection,
/// so those over the limit are only ARP replies, acknowledgements and resets.
const MAX_QUEUED_FRAMES: usize = 64;

/// The metadata service on one network interface.
pub struct Server {
    address: Ipv4Addr,
    store: Store,
    tcp: TcpStack,
    queued: VecDeque<Vec<u8>>,
}

impl Server {
    /// Fails if the address is not unicast, or if the host gives no random bytes.
    pub fn new(store: Store, settings: Settings) -> io::Result<Self> {
        let address = settings.address;
        if address.is_unspecified() || address.is_multicast() || address.is_broadcast() {
            let message = format!("the metadata service cannot have the address {address}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let api = Api::new(store.clone(), settings)?;
        let tcp = TcpStack::new(address, api, store.clone())?;
        Ok(Self { address, store, tcp, queued: VecDeque::new() })
    }

    /// Takes a frame that was kept from the tap. Its checksums are not looked at, since a driver
    /// may leave them to the device.
    pub fn receive(&mut self, frame: &[u8], now: Instant) {
        self.store.count().rx_accepted += 1;
        let (Route::Service, Ok(frame)) =
            (route(frame, self.address), EthernetFrame::new_checked(frame))
        else {
            self.store.count().rx_bad_eth += 1;
            return;
        };
        match frame.ethertype() {
            EthernetProtocol::Arp => self.answer_arp(frame.payload()),
            EthernetProtocol::Ipv4 => {
                for packet in self.tcp.receive(frame.payload(), frame.src_addr(), now) {
                    self.queue(frame.src_addr(), EthernetProtocol::Ipv4, &packet);
                }
            }
            _ => self.store.count().rx_accepted_unusual += 1,
        }
    }

    /// The next frame for the guest. After `None` there is no other until [`Self::receive`] or
    /// [`Self::deadline`].
    pub fn next_frame(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.queued.is_empty() {
            for (mac, packet) in self.tcp.transmit(now) {
                self.queue(mac, EthernetProtocol::Ipv4, &packet);
            }
        }
        let frame = self.queued.pop_front()?;
        let mut counters = self.store.count();
        counters.tx_frames += 1;
        counters.tx_bytes += frame.len() as u64;
        Some(frame)
    }

    /// When one of TCP's timers runs out, which is after `now`.
    pub fn deadline(&mut self, now: Instant) -> Option<Instant> {
        self.tcp.deadline(now)
    }

    /// Forgets the connections and the waiting frames of a driver that is gone.
    pub fn reset(&mut self) {
        self.tcp.remove_all();
        self.queued.clear();
    }

    fn answer_arp(&mut self, packet: &[u8]) {
        let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr: guest_mac,
            source_protocol_addr: guest_address,
            ..
        }) = ArpPacket::new_checked(packet).and_then(|packet| ArpRepr::parse(&packet))
        else {
            self.store.count().rx_accepted_unusual += 1;
            return;
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: MAC,
            source_protocol_addr: self.address,
            target_hardware_addr: guest_mac,
            target_protocol_addr: guest_address,
        };
        let mut packet = vec![0; reply.buffer_len()];
        reply.emit(&mut ArpPacket::new_unchecked(&mut packet));
        self.queue(guest_mac, EthernetProtocol::Arp, &packet);
    }

    fn queue(&mut self, to: EthernetAddress, protocol: EthernetProtocol, packet: &[u8]) {
        if self.queued.len() >= MAX_QUEUED_FRAMES {
            self.store.count().tx_errors += 1;
            return;
        }
        let ethertype = u16::from(protocol).to_be_bytes();
        self.queued.push_back([to.as_bytes(), MAC.as_bytes(), &ethertype, packet].concat());
        self.store.count().tx_count += 1;
    }
}
