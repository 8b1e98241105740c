//! An array of words that any thread reads without a lock, and that takes memory only where it is used.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::place::at_most;

const CHUNK_WORDS: u64 = 4096;

/// Every word starts as 0.
pub(super) struct Table {
    chunks: Box<[OnceLock<Box<[AtomicU64]>>]>,
}

impl Table {
    pub(super) fn new(words: u64) -> Self {
        Self { chunks: (0..words.div_ceil(CHUNK_WORDS)).map(|_| OnceLock::new()).collect() }
    }

    /// A word past the end is 0.
    #[inline]
    pub(super) fn get(&self, index: u64) -> u64 {
        let (chunk, word) = split(index);
        match self.chunks.get(chunk).and_then(OnceLock::get) {
            Some(words) => words[word].load(Ordering::Acquire),
            None => 0,
        }
    }

    pub(super) fn set(&self, index: u64, value: u64) {
        self.word(index).store(value, Ordering::Release);
    }

    pub(super) fn set_bits(&self, index: u64, bits: u64) {
        self.word(index).fetch_or(bits, Ordering::Release);
    }

    fn word(&self, index: u64) -> &AtomicU64 {
        let (chunk, word) = split(index);
        let new_chunk = || (0..CHUNK_WORDS).map(|_| AtomicU64::new(0)).collect();
        &self.chunks[chunk].get_or_init(new_chunk)[word]
    }
}

#[inline]
fn split(index: u64) -> (usize, usize) {
    (at_most(index / CHUNK_WORDS, usize::MAX), at_most(index % CHUNK_WORDS, usize::MAX))
}
