//! The owners of the symbolic links, FIFOs and sockets in an ordinary user's share.
//!
//! Such a file can have no record, so its directory has one for them all: a list of 32-bit
//! little-endian numbers, with a user, a group, a count and that many inode numbers for each owner.
//! About a thousand fit in the one block that ext4 gives a file's xattrs.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Mutex;

use rustix::fs::Statx;
use rustix::io::Result;
use turnstile_sys::lock;

use super::host::Owner;
use super::records::{LINK_OWNERS, Records};

type Table = BTreeMap<Owner, Vec<u32>>;

#[derive(Default)]
pub(super) struct LinkOwners {
    /// Held from reading a table until it is written back.
    editing: Mutex<()>,
}

impl LinkOwners {
    pub fn get(&self, records: &Records, dir: impl AsFd, link: &Statx) -> Option<Owner> {
        let (owner, _) =
            load(records, dir).into_iter().find(|(_, links)| links.contains(&key(link)))?;
        Some(owner)
    }

    pub fn set(
        &self,
        records: &Records,
        dir: impl AsFd,
        link: &Statx,
        owner: Option<Owner>,
    ) -> Result<()> {
        let _editing = lock(&self.editing);
        let old = load(records, &dir);
        let mut new = old.clone();
        for links in new.values_mut() {
            links.retain(|other| *other != key(link));
        }
        if let Some(owner) = owner {
            new.entry(owner).or_default().push(key(link));
        }
        new.retain(|_, links| !links.is_empty());
        if new == old {
            Ok(())
        } else if new.is_empty() {
            records.remove(dir, LINK_OWNERS)
        } else {
            records.store(dir, LINK_OWNERS, &encode(&new))
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "it need only be unique in one directory")]
fn key(link: &Statx) -> u32 {
    link.stx_ino as u32
}

fn load(records: &Records, dir: impl AsFd) -> Table {
    let bytes = records.load(dir, LINK_OWNERS).unwrap_or_default();
    let mut numbers = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    let mut table = Table::new();
    while let (Some(uid), Some(gid), Some(count)) = (numbers.next(), numbers.next(), numbers.next())
    {
        table.insert(Owner { uid, gid }, numbers.by_ref().take(count as usize).collect());
    }
    table
}

fn encode(table: &Table) -> Vec<u8> {
    let mut numbers = Vec::new();
    for (owner, links) in table {
        numbers.extend([owner.uid, owner.gid, links.len().try_into().unwrap_or(u32::MAX)]);
        numbers.extend(links);
    }
    numbers.into_iter().flat_map(u32::to_le_bytes).collect()
}
