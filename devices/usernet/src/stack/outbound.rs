//! Takes the guest's frames, and opens flows for them.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, TcpControl, TcpRepr};

use super::table::{Flow, FlowTable};
use crate::addresses::{is_guest, is_helper};
use crate::datagram::{self, DatagramFlow};
use crate::firewall::{Destination, Firewall};
use crate::flow::{FlowKey, Io};
use crate::packet::{self, IpPacket};
use crate::tcp::{self, Connection};
use crate::{dhcp, gateway};

pub(super) struct Outbound<'a> {
    pub io: &'a mut Io,
    pub flows: &'a mut FlowTable,
    pub firewall: &'a Firewall,
}

impl Outbound<'_> {
    /// A frame that is malformed, or of a protocol that is not carried, is dropped.
    pub fn take_frame(&mut self, frame: &[u8]) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        if frame.ethertype() == EthernetProtocol::Arp {
            return gateway::answer_arp(&mut self.io.link, frame.payload());
        }
        let Some(packet) = IpPacket::parse(frame.ethertype(), frame.payload()) else { return };
        let destination = packet.destination;
        let is_routed = is_guest(packet.source)
            && !destination.is_multicast()
            && destination != IpAddr::V4(Ipv4Addr::BROADCAST);
        match packet.protocol {
            IpProtocol::Tcp if is_routed => {
                if let Some((key, segment)) = packet.tcp() {
                    self.take_segment(key, packet.bytes, &segment);
                }
            }
            IpProtocol::Udp => match packet.udp() {
                Some((key, message)) if dhcp::is_for_server(&key) => {
                    dhcp::answer(&mut self.io.link, message);
                }
                Some((key, payload)) if is_routed => self.take_datagram(key, payload),
                _ => {}
            },
            IpProtocol::Icmp | IpProtocol::Icmpv6 => match packet.echo_request() {
                Some(key) if is_helper(destination) => {
                    packet::send_echo_reply(&mut self.io.link, &key, packet.payload);
                }
                Some(key) if is_routed => self.take_datagram(key, packet.payload),
                _ => gateway::answer_solicitation(&mut self.io.link, &packet),
            },
            _ => {}
        }
    }

    fn take_segment(&mut self, key: FlowKey, bytes: &[u8], segment: &TcpRepr<'_>) {
        let is_opening = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        if let Some(index) = self.flows.find(&key)
            && let Some(Flow::Tcp(connection)) = self.flows.wake(index)
        {
            if !is_opening || !connection.is_replaced_by(segment) {
                return connection.receive(self.io, bytes, segment);
            }
            self.flows.remove(index);
        }
        if !is_opening {
            return packet::send_reset(&mut self.io.link, &key, segment);
        }
        let opened = self.destinations(&key).and_then(|destinations| {
            self.flows.add_connection(key, |token, size| {
                Connection::open(self.io, (key, token), segment, destinations, size)
            })
        });
        if let Err(error) = opened {
            tcp::refuse(&mut self.io.link, &key, segment, &error);
        }
    }

    fn take_datagram(&mut self, key: FlowKey, payload: &[u8]) {
        let index = match self.flows.find(&key) {
            Some(index) => Ok(index),
            None => self.destinations(&key).and_then(|destinations| {
                let open = |token| DatagramFlow::open(self.io, (key, token), destinations);
                self.flows.add_datagram_flow(key, None, open)
            }),
        };
        match index.map(|index| self.flows.wake(index)) {
            Ok(Some(Flow::Datagram(flow))) => flow.send_to_host(self.io, payload),
            Ok(_) => {}
            Err(error) => datagram::refuse(&mut self.io.link, &key, payload, &error),
        }
    }

    fn destinations(&self, key: &FlowKey) -> io::Result<Vec<Destination>> {
        let destinations = self.firewall.destinations(key);
        if destinations.is_empty() {
            log::info!("{key} is forbidden; `allow=` says what the guest may reach");
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(destinations)
    }
}
