//! The values of `--share`, `--fs`, `--pmem` and `--rootfs`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use turnstile::{Dax, Disk, Pmem, Share, ShareCache};

use super::fields;
use super::{disk, size};

const FORMS: &[&str] = &[
    "dax=eager|lazy",
    "queues=N",
    "at=PATH",
    "ro",
    "window=SIZE",
    "cache=never|auto|timed|always",
    "writeback",
    "poll=on|off",
    "privileged",
    "owner=UID[:GID]",
];

/// How many of [`FORMS`] configure the device and not the server, and so apply to `--fs` too.
const FRONTEND_FORMS: usize = 3;

const ROOT_TAG: &str = "rootfs";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    Image(Disk),
    Directory(Share),
}

pub fn parse_rootfs(text: OsString) -> Result<Root, String> {
    let (path, options) = fields::split(&text)?;
    if !Path::new(&path).is_dir() {
        return disk::parse(text).map(Root::Image);
    }
    let forms: Vec<_> = FORMS.iter().copied().filter(|form| *form != "at=PATH").collect();
    fields::apply_all(Share::directory(ROOT_TAG, path), options, &forms, apply).map(Root::Directory)
}

pub fn parse_directory(text: OsString) -> Result<Share, String> {
    let (first, options) = fields::split(&text)?;
    let (tag, dir) = split_tag(&first).ok_or("expected TAG=DIR")?;
    fields::apply_all(Share::directory(tag, dir), options, FORMS, apply)
}

pub fn parse_socket(text: OsString) -> Result<Share, String> {
    let (first, options) = fields::split(&text)?;
    let (tag, socket) = split_tag(&first).ok_or("expected TAG=SOCKET")?;
    fields::apply_all(Share::socket(tag, socket), options, &FORMS[..FRONTEND_FORMS], apply)
}

pub fn parse_pmem(text: OsString) -> Result<Pmem, String> {
    let (path, options) = fields::split(&text)?;
    let apply = |pmem: Pmem, key: &str, value: Option<&str>| match (key, value) {
        ("ro", None) => Some(pmem.read_only(true)),
        ("format", Some("raw")) => Some(pmem.known_raw(true)),
        _ => None,
    };
    fields::apply_all(Pmem::new(path), options, &["ro", "format=raw"], apply)
}

/// Splits at the first `=`, so that the path may have more.
fn split_tag(text: &OsStr) -> Option<(&str, &OsStr)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    let tag = str::from_utf8(parts.next()?).ok()?;
    let path = parts.next().filter(|path| !path.is_empty())?;
    Some((tag, OsStr::from_bytes(path)))
}

fn apply(share: Share, key: &str, value: Option<&str>) -> Option<Share> {
    Some(match (key, value) {
        ("dax", None | Some("eager")) => share.dax(Dax::Eager),
        ("dax", Some("lazy")) => share.dax(Dax::Lazy),
        ("queues", Some(count)) => share.queues(count.parse().ok()?),
        ("at", Some(path)) => share.at(path),
        ("ro", None) => share.read_only(true),
        ("window", Some(size)) => share.dax_window_mib(size::parse_mib(size).ok()?),
        ("cache", Some("never")) => share.cache(ShareCache::Never),
        ("cache", Some("auto")) => share.cache(ShareCache::Auto),
        ("cache", Some("timed")) => share.cache(ShareCache::Timed),
        ("cache", Some("always")) => share.cache(ShareCache::Always),
        ("writeback", None) => share.writeback(true),
        ("poll", Some(state @ ("on" | "off"))) => share.poll(state == "on"),
        ("privileged", None) => share.privileged(true),
        ("owner", Some(owner)) => {
            let (uid, gid) = turnstile_fsd::parse_owner(owner).ok()?;
            share.owner(uid, gid)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tag_ends_at_the_first_equals_sign() {
        assert_eq!(
            parse_directory("t=a=b,,c,dax".into()),
            Ok(Share::directory("t", "a=b,c").dax(Dax::Eager))
        );
        assert_eq!(
            ["dir", "t="].map(|text| parse_directory(text.into()).unwrap_err()),
            ["expected TAG=DIR"; 2]
        );
    }

    #[test]
    fn what_only_a_server_can_enforce_is_refused_on_a_socket() {
        assert!(
            parse_socket("t=s,ro".into())
                .unwrap_err()
                .starts_with("`ro` is not one of the options")
        );
    }
}
