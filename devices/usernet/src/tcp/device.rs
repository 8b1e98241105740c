//! The link, as one connection's smoltcp interface sees it.

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetProtocol, TcpPacket, TcpSeqNumber};

use crate::addresses::MTU;
use crate::link::Link;
use crate::packet::IpPacket;

/// Hands smoltcp at most one IP packet, and takes all that it sends.
pub(super) struct Device<'a> {
    pub incoming: Option<&'a [u8]>,
    pub outgoing: Outgoing<'a>,
}

pub(super) struct Incoming<'a>(&'a [u8]);

pub(super) struct Outgoing<'a> {
    pub link: &'a mut Link,
    pub ether_type: EthernetProtocol,
    /// Gets the acknowledgement number of each segment, which smoltcp does not show otherwise.
    pub sent_ack: &'a mut TcpSeqNumber,
}

impl<'d> phy::Device for Device<'d> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Outgoing<'d>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, &mut Outgoing<'d>)> {
        Some((Incoming(self.incoming.take()?), &mut self.outgoing))
    }

    /// Never refuses, since smoltcp would forget a fast retransmission. The caller checks the link.
    fn transmit(&mut self, _: Instant) -> Option<&mut Outgoing<'d>> {
        Some(&mut self.outgoing)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.link.send(self.ether_type, len, |bytes| {
            let result = fill(bytes);
            if let Some(packet) = IpPacket::parse(self.ether_type, bytes)
                && let Ok(segment) = TcpPacket::new_checked(packet.payload)
                && segment.ack()
                && !segment.rst()
            {
                *self.sent_ack = segment.ack_number();
            }
            result
        })
    }
}
