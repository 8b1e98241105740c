//! One `allow=` rule.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::ParseError;
use crate::publish::parse_port;

const FORM: &str = "CIDR[:PORT], as in 10.1.0.0/16, 127.0.0.1:5432, fd00::/8 or [fd00::/8]:80";

/// Ranges that no rule opens, because their addresses name no one host. Linux would take some of
/// them to mean its loopback.
const NO_DESTINATIONS: [IpNet; 6] = [
    v4([0, 0, 0, 0], 8),
    v4([224, 0, 0, 0], 4),
    v4([255, 255, 255, 255], 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128),
    IpNet::new_assert(IpAddr::V6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped()), 96),
    v6([0xff00, 0, 0], 8),
];

pub(crate) const fn v4(octets: [u8; 4], prefix_len: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix_len)
}

pub(crate) const fn v6([a, b, c]: [u16; 3], prefix_len: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0)), prefix_len)
}

/// Whether some rule could open an address in `range`.
pub(crate) fn has_destinations(range: IpNet) -> bool {
    !NO_DESTINATIONS.iter().any(|never| never.contains(&range))
}

/// A range of addresses that the guest may reach, on one port or on all: `CIDR[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Allow {
    pub(crate) range: IpNet,
    pub(crate) port: Option<u16>,
}

impl FromStr for Allow {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text).map_err(|problem| ParseError { problem, form: FORM })
    }
}

fn parse(text: &str) -> Result<Allow, String> {
    let (range, port) = match text.rsplit_once(':') {
        // The last colon of an IPv6 address does not start a port.
        Some((range, port)) if !range.contains(':') || range.contains([']', '/']) => {
            (range, Some(port))
        }
        _ => (text, None),
    };
    let bare = range.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(range);
    let (address, prefix_len) = match bare.split_once('/') {
        Some((address, prefix_len)) => (address, Some(prefix_len)),
        None => (bare, None),
    };
    let address: IpAddr = address.parse().map_err(|_| format!("`{address}` is no IP address"))?;
    let range = match prefix_len {
        Some(len) => (len.parse().ok().and_then(|len| IpNet::new(address, len).ok()))
            .ok_or_else(|| format!("`{len}` is no prefix length for {address}"))?,
        None => address.into(),
    };
    if !has_destinations(range) {
        return Err(format!(
            "`{bare}` is unspecified, multicast, broadcast or IPv4-mapped, and cannot be reached"
        ));
    }
    Ok(Allow { range: range.trunc(), port: port.map(parse_port).transpose()? })
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_one_host = self.range.prefix_len() == self.range.max_prefix_len();
        let range: &dyn fmt::Display = if is_one_host { &self.range.addr() } else { &self.range };
        match (self.port, self.range) {
            (None, _) => write!(f, "{range}"),
            (Some(port), IpNet::V4(_)) => write!(f, "{range}:{port}"),
            (Some(port), IpNet::V6(_)) => write!(f, "[{range}]:{port}"),
        }
    }
}

impl TryFrom<String> for Allow {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Allow> for String {
    fn from(rule: Allow) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_shown_in_a_form_that_reads_back() {
        for (text, shown) in [
            ("10.1.2.3/16", "10.1.0.0/16"),
            ("0.0.0.0/0:443", "0.0.0.0/0:443"),
            ("127.0.0.1/32:5432", "127.0.0.1:5432"),
            ("fd00::/8", "fd00::/8"),
            ("fd00::/8:80", "[fd00::/8]:80"),
            ("fd00::1:80", "fd00::1:80"),
            ("[::1]", "::1"),
            ("[::1]:80", "[::1]:80"),
            ("::/0", "::/0"),
        ] {
            let rule: Allow = text.parse().unwrap();
            assert_eq!(rule.to_string(), shown);
            assert_eq!(shown.parse::<Allow>().unwrap(), rule);
        }
    }

    #[test]
    fn a_bad_rule_gets_its_cause_and_the_form() {
        for (text, cause) in [
            ("", "no IP address"),
            ("example.org:80", "`example.org` is no IP address"),
            ("10.0.0.0/33", "no prefix length"),
            ("10.0.0.1:0", "no port"),
            ("[::1]:65536", "no port"),
            ("0.0.0.0", "cannot be reached"),
            ("::ffff:127.0.0.1", "cannot be reached"),
        ] {
            let error = text.parse::<Allow>().unwrap_err().to_string();
            assert!(error.contains(cause) && error.ends_with(FORM), "{error}");
        }
    }
}
