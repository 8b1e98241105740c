//! What to share, and how.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::Error;

/// Linux maps files into the window in pieces of this size.
pub(crate) const DAX_RANGE: u64 = 2 << 20;

pub(crate) const MAX_QUEUES: u16 = 64;

const ENCODED_NUMBERS: usize = 15;

/// How long the guest may trust what it has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    /// Not at all: every access goes to the host.
    Never,
    /// Data, until the file changes or is opened again. What the host has changed is seen at once.
    #[default]
    Auto,
    /// For a day. For a directory that only the guest changes.
    Always,
}

/// Reads `UID[:GID]` for [`Options::owner`]. A user without a group is its own group.
pub fn parse_owner(text: &str) -> Result<(u32, u32), Error> {
    let (uid, gid) = text.split_once(':').unwrap_or((text, text));
    match (uid.parse(), gid.parse()) {
        (Ok(uid), Ok(gid)) => Ok((uid, gid)),
        _ => Err(Error::Owner),
    }
}

/// One shared directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// The directory.
    pub dir: PathBuf,
    /// Whether the host refuses every change.
    pub read_only: bool,
    /// Whether the guest may map files through a shared-memory window.
    pub dax: bool,
    /// The size of that window in bytes: a multiple of 2 MiB.
    pub dax_window: u64,
    /// How long the guest may trust what it has read.
    pub cache: Cache,
    /// Whether the guest may gather writes in its page cache.
    pub writeback: bool,
    /// The number of request queues. The high-priority queue comes on top.
    pub queues: u16,
    /// Whether a busy queue is polled for a moment before its thread sleeps.
    pub poll: bool,
    /// Whether a request may carry 1 MiB, and not just 128 KiB.
    pub large_requests: bool,
    /// Whether a range is read into huge pages of the host's cache before it is mapped.
    pub dax_readahead: bool,
    /// Whether mounts that the host makes in the directory later are shared too. It must be writable.
    pub follow_mounts: bool,
    /// Names at the top of the share that the guest can mount on even if they do not exist.
    pub stand_ins: Vec<String>,
    /// The path in the share at and below which the guest's set-ID bits, device nodes and file
    /// capabilities reach the host. `*` stands for any one name, and an empty path for the whole
    /// share. The guest must be unable to change the directories above it.
    pub privileged: Option<String>,
    /// If an ordinary user runs the server: the user and group that the guest sees on those of that
    /// user's files to which it has given no owner itself.
    pub owner: (u32, u32),
    /// Whether the share is the guest's root. An ordinary user's server then shows the files of all
    /// other users as root's, and not as nobody's.
    pub guest_root: bool,
    /// Whether the guest puts an overlay on the share. It then sees one file system, in which a
    /// directory that the server may not read is empty.
    pub under_overlay: bool,
}

impl Options {
    /// Shares `dir` for reading and writing, on one queue, without DAX.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            read_only: false,
            dax: false,
            dax_window: 1 << 30,
            cache: Cache::Auto,
            writeback: false,
            queues: 1,
            poll: true,
            large_requests: true,
            dax_readahead: true,
            follow_mounts: false,
            stand_ins: Vec::new(),
            privileged: None,
            owner: (0, 0),
            guest_root: false,
            under_overlay: false,
        }
    }

    /// Finds what is wrong with the options or the directory, without starting anything.
    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_QUEUES).contains(&self.queues) {
            return Err(Error::Queues(self.queues));
        }
        if self.dax_window == 0 || !self.dax_window.is_multiple_of(DAX_RANGE) {
            return Err(Error::Window(self.dax_window));
        }
        if self.follow_mounts && self.read_only {
            return Err(Error::ReadOnlyMounts);
        }
        if self.writeback && self.cache == Cache::Never {
            return Err(Error::WritebackWithoutCache);
        }
        if self.owner.0 == u32::MAX || self.owner.1 == u32::MAX {
            return Err(Error::Owner);
        }
        rustix::fs::open(&self.dir, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map(drop)
            .map_err(|errno| Error::Directory { dir: self.dir.clone(), cause: errno.into() })
    }

    /// The form in which a child receives them: numbers that end with commas, then two lists of
    /// names, then the path, which may hold any byte.
    pub(crate) fn encode(&self) -> OsString {
        let numbers: [u64; ENCODED_NUMBERS] = [
            self.read_only.into(),
            self.dax.into(),
            self.dax_window,
            self.cache as u64,
            self.writeback.into(),
            self.queues.into(),
            self.poll.into(),
            self.large_requests.into(),
            self.dax_readahead.into(),
            self.follow_mounts.into(),
            self.owner.0.into(),
            self.owner.1.into(),
            self.guest_root.into(),
            self.under_overlay.into(),
            self.privileged.is_some().into(),
        ];
        let mut text = OsString::from(numbers.map(|number| format!("{number},")).concat());
        text.push(encode_names(self.stand_ins.iter().map(String::as_str)));
        text.push(encode_names(self.privileged.as_deref().unwrap_or_default().split('/')));
        text.push(&self.dir);
        text
    }

    pub(crate) fn decode(text: &OsStr) -> Option<Self> {
        let mut fields = text.as_bytes().splitn(ENCODED_NUMBERS + 1, |&byte| byte == b',');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<u64>().ok();
        let mut options = Self {
            read_only: number()? != 0,
            dax: number()? != 0,
            dax_window: number()?,
            cache: *[Cache::Never, Cache::Auto, Cache::Always]
                .get(usize::try_from(number()?).ok()?)?,
            writeback: number()? != 0,
            queues: number()?.try_into().ok()?,
            poll: number()? != 0,
            large_requests: number()? != 0,
            dax_readahead: number()? != 0,
            follow_mounts: number()? != 0,
            owner: (number()?.try_into().ok()?, number()?.try_into().ok()?),
            guest_root: number()? != 0,
            under_overlay: number()? != 0,
            ..Self::new("")
        };
        let is_privileged = number()? != 0;
        let mut rest = fields.next()?;
        options.stand_ins = decode_names(&mut rest)?;
        let privileged_path = decode_names(&mut rest)?.join("/");
        if is_privileged {
            options.privileged = Some(privileged_path);
        }
        options.dir = OsStr::from_bytes(rest).into();
        Some(options)
    }
}

/// Each name ends with a slash, and an empty one ends the list.
fn encode_names<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = names.filter(|name| !name.is_empty()).chain([""]);
    names.map(|name| format!("{name}/")).collect()
}

fn decode_names(text: &mut &[u8]) -> Option<Vec<String>> {
    let mut names = Vec::new();
    loop {
        let (name, rest) = text.split_at(text.iter().position(|&byte| byte == b'/')?);
        *text = &rest[1..];
        if name.is_empty() {
            return Some(names);
        }
        names.push(str::from_utf8(name).ok()?.into());
    }
}
