//! A set of pages that any thread can add to.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// The size of a page in a [`PageSet`].
pub const PAGE_SIZE: usize = 4096;

const WORD_BITS: usize = u64::BITS as usize;

/// A bitmap of page numbers. Numbers beyond its capacity are ignored.
#[derive(Debug)]
pub struct PageSet(Box<[AtomicU64]>);

impl PageSet {
    /// An empty set with room for `pages`. It takes memory only where it is written.
    pub fn new(pages: usize) -> Self {
        // SAFETY: zeroes are a valid `AtomicU64`.
        Self(unsafe { Box::new_zeroed_slice(pages.div_ceil(WORD_BITS)).assume_init() })
    }

    /// Adds `pages`.
    pub fn insert(&self, pages: Range<usize>) {
        for (word, mask) in self.masks(pages) {
            // A load is cheaper than a locked store, and a busy buffer is marked again and again.
            if word.load(Ordering::Relaxed) & mask != mask {
                word.fetch_or(mask, Ordering::Relaxed);
            }
        }
    }

    /// Adds the pages of a bitmap whose bit 0 is page `first`, a multiple of 64.
    pub fn insert_bitmap(&self, first: usize, bitmap: &[u64]) {
        for (word, &bits) in self.0.iter().skip(first / WORD_BITS).zip(bitmap) {
            if bits != 0 {
                word.fetch_or(bits, Ordering::Relaxed);
            }
        }
    }

    /// Takes `pages` out.
    pub fn remove(&self, pages: Range<usize>) {
        for (word, mask) in self.masks(pages) {
            if word.load(Ordering::Relaxed) & mask != 0 {
                word.fetch_and(!mask, Ordering::Relaxed);
            }
        }
    }

    /// Whether any of `pages` is in the set.
    pub fn intersects(&self, pages: Range<usize>) -> bool {
        self.masks(pages).any(|(word, mask)| word.load(Ordering::Relaxed) & mask != 0)
    }

    /// Whether `page` is in the set.
    pub fn contains(&self, page: usize) -> bool {
        self.intersects(page..page + 1)
    }

    /// The pages in ascending order, with adjacent ones joined.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        for (index, word) in self.0.iter().enumerate() {
            let mut bits = word.load(Ordering::Relaxed);
            while bits != 0 {
                let start = bits.trailing_zeros() as usize;
                let end = start + (bits >> start).trailing_ones() as usize;
                append_run(&mut runs, index * WORD_BITS + start..index * WORD_BITS + end);
                bits &= !mask(start..end);
            }
        }
        runs
    }

    /// Each word that holds any of `pages`, with their bits.
    fn masks(&self, pages: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let end = pages.end.min(self.0.len() * WORD_BITS);
        let words =
            if pages.start < end { pages.start / WORD_BITS..end.div_ceil(WORD_BITS) } else { 0..0 };
        words.map(move |index| {
            let first = index * WORD_BITS;
            (&self.0[index], mask(pages.start.saturating_sub(first)..WORD_BITS.min(end - first)))
        })
    }
}

/// Appends `run` to ascending `runs`, as part of the last one if the two touch or overlap.
pub fn append_run(runs: &mut Vec<Range<usize>>, run: Range<usize>) {
    match runs.last_mut() {
        Some(last) if last.end >= run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

/// `bits` must not be empty.
fn mask(bits: Range<usize>) -> u64 {
    u64::MAX >> (WORD_BITS - bits.len()) << bits.start
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_joined_across_words_and_cut_at_the_capacity() {
        let set = PageSet::new(256);
        for pages in [0..1, 60..200, 7..7, 250..1000, 5000..6000] {
            set.insert(pages);
        }
        set.remove(127..129);
        set.insert_bitmap(192, &[0b11 << 8]);
        assert_eq!(set.runs(), [0..1, 60..127, 129..202, 250..256]);
        assert!(set.intersects(1..61) && !set.intersects(1..60) && !set.contains(256));
    }
}
