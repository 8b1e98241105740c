//! A container's root or volume: a tree of the host's that the guest has mounted.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::client::GuestClient;
use super::directory::Entry;
use crate::guest::PodRequest;
use crate::mount_flags::{Restrictions, TreeRestrictions};
use crate::spec::Bind;

/// Dropping it unmounts the tree in the guest, and then on the host.
pub struct Export {
    client: Arc<GuestClient>,
    entry: Entry,
    restrictions: TreeRestrictions,
}

impl Export {
    pub fn new(
        client: &Arc<GuestClient>,
        entry: Entry,
        restrictions: TreeRestrictions,
    ) -> Result<Self> {
        let export = Self { client: Arc::clone(client), entry, restrictions: restrictions.clone() };
        client.order(&PodRequest::Mount { path: export.path().into(), restrictions })?;
        Ok(export)
    }

    /// Where it is in the guest.
    pub fn path(&self) -> &Path {
        self.entry.path()
    }

    /// Those of its topmost mount.
    pub fn restrictions(&self) -> Restrictions {
        self.restrictions.top
    }

    /// Each writable mount in it: where a container that has the tree at `destination` finds that
    /// mount, and where the guest does.
    pub fn writable_mounts(&self, destination: &str) -> Vec<(String, PathBuf)> {
        let mut mounts = Vec::new();
        if !self.restrictions.top.is_read_only() {
            mounts.push((destination.into(), self.path().into()));
        }
        for (path, restrictions) in &self.restrictions.below {
            if !restrictions.is_read_only() {
                let name = Path::new(destination).join(path).display().to_string();
                mounts.push((name, self.path().join(path)));
            }
        }
        mounts
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Err(error) = self.client.order(&PodRequest::Unmount(self.path().into())) {
            log::debug!("the guest did not unmount {}: {error:#}", self.path().display());
        }
    }
}

/// What a bind mount of this source would inherit on the host.
pub fn restrictions_of(bind: &Bind) -> io::Result<TreeRestrictions> {
    let top = Restrictions::of_mount(&bind.source)?;
    let mut below = Vec::new();
    if bind.is_recursive && bind.source.is_dir() {
        let source = bind.source.canonicalize()?;
        for point in mount_points()? {
            let Ok(path) = point.strip_prefix(&source) else { continue };
            // A mount that is covered, or that root cannot look at, is out of a container's reach.
            if point != source
                && let Ok(restrictions) = Restrictions::of_mount(&point)
            {
                below.push((path.to_owned(), restrictions));
            }
        }
    }
    Ok(TreeRestrictions { top, below })
}

/// The host's, but for autofs's triggers, which a look would set off.
fn mount_points() -> io::Result<BTreeSet<PathBuf>> {
    // SAFETY: both arguments are C strings.
    let table = unsafe { libc::setmntent(c"/proc/self/mounts".as_ptr(), c"re".as_ptr()) };
    if table.is_null() {
        return Err(io::Error::last_os_error());
    }
    let mut points = BTreeSet::new();
    let mut entry = MaybeUninit::uninit();
    // Room for a source and a target of the greatest length, with every byte escaped.
    const LINE_LEN: u16 = 40 << 10;
    let mut line = vec![0; LINE_LEN.into()];
    // SAFETY: the table is open until `endmntent`, and `line` is as long as the call is told. An
    // entry's strings are in `line`, and are copied before the next call.
    unsafe {
        while let Some(mount) =
            libc::getmntent_r(table, entry.as_mut_ptr(), line.as_mut_ptr(), LINE_LEN.into())
                .as_ref()
        {
            if CStr::from_ptr(mount.mnt_type) != c"autofs" {
                points.insert(OsStr::from_bytes(CStr::from_ptr(mount.mnt_dir).to_bytes()).into());
            }
        }
        libc::endmntent(table);
    }
    Ok(points)
}
