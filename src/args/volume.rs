//! The value of `--volume`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use turnstile::Share;

const FORM: &str = "expected HOST:GUEST[:ro], where GUEST is an absolute path";

/// Docker's options for SELinux and for macOS, which scripts carry along and which mean nothing here.
const IGNORED_OPTIONS: [&str; 5] = ["z", "Z", "cached", "delegated", "consistent"];

/// A file or a directory of the host's, and its place in the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// An absolute path without links.
    pub host: PathBuf,
    pub guest: String,
    pub is_file: bool,
    read_only: bool,
}

/// The value is split from its end, so that the host's path may have colons.
pub fn parse(text: OsString) -> Result<Volume, String> {
    let (mut host, mut guest) = split_last(&text).ok_or(FORM)?;
    let mut read_only = false;
    if !guest.starts_with('/') {
        let options = guest;
        (host, guest) = split_last(host).filter(|(_, guest)| guest.starts_with('/')).ok_or(FORM)?;
        for option in options.split(',') {
            match option {
                "ro" | "rw" => read_only |= option == "ro",
                _ if IGNORED_OPTIONS.contains(&option) => {}
                _ => {
                    return Err(format!(
                        "`{option}` is not `ro` or `rw`; --share has more options"
                    ));
                }
            }
        }
    }
    if Path::new(guest).parent().is_none() || guest.split('/').any(|name| name == "..") {
        return Err(format!("{guest} is not a path below / without `..`"));
    }

    let shown = host.display();
    let host = Path::new(host).canonicalize().map_err(|error| format!("{shown}: {error}"))?;
    if !host.is_dir() && !host.is_file() {
        return Err(format!(
            "{shown} is neither a file nor a directory, so it cannot reach a guest"
        ));
    }
    Ok(Volume { is_file: host.is_file(), host, guest: guest.into(), read_only })
}

fn split_last(text: &OsStr) -> Option<(&OsStr, &str)> {
    let colon =
        text.as_bytes().iter().rposition(|byte| *byte == b':').filter(|index| *index > 0)?;
    let (before, after) = text.as_bytes().split_at(colon);
    Some((OsStr::from_bytes(before), str::from_utf8(&after[1..]).ok()?))
}

impl Volume {
    /// The share of the volume with this index.
    pub fn to_share(&self, index: usize) -> Share {
        let tag = format!("volume{index}");
        let share = if self.is_file {
            Share::file(tag, &self.host)
        } else {
            Share::directory(tag, &self.host)
        };
        share.at(&self.guest).read_only(self.read_only)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_path_may_be_relative_a_link_or_have_colons() {
        let here = std::env::current_dir().unwrap().canonicalize().unwrap();
        let share = |text: String| parse(text.into()).unwrap().to_share(0);
        assert_eq!(share(".:/src".into()), Share::directory("volume0", &here).at("/src"));

        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("a:b");
        std::os::unix::fs::symlink(here.join("Cargo.toml"), &link).unwrap();
        let file = Share::file("volume0", here.join("Cargo.toml")).at("/c").read_only(true);
        assert_eq!(share(format!("{}:/c:Z,ro", link.display())), file);
    }

    #[test]
    fn what_is_wrong_is_named() {
        let error = |text: &str| parse(text.into()).unwrap_err();
        assert_eq!(["/data", ".:src", ":/src", ".:src:ro"].map(error), [FORM; 4]);
        assert!(error("gone:/src").starts_with("gone: No such file"));
        assert!(error(".:/src:dax").starts_with("`dax` is not"));
        assert!(error(".:/").contains("not a path below /"));
        assert!(error("/dev/null:/null").contains("neither a file nor a directory"));
    }
}
