//! The owners that the guest sees, where they are not those on the host.

use rustix::fs::Statx;

use super::Share;
use super::host::{self, Owner};
use super::link_owners::LinkOwners;
use super::nodes::Inode;
use super::records::{self, Record, Records};
use crate::Options;

/// The owners of a server that an ordinary user runs. Every file that it makes is that user's on
/// the host, so the owner that the guest sees is kept in a record.
pub(super) struct OwnerMap {
    /// The user, as this process knows them.
    pub user: Owner,
    /// How the user's files appear if they have no record.
    pub unrecorded: Owner,
    /// How all other users' files appear. A user namespace cannot tell those users apart.
    others: Owner,
    links: LinkOwners,
}

impl OwnerMap {
    pub fn new(options: &Options) -> Self {
        let (uid, gid) = options.owner;
        Self {
            user: Owner::of_this_process(),
            unrecorded: Owner { uid, gid },
            // A system's files are root's, and its set-user-ID programs work only then.
            others: if options.guest_root { Owner::ROOT } else { Owner::NOBODY },
            links: LinkOwners::default(),
        }
    }

    fn without_record(&self, stat: &Statx) -> Owner {
        let Self { user, unrecorded, others, .. } = self;
        Owner {
            uid: if stat.stx_uid == user.uid { unrecorded.uid } else { others.uid },
            gid: if stat.stx_gid == user.gid { unrecorded.gid } else { others.gid },
        }
    }

    /// Root's links take no room in their directory's table, unless they would seem another's.
    pub fn set_link_owner(
        &self,
        records: &Records,
        dir: &Inode,
        link: &Statx,
        owner: Owner,
    ) -> rustix::io::Result<()> {
        let is_plain = owner == Owner::ROOT && self.without_record(link) == owner;
        self.links.set(records, dir, link, if is_plain { None } else { Some(owner) })
    }
}

impl Share {
    /// Whether the server may change the file as its owner could.
    pub(super) fn acts_as_owner(&self, stat: &Statx) -> bool {
        self.owner_map.as_ref().is_none_or(|map| map.user.uid == stat.stx_uid)
    }

    /// The owner that the guest sees.
    pub(super) fn owner(&self, inode: &Inode, stat: &Statx, record: &Record) -> Owner {
        let Some(map) = &self.owner_map else { return record.owner.unwrap_or(Owner::of(stat)) };
        let recorded = if records::fits(inode.kind) || !self.acts_as_owner(stat) {
            record.owner
        } else {
            let dir = self.nodes().parent(inode.id);
            dir.ok().and_then(|dir| map.links.get(&self.records, dir, stat))
        };
        recorded.unwrap_or_else(|| map.without_record(stat))
    }

    /// Takes a link's recorded owner along when it gains a name in `to`, or loses one in `from`.
    ///
    /// The names have changed already, so a failure here cannot fail the request. The link then
    /// has the owner of a file without a record.
    pub(super) fn move_link_owner(&self, link: &Statx, from: &Inode, to: Option<&Inode>) {
        let Some(map) = &self.owner_map else { return };
        if records::fits(host::kind(link)) || to.is_some_and(|to| to.id == from.id) {
            return;
        }
        // The names have changed already, so neither failure can fail the request.
        if let Some(to) = to {
            let owner = map.links.get(&self.records, from, link);
            let _ = map.links.set(&self.records, to, link, owner);
        }
        if link.stx_nlink == 1 {
            let _ = map.links.set(&self.records, from, link, None);
        }
    }
}
