//! What the client needs to know of URLs.

use std::net::IpAddr;

use ureq::http::Uri;

pub(super) fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

/// The host without the brackets of an IPv6 address, in lower case.
pub(super) fn host(url: &Uri) -> String {
    url.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase()
}

pub(super) fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if is_https(url) { 443 } else { 80 })
}

/// `HOST[:PORT]`. Messages show no more of a URL, since a redirect's may hold a signature.
pub(super) fn authority(url: &Uri) -> &str {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    authority.rsplit('@').next().unwrap_or(authority)
}

pub(super) fn is_loopback(url: &Uri) -> bool {
    let host = host(url);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub(super) fn is_same_origin(first: &Uri, second: &Uri) -> bool {
    first.scheme() == second.scheme() && host(first) == host(second) && port(first) == port(second)
}

/// Parses an absolute HTTP or HTTPS URL.
pub(super) fn parse(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    let is_valid = matches!(url.scheme_str(), Some("http" | "https")) && !host(&url).is_empty();
    if is_valid { Some(url) } else { None }
}

/// Resolves a redirect's `location` against the URL that gave it (RFC 3986, 5.2).
pub(super) fn join(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let first_segment = location.split(['/', '?']).next()?;
    if first_segment.contains(':') {
        return parse(location);
    }
    if location.starts_with("//") {
        return parse(&format!("{scheme}:{location}"));
    }
    let path = match location.as_bytes().first() {
        Some(b'/') => "",
        Some(b'?') | None => base.path(),
        _ => base.path().trim_end_matches(|c| c != '/'),
    };
    parse(&format!("{scheme}://{}{path}{location}", base.authority()?))
}

/// Percent-encodes names and values, for a query or a form.
pub(super) fn encode(pairs: &[(&str, &str)]) -> String {
    let mut fields = Vec::new();
    for (name, value) in pairs {
        let mut field = format!("{name}=");
        for byte in value.bytes() {
            if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                field.push(byte.into());
            } else {
                field.push_str(&format!("%{byte:02X}"));
            }
        }
        fields.push(field);
    }
    fields.join("&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_may_be_relative() {
        let base = parse("https://a:1/b/c?d").unwrap();
        for (location, expected) in [
            ("http://x/y?z", "http://x/y?z"),
            ("//x/y", "https://x/y"),
            ("/y/sha256:1", "https://a:1/y/sha256:1"),
            ("y?u=http://x", "https://a:1/b/y?u=http://x"),
            ("?z", "https://a:1/b/c?z"),
        ] {
            assert_eq!(join(&base, location).unwrap(), expected);
        }
        assert_eq!(join(&base, "ftp://x/y"), None);
    }
}
