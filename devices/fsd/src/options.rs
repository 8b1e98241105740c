//! What to share, and how.

use std::ffi::OsString;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::Error;

/// Linux maps files into the window in pieces of this size.
const DAX_RANGE: u64 = 2 << 20;

const MAX_QUEUES: u16 = 64;

/// How long the guest may trust what it has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    /// Not at all: every access goes to the host.
    Never,
    /// Data, until the file changes or is opened again. What the host has changed is seen at once.
    #[default]
    Auto,
    /// Names and attributes for a second, and data as with `auto`.
    Timed,
    /// For a day, which suits a directory that only the guest changes.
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

/// The settings of one shared directory.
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
    /// Whether mounts that the host makes in the directory later are shared too. The share must
    /// then be writable.
    pub follow_mounts: bool,
    /// The one name in the directory that the guest can reach, if it is not to have them all.
    #[serde(default)]
    pub only_file: Option<OsString>,
    /// Paths in the share that the guest can mount on even if they do not exist.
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
    /// Whether the guest puts an overlay on the share. The guest then sees one file system, in
    /// which a directory that the server may not read is empty.
    pub under_overlay: bool,
    /// Whether the guest can ask for a file's time of birth. A file server that runs in the guest
    /// needs that to know its files again after a restore.
    #[serde(default)]
    pub birth_times: bool,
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
            only_file: None,
            stand_ins: Vec::new(),
            privileged: None,
            owner: (0, 0),
            guest_root: false,
            under_overlay: false,
            birth_times: false,
        }
    }

    /// Finds what is wrong with the options or the directory, without starting anything.
    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_QUEUES).contains(&self.queues) {
            return Err(Error::Queues { requested: self.queues, max: MAX_QUEUES });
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
}
