//! The host's resolv.conf(5), and the guest's.

use std::ffi::CString;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use crate::addresses::{DNS_PORT, DNS_V4};

const PATH: &str = "/etc/resolv.conf";

/// libc's `MAXNS`.
const MAX_SERVERS: usize = 3;

/// The guest's `/etc/resolv.conf`: the network's DNS address, with the host's `search` and `options`.
pub fn guest_resolv_conf() -> String {
    for_guest(&read())
}

/// The host's name servers, in the order in which to ask them. There is at least one.
pub(crate) fn name_servers() -> Vec<SocketAddr> {
    servers_in(&read())
}

fn read() -> String {
    match fs::read(PATH) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => {
            log::debug!("cannot read {PATH}, so the defaults hold: {error}");
            String::new()
        }
    }
}

/// Each line's keyword and values.
fn settings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| {
        let (keyword, values) = line.split(['#', ';']).next()?.split_once([' ', '\t'])?;
        Some((keyword, values.trim()))
    })
}

fn for_guest(host: &str) -> String {
    let mut text = format!("nameserver {DNS_V4}\n");
    for (keyword, values) in settings(host) {
        if matches!(keyword, "search" | "domain" | "options") && !values.is_empty() {
            text += &format!("{keyword} {values}\n");
        }
    }
    text
}

fn servers_in(text: &str) -> Vec<SocketAddr> {
    let mut servers: Vec<_> = settings(text)
        .filter(|(keyword, _)| *keyword == "nameserver")
        .filter_map(|(_, values)| parse_server(values.split_whitespace().next()?))
        .take(MAX_SERVERS)
        .collect();
    if servers.is_empty() {
        servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
    }
    servers
}

fn parse_server(text: &str) -> Option<SocketAddr> {
    let Some((address, zone)) = text.split_once('%') else {
        return Some(SocketAddr::new(text.parse().ok()?, DNS_PORT));
    };
    let name = CString::new(zone).ok()?;
    // SAFETY: the call reads a string that ends with a zero.
    let scope = zone.parse().unwrap_or_else(|_| unsafe { libc::if_nametoindex(name.as_ptr()) });
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, scope).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "# nameserver 10.9.9.9\nnameserver 127.0.0.53 # stub\nnameserver none\n\
        search a.test b.test\nnameserver\tfe80::1%lo\nnameserver ::1\nnameserver 10.0.0.4\n\
        sortlist 10.0.0.0\noptions edns0 ndots:2\r\n";

    #[test]
    fn the_first_three_servers_count_and_loopback_is_the_default() {
        let shown = |text| format!("{:?}", servers_in(text));
        assert_eq!(shown(HOST), "[127.0.0.53:53, [fe80::1%1]:53, [::1]:53]");
        assert_eq!(shown("search a.test"), "[127.0.0.1:53]");
    }

    #[test]
    fn the_guest_gets_the_search_list_and_the_options() {
        let expected = "nameserver 10.0.2.3\nsearch a.test b.test\noptions edns0 ndots:2\n";
        assert_eq!(for_guest(HOST), expected);
    }
}
