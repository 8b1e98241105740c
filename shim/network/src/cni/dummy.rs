//! The interface that stands for a virtual function in the pod's namespace.

use std::io;

use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use turnstile_sys::Context;

use super::error::{Code, Error};
use super::mac::Mac;
use super::result::CniResult;
use crate::link::VF_ALIAS_PREFIX;
use crate::netlink::{Message, Netlink};
use crate::plan::{Address, Route};

pub(super) struct Dummy<'a> {
    pub(super) name: &'a str,
    /// The function's PCI address.
    pub(super) address: &'a str,
}

impl Dummy<'_> {
    pub(super) fn create(
        &self,
        pod: &Netlink,
        mac: Mac,
        mtu: Option<u16>,
        lease: &CniResult,
    ) -> io::Result<()> {
        let mut message = LinkMessage::default();
        // A dummy starts without ARP, and the guest's interface is set as this one is.
        message.header.change_mask = LinkFlags::Up | LinkFlags::Noarp;
        message.header.flags = LinkFlags::Up;
        message.attributes = vec![
            LinkAttribute::IfName(self.name.to_owned()),
            LinkAttribute::Address(mac.0.into()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)]),
        ];
        message.attributes.extend(mtu.map(|mtu| LinkAttribute::Mtu(mtu.into())));
        pod.create(Message::NewLink(message)).context("make a dummy interface (module dummy)")?;

        let link = pod.link_named(self.name)?.ok_or(io::ErrorKind::NotFound)?;
        // The kernel ignores an alias in the request that makes a link.
        let alias = format!("{VF_ALIAS_PREFIX}{}", self.address);
        pod.set_link(link.index, LinkAttribute::IfAlias(alias)).context("set an alias")?;
        for ip in &lease.ips {
            pod.add_address(link.index, &Address::new(ip.address))?;
        }
        let links = [link];
        for route in &lease.routes {
            pod.add_route(&Route::new(route.dst, self.name, lease.gateway(route)), &links)?;
        }
        Ok(())
    }

    /// Compares the dummy with what the last plug-in of the chain reported.
    pub(super) fn check(&self, pod: &Netlink, reported: &CniResult) -> Result<(), Error> {
        let changed = |problem: &str| Code::Changed.because(format!("{} {problem}", self.name));
        let links = pod.links()?;
        let link = links
            .iter()
            .find(|link| link.name == self.name && link.virtual_function() == Some(self.address))
            .ok_or_else(|| changed("is gone"))?;
        let mut interfaces = reported.interfaces.iter();
        let index = interfaces
            .position(|interface| interface.name == self.name && !interface.sandbox.is_empty())
            .ok_or_else(|| changed("is not in prevResult"))?;

        let mac = &reported.interfaces[index].mac;
        if Mac::try_from(mac.clone()).ok() != link.mac.map(Mac) {
            return Err(changed(&format!("has lost the MAC {mac}")));
        }
        if !link.flags.contains(LinkFlags::Up) {
            return Err(changed("is down"));
        }
        let addresses = pod.addresses(link.index)?;
        for ip in reported.ips.iter().filter(|ip| ip.interface == Some(index)) {
            if !addresses.iter().any(|address| address.local == ip.address) {
                return Err(changed(&format!("has lost the address {}", ip.address)));
            }
        }
        // Any table will do, since a later plug-in may have moved them.
        let routes = pod.routes(&links)?;
        for wanted in &reported.routes {
            if !routes.iter().any(|route| route.destination == wanted.dst.trunc()) {
                return Err(changed(&format!("has lost the route to {}", wanted.dst)));
            }
        }
        Ok(())
    }

    pub(super) fn delete(&self, pod: &Netlink) -> io::Result<()> {
        // The alias cannot identify the dummy, since an ADD that was killed may not have set it.
        let link = pod.link_named(self.name)?.filter(|link| link.kind == Some(InfoKind::Dummy));
        link.map_or(Ok(()), |link| pod.delete_link(&link))
    }
}
