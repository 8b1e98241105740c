//! How the service shows itself on one interface.

use std::net::Ipv4Addr;

/// Whether a guest needs a session token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// A missing or invalid token is only counted.
    #[default]
    V1,
    /// Each `GET` must have a valid token.
    V2,
}

/// The service's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Whether a guest needs a session token.
    pub version: Version,
    /// The unicast address at which the guest finds the service.
    pub address: Ipv4Addr,
    /// Whether answers are plain text whatever the `Accept` header says, as those of EC2 are.
    pub imds_compat: bool,
}

impl Settings {
    /// The address at which guests look unless they are told another.
    pub const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
}
