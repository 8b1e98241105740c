//! Carries a pod's network into a guest.
//!
//! CNI plug-ins leave interfaces, addresses and routes in a network namespace, which a guest cannot
//! enter. On the host, [`join`] wires each interface to a tap and writes the rest down as a
//! [`Plan`]. In the guest, [`Plan::apply`] sets it up again. [`Joined::refresh`] follows what
//! changes later.
//!
//! ```no_run
//! let joined = turnstile_pod_network::join("/run/netns/pod".as_ref())?;
//! for tap in joined.taps() {
//!     println!("open {} in the namespace, and give the guest {:x?}", tap.name, tap.mac);
//! }
//! let for_the_guest = serde_json::to_string(joined.plan())?;
//! # Ok::<(), std::io::Error>(())
//! ```

pub mod cni;
mod dns;
mod error;
mod join;
mod lease;
mod link;
mod loopback;
mod namespace;
mod netlink;
mod pci;
mod plan;
mod policy;
mod redirect;
mod resolver;
mod tap;
mod watch;
mod wiring;

pub use dns::{DnsRelay, relay_dns_in_guest};
pub use join::{Joined, clear, join, join_new};
pub use loopback::LoopbackListener;
pub use plan::Plan;
pub use tap::Tap;
pub use watch::Watcher;
pub use wiring::Update;
