//! Permanent entries of the ARP and NDP tables, which answer for gateways that never do.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use super::address::family;
use crate::error::tolerate;
use crate::netlink::{Message, Netlink};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Neighbour {
    address: IpAddr,
    mac: [u8; 6],
}

impl Neighbour {
    fn message(&self, index: u32) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.family = family(self.address);
        message.header.ifindex = index;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(self.address.into()),
            NeighbourAttribute::LinkLayerAddress(self.mac.into()),
        ];
        message
    }

    fn parse(message: NeighbourMessage) -> Option<Self> {
        let mut address = None;
        let mut mac = None;
        for attribute in message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                    address = Some(ip.into())
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                    address = Some(ip.into())
                }
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
                _ => {}
            }
        }
        Some(Self { address: address?, mac: mac? })
    }
}

impl Netlink {
    pub(super) fn permanent_neighbours(&self, index: u32) -> io::Result<Vec<Neighbour>> {
        let request = Message::GetNeighbour(NeighbourMessage::default());
        let mut neighbours = Vec::new();
        for reply in self.dump(request).context("list neighbours")? {
            if let Message::NewNeighbour(reply) = reply
                && reply.header.ifindex == index
                && reply.header.state == NeighbourState::Permanent
            {
                neighbours.extend(Neighbour::parse(reply));
            }
        }
        Ok(neighbours)
    }

    pub(super) fn add_neighbour(&self, index: u32, neighbour: &Neighbour) -> io::Result<()> {
        self.create_or_replace(Message::NewNeighbour(neighbour.message(index)))
            .context(format_args!("add the neighbour {}", neighbour.address))?;
        Ok(())
    }

    pub(super) fn delete_neighbour(&self, index: u32, neighbour: &Neighbour) -> io::Result<()> {
        tolerate(&[libc::ENOENT], self.change(Message::DelNeighbour(neighbour.message(index))))
            .context(format_args!("delete the neighbour {}", neighbour.address))?;
        Ok(())
    }
}
