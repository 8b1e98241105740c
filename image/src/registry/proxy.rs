//! Chooses a request's proxy by the rules of Go's `httpproxy`, which Docker follows.
//!
//! `ureq` can read the same variables, but it takes any of them for any scheme, sends loopback
//! through the proxy, and knows no subdomains, ports or ranges in `NO_PROXY`.

use std::env;
use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

use super::url;
use crate::error::{Error, Result};

fn variable(name: &str) -> Option<String> {
    let mut values = [name, &name.to_lowercase()].map(|name| env::var(name).ok()).into_iter();
    values.find_map(|value| value.filter(|value| !value.is_empty()))
}

/// The proxy through which `target` must be reached, if any.
pub(super) fn for_url(target: &Uri) -> Result<Option<Proxy>> {
    let name = if url::is_https(target) { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some(address) = variable(name) else {
        return Ok(None);
    };
    if url::is_loopback(target) || is_exempt(&variable("NO_PROXY").unwrap_or_default(), target) {
        return Ok(None);
    }
    match Proxy::new(&address) {
        Ok(proxy) if url::parse(&proxy.uri().to_string()).is_some() => Ok(Some(proxy)),
        // The value is not shown, since it may hold a password.
        _ => Err(Error::configuration(format_args!(
            "{name} is not of the form http[s]://[USER:PASSWORD@]HOST[:PORT]"
        ))),
    }
}

fn is_exempt(no_proxy: &str, target: &Uri) -> bool {
    let host = url::host(target);
    let port = url::port(target);
    no_proxy.split(',').any(|rule| matches(&rule.trim().to_ascii_lowercase(), &host, port))
}

fn matches(rule: &str, host: &str, port: u16) -> bool {
    if rule == "*" || rule == host {
        return true;
    }
    if let Some((network, bits)) = rule.split_once('/') {
        return is_in_range(host, network, bits).unwrap_or(false);
    }
    let name = rule.strip_suffix(&format!(":{port}")).unwrap_or(rule);
    match name.trim_start_matches('*').trim_matches(['[', ']']) {
        "" => false,
        suffix if suffix.starts_with('.') => host.ends_with(suffix),
        domain => host == domain || host.ends_with(&format!(".{domain}")),
    }
}

fn is_in_range(host: &str, network: &str, bits: &str) -> Option<bool> {
    let common_bits = match (host.parse().ok()?, network.parse().ok()?) {
        (IpAddr::V4(host), IpAddr::V4(network)) => {
            (host.to_bits() ^ network.to_bits()).leading_zeros()
        }
        (IpAddr::V6(host), IpAddr::V6(network)) => {
            (host.to_bits() ^ network.to_bits()).leading_zeros()
        }
        _ => return None,
    };
    Some(common_bits >= bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_knows_domains_ports_and_ranges() {
        for (no_proxy, target, expected) in [
            ("", "https://a.test", false),
            ("*", "https://a.test", true),
            ("x, A.test", "https://a.test", true),
            ("a.test", "https://b.a.test", true),
            ("a.test", "https://ba.test", false),
            (".a.test", "https://a.test", false),
            ("*.a.test", "https://b.a.test", true),
            ("a.test:443", "https://a.test", true),
            ("a.test:443", "https://a.test:5000", false),
            ("192.0.2.0/25", "https://192.0.2.127", true),
            ("192.0.2.0/25", "https://192.0.2.128", false),
            ("2001:db8::/32", "https://[2001:db8::1]", true),
            ("2001:db8::1", "https://[2001:db8::1]:5000", true),
        ] {
            let target = url::parse(target).unwrap();
            assert_eq!(is_exempt(no_proxy, &target), expected, "{no_proxy} {target}");
        }
    }
}
