//! Reads enough of iptables-legacy's IPv4 `nat` table to know Docker's rules from others.

use std::io;
use std::ops::Range;

use turnstile_netlink::field;

use super::docker::{Rule, Target, c_string};

// Offsets in `ipt_entry`.
const SOURCE_OFFSET: usize = 0;
const DESTINATION_OFFSET: usize = 4;
/// How far behind each address its mask is.
const MASK_DISTANCE: usize = 8;
const INVFLAGS_OFFSET: usize = 83;
const TARGET_OFFSET_OFFSET: usize = 88;
const NEXT_OFFSET_OFFSET: usize = 90;
// Offsets in `xt_entry_target`.
const NAME_OFFSET: usize = 2;
const REVISION_OFFSET: usize = 31;
const DATA_OFFSET: usize = 32;

/// The target of the entry that names a user's chain, and of the one that ends the table.
const CHAIN_HEAD: &str = "ERROR";

struct Entry<'a> {
    /// Where the entry is in the table.
    place: Range<usize>,
    source: Option<[u8; 4]>,
    destination: Option<[u8; 4]>,
    target: String,
    revision: u8,
    data: &'a [u8],
}

/// Whether each rule at `place`, in the built-in `chain`, leads only to Docker's rules for its DNS
/// server.
pub(super) fn are_for_resolver(table: &[u8], chain: &str, place: Range<usize>) -> io::Result<bool> {
    let entries = parse(table)?;
    for entry in entries.iter().filter(|entry| place.contains(&entry.place.start)) {
        let Some(head) = entries.iter().position(|head| entry.jumps_past(head)) else {
            return Ok(false);
        };
        let name = c_string(entries[head].data);
        let mut rules: Vec<_> =
            entries[head + 1..].iter().take_while(|rule| rule.target != CHAIN_HEAD).collect();
        // A user's chain ends with a RETURN that is no rule.
        rules.pop();
        let are_dockers = rules.iter().all(|rule| {
            let target = Target::of_xtables(&rule.target, rule.revision.into(), rule.data);
            rule.with_target(target).is_for_resolver("nat", &name)
        });
        if !are_dockers || !entry.with_target(Target::Jump(name)).is_for_resolver("nat", chain) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Entry<'_> {
    /// A jump is a target without a name, whose verdict is the offset of a chain's first rule.
    fn jumps_past(&self, head: &Self) -> bool {
        let verdict = field(self.data, 0).map(u32::from_ne_bytes);
        self.target.is_empty()
            && head.target == CHAIN_HEAD
            && verdict.is_ok_and(|offset| offset as usize == head.place.end)
    }

    fn with_target(&self, target: Target) -> Rule {
        Rule { source: self.source, destination: self.destination, target }
    }
}

fn parse(table: &[u8]) -> io::Result<Vec<Entry<'_>>> {
    let mut entries = Vec::new();
    let mut start = 0;
    while start < table.len() {
        let entry = &table[start..];
        let target_offset = u16::from_ne_bytes(field(entry, TARGET_OFFSET_OFFSET)?).into();
        let len = u16::from_ne_bytes(field(entry, NEXT_OFFSET_OFFSET)?).into();
        let target = entry.get(target_offset..len).ok_or(io::ErrorKind::InvalidData)?;
        let [revision] = field(target, REVISION_OFFSET)?;
        entries.push(Entry {
            place: start..start + len,
            source: sole_address(entry, SOURCE_OFFSET)?,
            destination: sole_address(entry, DESTINATION_OFFSET)?,
            target: c_string(&target[NAME_OFFSET..REVISION_OFFSET]),
            revision,
            data: &target[DATA_OFFSET..],
        });
        start += len;
    }
    Ok(entries)
}

fn sole_address(entry: &[u8], offset: usize) -> io::Result<Option<[u8; 4]>> {
    if field(entry, offset + MASK_DISTANCE)? != [0xff; 4] || field(entry, INVFLAGS_OFFSET)? != [0] {
        return Ok(None);
    }
    field(entry, offset).map(Some)
}
