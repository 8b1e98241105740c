//! The IP settings that Turnstile's PID 1 gives a network interface, virtual or real.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IpConfig {
    /// Each address comes with the length of its prefix.
    pub(super) addresses: Vec<(IpAddr, u8)>,
    pub(super) gateways: Vec<IpAddr>,
}

impl IpConfig {
    /// These settings in place of `saved`, whose addresses stay unless there are new ones. Its
    /// gateways stay only if nothing is new.
    pub(super) fn or(&self, saved: &Self) -> Self {
        match (&self.addresses[..], &self.gateways[..]) {
            ([], []) => saved.clone(),
            ([], _) => Self { gateways: self.gateways.clone(), ..saved.clone() },
            _ => self.clone(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        for (address, prefix) in &self.addresses {
            let bits = if address.is_ipv4() { 32 } else { 128 };
            if *prefix > bits {
                return Err(format!(
                    "the prefix of ip={address}/{prefix} is longer than the address"
                ));
            }
        }
        Ok(())
    }
}
