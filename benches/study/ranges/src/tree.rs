//! The paper's idea, on an AVL tree.

use std::cmp::Ordering;
use std::ops::Range;

use crate::Space;

const LOW: usize = 0;
const HIGH: usize = 1;

/// Each node knows the largest gap beneath it, so a search never enters a subtree in vain.
pub struct GapTree {
    root: Link,
    limit: u64,
}

type Link = Option<Box<Node>>;

struct Node {
    range: Range<u64>,
    children: [Link; 2],
    height: u8,
    /// The addresses from the lowest range of this subtree to the highest.
    span: Range<u64>,
    /// The largest gap within `span`.
    largest_gap: u64,
}

impl GapTree {
    /// All below `limit` is free.
    pub fn new(limit: u64) -> Self {
        Self { root: None, limit }
    }
}

impl Space for GapTree {
    fn name(&self) -> &'static str {
        "gap tree"
    }

    fn take(&mut self, range: Range<u64>) {
        self.root = Some(insert(self.root.take(), range));
    }

    fn allocate(&mut self, len: u64) -> Option<u64> {
        let start = match &self.root {
            Some(root) if root.span.start < len => root.find_gap(len).unwrap_or(root.span.end),
            _ => 0,
        };
        let end = start.checked_add(len).filter(|end| *end <= self.limit)?;
        self.take(start..end);
        Some(start)
    }

    fn free(&mut self, range: Range<u64>) {
        self.root = remove(self.root.take(), range.start);
    }
}

impl Node {
    fn find_gap(&self, len: u64) -> Option<u64> {
        if self.largest_gap < len {
            return None;
        }
        let within = |side: usize| self.children[side].as_ref()?.find_gap(len);
        let beside = || self.gaps().into_iter().find(|gap| gap.end - gap.start >= len);
        within(LOW).or_else(|| Some(beside()?.start)).or_else(|| within(HIGH))
    }

    /// The gaps between this node's range and each child's span.
    fn gaps(&self) -> [Range<u64>; 2] {
        let [low, high] = &self.children;
        let Range { start, end } = self.range.clone();
        [
            low.as_ref().map_or(start, |it| it.span.end)..start,
            end..high.as_ref().map_or(end, |it| it.span.start),
        ]
    }

    fn height_of(&self, side: usize) -> u8 {
        self.children[side].as_ref().map_or(0, |it| it.height)
    }

    fn summarise(&mut self) {
        let [low, high] = &self.children;
        let start = low.as_ref().map_or(self.range.start, |it| it.span.start);
        self.span = start..high.as_ref().map_or(self.range.end, |it| it.span.end);
        let beneath = self.children.iter().flatten().map(|it| it.largest_gap);
        self.largest_gap =
            beneath.chain(self.gaps().map(|it| it.end - it.start)).max().unwrap_or(0);
        self.height = 1 + self.height_of(LOW).max(self.height_of(HIGH));
    }

    /// Puts the child on `side` in its place.
    fn raise(mut self: Box<Self>, side: usize) -> Box<Self> {
        let Some(mut child) = self.children[side].take() else { return self };
        self.children[side] = child.children[1 - side].take();
        self.summarise();
        child.children[1 - side] = Some(self);
        child.summarise();
        child
    }

    /// Restores the balance after a change in one child.
    fn balanced(mut self: Box<Self>) -> Box<Self> {
        self.summarise();
        let is_heavy = |side: &usize| self.height_of(*side) > self.height_of(1 - side) + 1;
        let Some(side) = [LOW, HIGH].into_iter().find(is_heavy) else { return self };
        self.children[side] = self.children[side].take().map(|child| {
            let leans_inward = child.height_of(1 - side) > child.height_of(side);
            if leans_inward { child.raise(1 - side) } else { child }
        });
        self.raise(side)
    }

    fn lowest(&self) -> Range<u64> {
        self.children[LOW].as_ref().map_or(self.range.clone(), |it| it.lowest())
    }
}

fn insert(link: Link, range: Range<u64>) -> Box<Node> {
    let Some(mut node) = link else {
        let span = range.clone();
        return Box::new(Node { range, children: [None, None], height: 1, span, largest_gap: 0 });
    };
    let side = usize::from(range.start > node.range.start);
    node.children[side] = Some(insert(node.children[side].take(), range));
    node.balanced()
}

fn remove(link: Link, start: u64) -> Link {
    let mut node = link?;
    let (side, start) = match (start.cmp(&node.range.start), &node.children[HIGH]) {
        (Ordering::Less, _) => (LOW, start),
        (Ordering::Greater, _) => (HIGH, start),
        (Ordering::Equal, None) => return node.children[LOW].take(),
        (Ordering::Equal, Some(high)) => {
            node.range = high.lowest();
            (HIGH, node.range.start)
        }
    };
    node.children[side] = remove(node.children[side].take(), start);
    Some(node.balanced())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_shallow_as_it_grows_and_shrinks_in_order() {
        let mut tree = GapTree::new(u64::MAX);
        crate::fragment(&mut tree, 0..4095);
        assert_eq!(tree.root.as_ref().unwrap().height, 12);
        for number in 0..4000 {
            tree.free(2 * number..2 * number + 1);
        }
        assert!(tree.root.unwrap().height <= 8);
    }
}
