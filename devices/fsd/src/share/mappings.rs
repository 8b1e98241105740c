//! Which files lie where in the DAX window. The guest never asks for a mapping twice, so a restore
//! has to make each again.

use std::collections::BTreeMap;

use crate::state::Mapping;

/// Each mapping with its node, by its offset in the window. No two overlap.
#[derive(Default)]
pub(super) struct Mappings(BTreeMap<u64, (u64, Mapping)>);

impl Mappings {
    /// The window must have accepted `mapping`, so that none of its ends overflows.
    pub fn insert(&mut self, node: u64, mapping: Mapping) {
        self.remove(mapping.window_offset, mapping.len);
        self.0.insert(mapping.window_offset, (node, mapping));
    }

    pub fn remove(&mut self, start: u64, len: u64) {
        let end = start.saturating_add(len);
        self.split_at(start);
        self.split_at(end);
        while let Some((&offset, _)) = self.0.range(start..end).next() {
            self.0.remove(&offset);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// All mappings with their nodes. Those that continue each other come as one.
    pub fn joined(&self) -> Vec<(u64, Mapping)> {
        let mut joined: Vec<(u64, Mapping)> = Vec::new();
        for &(node, next) in self.0.values() {
            if let Some((last_node, last)) = joined.last_mut()
                && *last_node == node
                && last.is_writable == next.is_writable
                && last.window_offset + last.len == next.window_offset
                && last.file_offset + last.len == next.file_offset
            {
                last.len += next.len;
            } else {
                joined.push((node, next));
            }
        }
        joined
    }

    fn split_at(&mut self, offset: u64) {
        let Some((_, (node, front))) = self.0.range_mut(..offset).next_back() else { return };
        let front_len = offset - front.window_offset;
        if front_len < front.len {
            let back = Mapping {
                window_offset: offset,
                file_offset: front.file_offset + front_len,
                len: front.len - front_len,
                is_writable: front.is_writable,
            };
            let node = *node;
            front.len = front_len;
            self.0.insert(offset, (node, back));
        }
    }
}
