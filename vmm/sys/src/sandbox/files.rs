//! Restricts the paths that a thread can use, with Landlock.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError,
};

/// An older kernel enforces the part of this ABI that it knows. The next ABI scopes signals, which
/// on some kernels keeps the threads of one process from signalling each other.
const NEWEST: ABI = ABI::V5;

/// What may be done at a path, and beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Files and directories may be read.
    Read,
    /// Programs may also be run.
    Run,
    /// Files and devices that exist may be read and written.
    Use,
    /// Names may be removed, and nothing else.
    Remove,
}

#[derive(Debug)]
pub(super) struct Files {
    ruleset: Option<OwnedFd>,
    /// A rule is tied to an inode, and /proc would make a new one for a path that nobody holds.
    _paths: Vec<PathFd>,
}

impl Files {
    pub(super) fn allow(paths: &[(PathBuf, Access)]) -> io::Result<Self> {
        let open =
            |(path, access): &(PathBuf, Access)| Some((PathFd::new(path).ok()?, access.rights()));
        let opened: Vec<_> = paths.iter().filter_map(open).collect();
        let create = || {
            let mut ruleset = Ruleset::default()
                .handle_access(AccessFs::from_all(NEWEST))?
                .handle_access(AccessNet::from_all(NEWEST))?
                .create()?;
            for (path, rights) in &opened {
                ruleset = ruleset.add_rule(PathBeneath::new(path, *rights))?;
            }
            Ok::<_, RulesetError>(ruleset.into())
        };
        let ruleset = create().map_err(io::Error::other)?;
        Ok(Self { ruleset, _paths: opened.into_iter().map(|(path, _)| path).collect() })
    }

    pub(super) fn is_enforced(&self) -> bool {
        self.ruleset.is_some()
    }

    pub(super) fn enforce(&self) -> io::Result<()> {
        let Some(ruleset) = &self.ruleset else { return Ok(()) };
        // SAFETY: the call takes no pointer.
        match unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Access {
    fn rights(self) -> BitFlags<AccessFs> {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        match self {
            Self::Read => read,
            Self::Run => read | AccessFs::Execute,
            Self::Use => read | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev,
            Self::Remove => AccessFs::RemoveFile.into(),
        }
    }
}
