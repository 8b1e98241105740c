//! The values of `--share`, `--fs`, `--pmem` and `--rootfs`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use turnstile::{Dax, Disk, Pmem, Share, ShareCache};

use super::fields::{self, Field};
use super::{disk, size};

const FORMS: &[&str] = &[
    "dax=eager|lazy",
    "queues=N",
    "at=PATH",
    "ro",
    "window=SIZE",
    "cache=never|auto|always",
    "writeback",
    "poll=on|off",
    "privileged",
    "owner=UID[:GID]",
];

/// Those of [`FORMS`] that are not the server's business.
const FRONTEND_FORMS: usize = 3;

const ROOT_TAG: &str = "rootfs";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    Image(Disk),
    Directory(Share),
}

/// `is_directory` is for a path that this host cannot see.
pub fn parse_root(text: OsString, is_directory: Option<bool>) -> Result<Root, String> {
    let (path, options) = fields::split(&text)?;
    if is_directory.unwrap_or_else(|| Path::new(&path).is_dir()) {
        let forms: Vec<_> = FORMS.iter().copied().filter(|form| *form != "at=PATH").collect();
        apply_all(Share::directory(ROOT_TAG, path), &options, &forms).map(Root::Directory)
    } else {
        disk::parse(text).map(Root::Image)
    }
}

pub fn parse_directory(text: OsString) -> Result<Share, String> {
    let (first, options) = fields::split(&text)?;
    let (tag, dir) = split_tag(&first).ok_or("expected TAG=DIR")?;
    apply_all(Share::directory(tag, dir), &options, FORMS)
}

pub fn parse_socket(text: OsString) -> Result<Share, String> {
    let (first, options) = fields::split(&text)?;
    let (tag, socket) = split_tag(&first).ok_or("expected TAG=SOCKET")?;
    apply_all(Share::socket(tag, socket), &options, &FORMS[..FRONTEND_FORMS])
}

pub fn parse_pmem(text: OsString) -> Result<Pmem, String> {
    let (path, options) = fields::split(&text)?;
    options.iter().try_fold(Pmem::new(path), |pmem, option| {
        match (option.key.as_str(), option.value.as_deref()) {
            ("ro", None) => Ok(pmem.read_only(true)),
            ("format", Some("raw")) => Ok(pmem.known_raw(true)),
            _ => Err(option.mismatch(&["ro", "format=raw"])),
        }
    })
}

/// At the first `=`, so that the path may have more.
fn split_tag(text: &OsStr) -> Option<(&str, &OsStr)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    Some((
        str::from_utf8(parts.next()?).ok()?,
        OsStr::from_bytes(parts.next().filter(|path| !path.is_empty())?),
    ))
}

fn apply_all(share: Share, options: &[Field], forms: &[&str]) -> Result<Share, String> {
    options.iter().try_fold(share, |share, option| {
        let is_known = forms.iter().any(|form| form.split('=').next() == Some(&option.key));
        apply(share, option).filter(|_| is_known).ok_or_else(|| option.mismatch(forms))
    })
}

fn apply(share: Share, option: &Field) -> Option<Share> {
    Some(match (option.key.as_str(), option.value.as_deref()) {
        ("dax", None | Some("eager")) => share.dax(Dax::Eager),
        ("dax", Some("lazy")) => share.dax(Dax::Lazy),
        ("queues", Some(count)) => share.queues(count.parse().ok()?),
        ("at", Some(path)) => share.at(path),
        ("ro", None) => share.read_only(true),
        ("window", Some(size)) => share.dax_window_mib(size::parse_mib(size).ok()?),
        ("cache", Some("never")) => share.cache(ShareCache::Never),
        ("cache", Some("auto")) => share.cache(ShareCache::Auto),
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
