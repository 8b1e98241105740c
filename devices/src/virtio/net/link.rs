//! Asks the host's kernel about an interface, by rtnetlink(7). Unlike sysfs, that always answers
//! for the caller's own network namespace.

use std::io;

use libc::{
    IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU, ifinfomsg,
    nlmsghdr,
};
use rustix::buffer::spare_capacity;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

// From linux/if_link.h.
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_MULTI_QUEUE: u16 = 7;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;

const BODY_OFFSET: usize = size_of::<nlmsghdr>();
const ATTRIBUTES_OFFSET: usize = BODY_OFFSET + size_of::<ifinfomsg>();
const ATTRIBUTE_HEADER_LEN: usize = 4;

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
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        send(&socket, &request(name), SendFlags::empty())?;
        let mut reply = Vec::with_capacity(32 << 10);
        recv(&socket, spare_capacity(&mut reply), RecvFlags::empty())?;
        let kind = bytes_at(&reply, 4).map(u16::from_ne_bytes);
        if kind.map(i32::from) == Some(libc::NLMSG_ERROR)
            && let Some(negated) = bytes_at(&reply, BODY_OFFSET).map(i32::from_ne_bytes)
        {
            return Err(io::Error::from_raw_os_error(-negated));
        }
        Self::parse(&reply).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(reply: &[u8]) -> Option<Self> {
        let attributes = reply.get(ATTRIBUTES_OFFSET..)?;
        Some(Self {
            index: u32::from_ne_bytes(bytes_at(reply, BODY_OFFSET + 4)?),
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
                Some(Self::Macvtap { mac: bytes_at(attribute(attributes, IFLA_ADDRESS)?, 0)? })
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

#[expect(clippy::cast_possible_truncation, reason = "the lengths and the flag are small constants")]
fn request(name: &[u8; libc::IFNAMSIZ]) -> Vec<u8> {
    const ATTRIBUTE_LEN: usize = ATTRIBUTE_HEADER_LEN + libc::IFNAMSIZ;
    let mut message = ((ATTRIBUTES_OFFSET + ATTRIBUTE_LEN) as u32).to_ne_bytes().to_vec();
    message.extend(libc::RTM_GETLINK.to_ne_bytes());
    message.extend((libc::NLM_F_REQUEST as i16).to_ne_bytes());
    message.resize(ATTRIBUTES_OFFSET, 0);
    message.extend((ATTRIBUTE_LEN as u16).to_ne_bytes());
    message.extend(IFLA_IFNAME.to_ne_bytes());
    message.extend(name);
    message
}

/// The payload of the first of `attributes` that is of the `wanted` kind.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(u16::from_ne_bytes(bytes_at(attributes, 0)?));
        let kind = i32::from(u16::from_ne_bytes(bytes_at(attributes, 2)?)) & libc::NLA_TYPE_MASK;
        let payload = attributes.get(ATTRIBUTE_HEADER_LEN..len)?;
        if kind == wanted.into() {
            return Some(payload);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

fn number(attributes: &[u8], wanted: u16) -> Option<u32> {
    bytes_at(attribute(attributes, wanted)?, 0).map(u32::from_ne_bytes)
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
