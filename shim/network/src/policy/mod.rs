//! Finds packet policy in a pod's namespace that a guest's traffic would escape.
//!
//! Frames go between an interface and its tap without entering the namespace's IP stack, so
//! netfilter and IPsec never see them.

mod iptables;
mod nftables;
mod tc;

use std::io;

use rustix::net::netlink::XFRM;

use crate::context::Context;
use crate::link::Link;
use crate::netlink::{Netlink, RawMessage};

/// From `linux/xfrm.h`.
const XFRM_MSG_GETPOLICY: u16 = 0x15;

/// Fails with the name of the first policy that would not hold. The thread must be in the namespace.
pub(crate) fn check(netlink: &mut Netlink, links: &[Link]) -> io::Result<()> {
    nftables::check()?;
    iptables::check()?;
    check_ipsec()?;
    tc::check(netlink, links)
}

fn check_ipsec() -> io::Result<()> {
    let request = RawMessage { kind: XFRM_MSG_GETPOLICY, payload: Vec::new() };
    if Netlink::dump_if_supported(XFRM, request).context("list IPsec policies")?.is_empty() {
        return Ok(());
    }
    Err(bypassed("an IPsec policy (ip xfrm policy)"))
}

fn bypassed(what: impl std::fmt::Display) -> io::Error {
    let message = format!("the namespace has {what}, which cannot be applied to a guest's traffic");
    io::Error::new(io::ErrorKind::Unsupported, message)
}
