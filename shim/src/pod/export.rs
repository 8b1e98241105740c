//! A container's root or volume: a tree of the host's that the guest has mounted.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::client::GuestClient;
use super::directory::Entry;
use crate::guest::protocol::{PodRequest, WritableMount};
use crate::mount_flags::{Restrictions, TreeRestrictions};

/// Dropping the export unmounts the tree in the guest, and then on the host.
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
        client.request(&PodRequest::Mount { path: export.path().into(), restrictions })?;
        Ok(export)
    }

    /// Where the tree is in the guest.
    pub fn path(&self) -> &Path {
        self.entry.path()
    }

    /// The restrictions of the topmost mount.
    pub fn restrictions(&self) -> Restrictions {
        self.restrictions.top
    }

    /// The writable mounts in the tree, for a container that has it at `destination`.
    pub fn writable_mounts(&self, destination: &str) -> Vec<WritableMount> {
        let mut mounts = Vec::new();
        if !self.restrictions.top.is_read_only() {
            mounts.push(WritableMount {
                destination: destination.into(),
                source: self.path().into(),
            });
        }
        for (path, restrictions) in &self.restrictions.below {
            if !restrictions.is_read_only() {
                let destination = Path::new(destination).join(path).display().to_string();
                mounts.push(WritableMount { destination, source: self.path().join(path) });
            }
        }
        mounts
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // The client logs a failure, and the host's own unmount takes the tree away in any case.
        let _ = self.client.request(&PodRequest::Unmount(self.path().into()));
    }
}
