//! Registry references, by the grammar and the defaults of Docker's `distribution/reference`.
//!
//! `oci-spec` has a parser too, but it compiles a large regular expression, which every start of a
//! VM would pay for.

use std::fmt;
use std::net::Ipv6Addr;

use oci_spec::image::Digest;

use crate::digest::Verifier;

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_REPOSITORY_LEN: usize = 255;
const MAX_TAG_LEN: usize = 128;

/// An image in a registry. It displays in the short form that Docker shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reference {
    /// The host, with its port if it has one.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

/// Which of a repository's manifests is meant. A digest wins over a tag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The error says what is wrong with `text`, without repeating it.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("a reference has no scheme; leave out the part up to ://".into());
        }
        let (tagged, digest) = match text.split_once('@') {
            Some((tagged, digest)) => (tagged, Some(digest)),
            None => (text, None),
        };
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (tagged, "latest"),
        };
        let (mut registry, repository) = match name.split_once('/') {
            Some((first, rest)) if is_meant_as_host(first) => (first, rest),
            _ => (DOCKER_HUB, name),
        };
        if registry == "index.docker.io" {
            registry = DOCKER_HUB;
        }
        check_registry(registry)?;
        check_repository(repository)?;
        check_tag(tag)?;
        let version = match digest {
            Some(digest) => Version::Digest(parse_digest(digest)?),
            None => Version::Tag(tag.into()),
        };
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let prefix = if is_official { "library/" } else { "" };
        Ok(Self { registry: registry.into(), repository: format!("{prefix}{repository}"), version })
    }

    /// The short form without the tag or digest.
    pub(crate) fn name(&self) -> String {
        let (first, rest) = self.repository.split_once('/').unwrap_or_default();
        if self.registry != DOCKER_HUB || is_meant_as_host(first) {
            format!("{}/{}", self.registry, self.repository)
        } else if first == "library" && !rest.contains('/') {
            rest.into()
        } else {
            self.repository.clone()
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Version::Tag(tag) => write!(formatter, "{}:{tag}", self.name()),
            Version::Digest(digest) => write!(formatter, "{}@{digest}", self.name()),
        }
    }
}

fn is_meant_as_host(first: &str) -> bool {
    first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_uppercase())
}

fn check_registry(registry: &str) -> Result<(), String> {
    let (host, port) = match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (registry, "443"),
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    if !is_host || port.starts_with('+') || port.parse::<u16>().is_err() {
        return Err(format!("the registry {registry:?} is not HOST or HOST:PORT"));
    }
    Ok(())
}

fn check_repository(repository: &str) -> Result<(), String> {
    if repository.contains(char::is_uppercase) {
        return Err(format!("the repository {repository:?} must be in lower case"));
    }
    if repository.len() > MAX_REPOSITORY_LEN {
        return Err(format!("the repository has more than {MAX_REPOSITORY_LEN} characters"));
    }
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|b| b == b'-');
    for part in repository.split('/') {
        let is_valid = part.starts_with(is_alphanumeric)
            && part.ends_with(is_alphanumeric)
            && part.split(is_alphanumeric).all(is_separator);
        if !is_valid {
            return Err(format!(
                "each part of the repository {repository:?} must be letters and digits, \
                 joined by '.', '_' or '-'"
            ));
        }
    }
    Ok(())
}

fn check_tag(tag: &str) -> Result<(), String> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_valid = tag.len() <= MAX_TAG_LEN
        && tag.starts_with(is_word)
        && tag.chars().all(|c| is_word(c) || c == '.' || c == '-');
    if !is_valid {
        return Err(format!(
            "the tag {tag:?} must be 1 to {MAX_TAG_LEN} letters, digits, '_', '.' or '-', \
             and not start with '.' or '-'"
        ));
    }
    Ok(())
}

fn parse_digest(text: &str) -> Result<Digest, String> {
    match text.parse() {
        Ok(digest) if Verifier::new(&digest).is_ok() => Ok(digest),
        _ => Err(format!("the digest {text:?} is not sha256: and 64 lower-case hex digits")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_as_in_docker() {
        for (text, registry, repository, shown) in [
            ("alpine", "docker.io", "library/alpine", "alpine:latest"),
            ("library/alpine:3", "docker.io", "library/alpine", "alpine:3"),
            ("index.docker.io/alpine:V_1.2-a", "docker.io", "library/alpine", "alpine:V_1.2-a"),
            ("a/b__c--d.e", "docker.io", "a/b__c--d.e", "a/b__c--d.e:latest"),
            ("library/a/b", "docker.io", "library/a/b", "library/a/b:latest"),
            ("docker.io/a.b/c", "docker.io", "a.b/c", "docker.io/a.b/c:latest"),
            ("localhost:5000", "docker.io", "library/localhost", "localhost:5000"),
            ("localhost/a", "localhost", "a", "localhost/a:latest"),
            ("localhost:5000/a/b", "localhost:5000", "a/b", "localhost:5000/a/b:latest"),
            ("Host/a", "Host", "a", "Host/a:latest"),
            ("[::1]:5000/a:1", "[::1]:5000", "a", "[::1]:5000/a:1"),
            ("[::1]/a", "[::1]", "a", "[::1]/a:latest"),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!((&*reference.registry, &*reference.repository), (registry, repository));
            assert_eq!(reference.to_string(), shown);
            assert_eq!(Reference::parse(shown).unwrap(), reference);
        }
    }

    #[test]
    fn a_digest_wins_over_a_tag() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        let reference = Reference::parse(&format!("name:tag@{digest}")).unwrap();
        assert_eq!(reference.to_string(), format!("name@{digest}"));
    }

    #[test]
    fn a_bad_reference_is_refused_with_the_reason() {
        for (text, reason) in [
            ("Alpine", "lower case"),
            ("ghcr.io/Owner/app", "lower case"),
            ("", "letters and digits"),
            ("a//b", "letters and digits"),
            ("a/../b", "letters and digits"),
            ("a b", "letters and digits"),
            ("a___b", "letters and digits"),
            ("a:", "the tag"),
            ("a:-1", "the tag"),
            ("a@sha256:12", "64 lower-case hex digits"),
            ("a@md5:12", "64 lower-case hex digits"),
            ("host:port/a", "HOST:PORT"),
            ("https://host/a", "no scheme"),
            (&"a".repeat(256), "more than 255"),
        ] {
            let error = Reference::parse(text).unwrap_err();
            assert!(error.contains(reason), "{text}: {error}");
        }
    }
}
