//! One `-p` value, and the host's sockets for it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::str::FromStr;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};
use turnstile_sys::descriptors;

use crate::error::{Error, ParseError};

const FORM: &str = "[ADDRESS:]HOSTPORT:GUESTPORT[/tcp|/udp], as in 8080:80, 0.0.0.0:53:53/udp, \
                    [::1]:8080:80 or 7000-7009:7000-7009";

const DEFAULT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Linux lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// Ports of the host that lead to ports of the guest: `[ADDRESS:]HOSTPORT:GUESTPORT[/tcp|/udp]`.
/// Both may be ranges, `FIRST-LAST`, of one length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Publish {
    address: IpAddr,
    host: PortRange,
    guest: PortRange,
    is_udp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PortRange {
    first: u16,
    last: u16,
}

/// Where one of the host's listening sockets leads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct GuestPort {
    pub number: u16,
    pub is_udp: bool,
}

impl Publish {
    /// Binds each port as the iterator reaches it, so that a range needs few descriptors at a time.
    pub(crate) fn bind(&self) -> impl Iterator<Item = Result<(OwnedFd, GuestPort), Error>> {
        let ports = (self.host.first..=self.host.last).zip(self.guest.first..=self.guest.last);
        ports.map(|(port, number)| match self.listen(port) {
            Ok(socket) => Ok((socket, GuestPort { number, is_udp: self.is_udp })),
            Err(errno) => {
                Err(Error::Port { value: self.to_string(), problem: self.explain(port, errno) })
            }
        })
    }

    fn listen(&self, port: u16) -> rustix::io::Result<OwnedFd> {
        let family =
            if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let kind = if self.is_udp { SocketType::DGRAM } else { SocketType::STREAM };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, kind, flags, None)?;
        if self.address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        // An earlier VM's connections may be in TIME-WAIT. For UDP this would share the port.
        sockopt::set_socket_reuseaddr(&socket, !self.is_udp)?;
        rustix::net::bind(&socket, &SocketAddr::new(self.address, port))?;
        if !self.is_udp {
            rustix::net::listen(&socket, BACKLOG)?;
        }
        Ok(socket)
    }

    fn explain(&self, port: u16, errno: Errno) -> String {
        let address = self.address;
        match errno {
            Errno::ADDRINUSE => format!(
                "port {port} of {address} is in use. Choose another host port, or end the program \
                 that `ss -{}lnp` shows on it",
                if self.is_udp { 'u' } else { 't' }
            ),
            Errno::ACCESS if port < 1024 => format!(
                "this user has no right to bind port {port}. Choose a host port from 1024 up, or \
                 lower the sysctl net.ipv4.ip_unprivileged_port_start"
            ),
            Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT => format!(
                "{address} is not an address of this host. Choose one that `ip address` shows, or \
                 0.0.0.0 for all"
            ),
            _ => match descriptors::exhausted_limit(&errno.into()) {
                Some(limit) => format!("port {port} of {address}: {errno}. Check {limit}"),
                None => format!("port {port} of {address}: {errno}"),
            },
        }
    }
}

impl FromStr for Publish {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text).map_err(|problem| ParseError { problem, form: FORM })
    }
}

fn parse(text: &str) -> Result<Publish, String> {
    let (rest, is_udp) = match text.split_once('/') {
        None => (text, false),
        Some((rest, "tcp")) => (rest, false),
        Some((rest, "udp")) => (rest, true),
        Some((_, other)) => return Err(format!("`{other}` is neither tcp nor udp")),
    };
    let (rest, guest) = rest.rsplit_once(':').ok_or("it takes a host port and a guest port")?;
    let (address, host) = match rest.rsplit_once(':') {
        Some((address, host)) => (parse_address(address)?, host),
        None => (DEFAULT_ADDRESS, rest),
    };
    let host = parse_range(host)?;
    let guest = parse_range(guest)?;
    if host.last - host.first != guest.last - guest.first {
        return Err(format!("{host} and {guest} are not the same number of ports"));
    }
    Ok(Publish { address, host, guest, is_udp })
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let address = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse().map(IpAddr::V6),
        None => text.parse().map(IpAddr::V4),
    };
    match address {
        Ok(address) => Ok(address.to_canonical()),
        Err(_) => Err(format!("`{text}` is no IPv4 address, and no IPv6 address in brackets")),
    }
}

fn parse_range(text: &str) -> Result<PortRange, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = PortRange { first: parse_port(first)?, last: parse_port(last)? };
    if range.first > range.last {
        return Err(format!("the range {text} ends before it starts"));
    }
    Ok(range)
}

pub(crate) fn parse_port(text: &str) -> Result<u16, String> {
    match text.parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("`{text}` is no port from 1 to 65535")),
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            DEFAULT_ADDRESS => {}
            IpAddr::V4(address) => write!(f, "{address}:")?,
            IpAddr::V6(address) => write!(f, "[{address}]:")?,
        }
        write!(f, "{}:{}{}", self.host, self.guest, if self.is_udp { "/udp" } else { "" })
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { write!(f, "{first}") } else { write!(f, "{first}-{last}") }
    }
}

impl TryFrom<String> for Publish {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Publish> for String {
    fn from(ports: Publish) -> Self {
        ports.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shown_without_its_defaults() {
        let show = |text: &str| text.parse::<Publish>().unwrap().to_string();
        assert_eq!(show("127.0.0.1:8080:80/tcp"), "8080:80");
        for text in ["0.0.0.0:53:53/udp", "[::1]:8080:80", "65534-65535:1-2"] {
            assert_eq!(show(text), text);
        }
    }

    #[test]
    fn a_bad_value_gets_its_cause_and_the_form() {
        for (text, cause) in [
            ("80", "a host port and a guest port"),
            ("0:80", "`0` is no port"),
            ("80:80/sctp", "neither tcp nor udp"),
            ("::1:80:80", "in brackets"),
            ("localhost:80:80", "no IPv4 address"),
            ("80-81:80", "not the same number"),
            ("81-80:81-80", "ends before it starts"),
        ] {
            let error = text.parse::<Publish>().unwrap_err().to_string();
            assert!(error.contains(cause) && error.ends_with(FORM), "{error}");
        }
    }
}
