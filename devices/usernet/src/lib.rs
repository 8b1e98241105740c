//! A guest's network without root: Ethernet frames in, the host's sockets out.
//!
//! A VMM calls [`serve_if_child`] first in `main`, and [`Network::start`] for a guest. That runs the
//! program again as a confined helper, which ends the guest's TCP in `smoltcp` and relays it, with
//! UDP and pings, to ordinary sockets. To follow a connection, read `stack/`, `firewall.rs` and `tcp/`.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod addresses;
mod allow;
mod child;
mod confine;
mod datagram;
mod dhcp;
mod error;
mod firewall;
mod flow;
mod gateway;
mod link;
mod network;
mod options;
mod packet;
mod poller;
mod publish;
mod resolv_conf;
mod stack;
mod tcp;
#[cfg(feature = "testing")]
pub mod testing;

pub use addresses::{GATEWAYS, GUEST_ADDRESSES, GUEST_MAC, MTU};
pub use allow::Allow;
pub use child::serve_if_child;
pub use error::{Error, ParseError};
pub use network::{Network, POLICY};
pub use options::{Framing, Options};
pub use publish::Publish;
pub use resolv_conf::guest_resolv_conf;
