//! The NAT rules by which port 53 of 127.0.0.11 leads to Docker's embedded DNS server.
//!
//! A guest does not escape them, since its queries are relayed through them.

use crate::resolver;

/// What matters of an IPv4 rule, in whichever form the kernel has it.
pub(super) struct Rule {
    /// The one source address that the rule matches, if it has just one.
    pub(super) source: Option<[u8; 4]>,
    /// The one destination address that the rule matches, if it has just one.
    pub(super) destination: Option<[u8; 4]>,
    pub(super) target: Target,
}

pub(super) enum Target {
    Jump(String),
    Dnat([u8; 4]),
    Snat,
    Other,
}

impl Target {
    /// Reads a target of xtables, which iptables-nft uses too.
    pub(super) fn of_xtables(name: &str, revision: u32, data: &[u8]) -> Self {
        // The offset of the lowest address in `nf_nat_ipv4_multi_range_compat`, or `nf_nat_range`.
        let offset = if revision == 0 { 8 } else { 4 };
        match name {
            "DNAT" => turnstile_netlink::field(data, offset).map_or(Self::Other, Self::Dnat),
            "SNAT" => Self::Snat,
            _ => Self::Other,
        }
    }
}

impl Rule {
    /// A name alone is not enough: anybody can add a rule to Docker's chains.
    pub(super) fn is_for_resolver(&self, table: &str, chain: &str) -> bool {
        let address = resolver::ADDRESS.ip().octets();
        match (table, chain, &self.target) {
            ("nat", "OUTPUT" | "POSTROUTING", Target::Jump(to)) => {
                self.destination == Some(address) && to.strip_prefix("DOCKER_") == Some(chain)
            }
            ("nat", "DOCKER_OUTPUT", Target::Dnat(to))
            | ("docker-dns", "dns-dnat", Target::Dnat(to)) => {
                self.destination == Some(address) && *to == address
            }
            ("nat", "DOCKER_POSTROUTING", Target::Snat)
            | ("docker-dns", "dns-snat", Target::Snat) => self.source == Some(address),
            _ => false,
        }
    }
}

/// The text before the first NUL.
pub(super) fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}
