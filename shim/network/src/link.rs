//! Network interfaces, as `ip link` sees them.

use std::io;

use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use turnstile_sys::Context;

use crate::error::tolerate;
use crate::netlink::{Message, Netlink};

/// Starts the alias of a dummy that stands for a virtual function. Its PCI address follows.
pub(crate) const VF_ALIAS_PREFIX: &str = "turnstile-vf=";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) kind: Option<InfoKind>,
    /// `None` unless the link is Ethernet. The fallback tunnels `gretap0` and `erspan0` claim to
    /// be, but have no address.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: u32,
    pub(crate) flags: LinkFlags,
    /// Whether the link belongs to a bridge or a bond, which then has its traffic.
    pub(crate) is_port: bool,
    alias: String,
}

impl Link {
    /// The PCI address of the virtual function that this stands for.
    pub(crate) fn virtual_function(&self) -> Option<&str> {
        if self.kind != Some(InfoKind::Dummy) {
            return None;
        }
        self.alias.strip_prefix(VF_ALIAS_PREFIX)
    }

    pub(crate) fn is_up(&self) -> bool {
        self.flags.contains(LinkFlags::Up)
    }

    /// Whether this has the name under which Docker moves an interface into a container and out of
    /// it: `veth` and seven hexadecimal digits, for macvlan and ipvlan too.
    pub(crate) fn has_temporary_name(&self) -> bool {
        let digits = self.name.strip_prefix("veth").unwrap_or_default();
        digits.len() == 7 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    }

    fn parse(message: LinkMessage) -> Self {
        let header = message.header;
        let mut link = Self { index: header.index, flags: header.flags, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Controller(_) => link.is_port = true,
                LinkAttribute::Address(mac) if header.link_layer_type == LinkLayerType::Ether => {
                    link.mac = mac.try_into().ok().filter(|mac| *mac != [0; 6]);
                }
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        if let LinkInfo::Kind(kind) = info {
                            link.kind = Some(kind);
                        }
                    }
                }
                _ => {}
            }
        }
        link
    }
}

impl Netlink {
    /// Lists the links in the order of their indices.
    pub(crate) fn links(&self) -> io::Result<Vec<Link>> {
        let replies =
            self.dump(Message::GetLink(LinkMessage::default())).context("list interfaces")?;
        let mut links = Vec::new();
        for reply in replies {
            if let Message::NewLink(message) = reply {
                links.push(Link::parse(message));
            }
        }
        links.sort_by_key(|link| link.index);
        Ok(links)
    }

    pub(crate) fn link_named(&self, name: &str) -> io::Result<Option<Link>> {
        Ok(self.links()?.into_iter().find(|link| link.name == name))
    }

    pub(crate) fn set_link(&self, index: u32, attribute: LinkAttribute) -> io::Result<()> {
        let mut message = message_for(index);
        message.attributes.push(attribute);
        self.change(Message::SetLink(message))
    }

    pub(crate) fn set_link_flag(&self, index: u32, flag: LinkFlags, on: bool) -> io::Result<()> {
        let mut message = message_for(index);
        message.header.change_mask = flag;
        message.header.flags.set(flag, on);
        self.change(Message::SetLink(message))
    }

    /// Succeeds if the link is gone already.
    pub(crate) fn delete_link(&self, link: &Link) -> io::Result<()> {
        tolerate(&[libc::ENODEV], self.change(Message::DelLink(message_for(link.index))))
            .context(format_args!("delete {}", link.name))?;
        Ok(())
    }
}

fn message_for(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}
