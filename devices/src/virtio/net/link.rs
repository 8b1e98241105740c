//! Asks the host's kernel about an interface, by rtnetlink(7). Unlike sysfs, that always answers
//! for the caller's own network namespace.

use std::io;

use libc::{IFLA_ADDRESS, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU, ifinfomsg};
use turnstile_netlink::{Netlink, attribute, field};

// From linux/if_link.h.
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_MULTI_QUEUE: u16 = 7;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;

/// An interface of the host's.
pub(super) struct LinkInfo {
    pub(super) index: u32,
    pub(super) mtu: u32,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    SingleQueueTap,
    MultiQueueTap { open_queues: u32 },
    Macvtap { mac: [u8; 6] },
    Other,
}

impl LinkInfo {
    /// Fails with `ENODEV` if there is no such interface.
    pub(super) fn named(name: &[u8; libc::IFNAMSIZ]) -> io::Result<Self> {
        let reply = Netlink::open()?.link(name)?;
        Self::parse(&reply).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(reply: &[u8]) -> Option<Self> {
        let attributes = reply.get(size_of::<ifinfomsg>()..)?;
        Some(Self {
            index: u32::from_ne_bytes(field(reply, 4).ok()?),
            mtu: number(attributes, IFLA_MTU)?,
            kind: Kind::parse(attributes).unwrap_or(Kind::Other),
        })
    }
}

impl Kind {
    fn parse(attributes: &[u8]) -> Option<Self> {
        let info = attribute(attributes, IFLA_LINKINFO)?;
        let tun = attribute(info, IFLA_INFO_DATA)?;
        let byte = |kind| attribute(tun, kind)?.first().copied().map(i32::from);
        match attribute(info, IFLA_INFO_KIND)? {
            b"macvtap\0" => {
                Some(Self::Macvtap { mac: field(attribute(attributes, IFLA_ADDRESS)?, 0).ok()? })
            }
            b"tun\0" if byte(IFLA_TUN_TYPE)? != libc::IFF_TAP => None,
            b"tun\0" if byte(IFLA_TUN_MULTI_QUEUE)? == 0 => Some(Self::SingleQueueTap),
            b"tun\0" => Some(Self::MultiQueueTap {
                open_queues: number(tun, IFLA_TUN_NUM_QUEUES)?
                    + number(tun, IFLA_TUN_NUM_DISABLED_QUEUES)?,
            }),
            _ => None,
        }
    }
}

fn number(attributes: &[u8], wanted: u16) -> Option<u32> {
    field(attribute(attributes, wanted)?, 0).map(u32::from_ne_bytes).ok()
}
