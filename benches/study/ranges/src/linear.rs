//! The search that gVisor had.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Space;

/// A B-tree of ranges, whose gaps are tried one after the other.
pub struct Linear {
    ends: BTreeMap<u64, u64>,
    limit: u64,
}

impl Linear {
    /// All below `limit` is free.
    pub fn new(limit: u64) -> Self {
        Self { ends: BTreeMap::new(), limit }
    }
}

impl Space for Linear {
    fn name(&self) -> &'static str {
        "linear search"
    }

    fn take(&mut self, range: Range<u64>) {
        self.ends.insert(range.start, range.end);
    }

    fn allocate(&mut self, len: u64) -> Option<u64> {
        let mut free_from = 0;
        for (start, end) in &self.ends {
            if start - free_from >= len {
                break;
            }
            free_from = *end;
        }
        let end = free_from.checked_add(len).filter(|end| *end <= self.limit)?;
        self.take(free_from..end);
        Some(free_from)
    }

    fn free(&mut self, range: Range<u64>) {
        self.ends.remove(&range.start);
    }
}
