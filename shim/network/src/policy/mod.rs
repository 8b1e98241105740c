//! Finds packet policy in a pod's namespace that a guest's traffic would escape.
//!
//! Frames go between an interface and its tap without entering the namespace's IP stack, so
//! netfilter and IPsec never see them.
//!
//! XDP and tcx programs on the pod's interface see each frame first, and a frame that a tcx program
//! accepts outright does not reach the guest.

mod docker;
mod entries;
mod expressions;
mod iptables;
mod nftables;
mod tc;

use std::io;

use rustix::net::netlink::XFRM;
use turnstile_sys::Context;

use crate::error::bypassed;
use crate::link::Link;
use crate::netlink::{self, Netlink, RawMessage};

/// From `linux/xfrm.h`.
const XFRM_MSG_GETPOLICY: u16 = 0x15;

/// Fails with the name of the first policy that would not hold. The thread must be in the namespace.
pub(crate) fn check(netlink: &Netlink, links: &[Link]) -> io::Result<()> {
    nftables::check()?;
    iptables::check()?;
    check_ipsec()?;
    tc::check(netlink, links)
}

fn check_ipsec() -> io::Result<()> {
    let request = RawMessage { kind: XFRM_MSG_GETPOLICY, payload: Vec::new() };
    if netlink::dump_if_supported(XFRM, &request).context("list IPsec policies")?.is_empty() {
        return Ok(());
    }
    Err(bypassed("an IPsec policy (ip xfrm policy)"))
}
