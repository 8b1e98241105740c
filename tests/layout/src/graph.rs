//! Directed graphs of names.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Graph {
    /// For each node, its successors with an example of why each edge exists.
    edges: BTreeMap<String, BTreeMap<String, String>>,
}

impl Graph {
    pub fn add_edge(&mut self, from: &str, to: &str, reason: &str) {
        self.edges.entry(from.into()).or_default().entry(to.into()).or_insert(reason.into());
    }

    /// The nodes at the end of a path of one or more edges from `start`.
    pub fn reachable_from(&self, start: &str) -> BTreeSet<&str> {
        let mut reached = BTreeSet::new();
        let mut pending = vec![start];
        while let Some(node) = pending.pop() {
            for next in self.edges.get(node).into_iter().flat_map(BTreeMap::keys) {
                if reached.insert(next.as_str()) {
                    pending.push(next);
                }
            }
        }
        reached
    }

    /// Describes each edge that is part of a cycle.
    pub fn edges_in_cycles(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (from, successors) in &self.edges {
            for (to, reason) in successors {
                if self.reachable_from(to).contains(from.as_str()) {
                    found.push(format!("{from} -> {to} ({reason})"));
                }
            }
        }
        found
    }
}
