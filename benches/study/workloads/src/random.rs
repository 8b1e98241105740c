//! The same numbers on every stack.

use std::hash::{DefaultHasher, Hasher};

pub struct Random(DefaultHasher);

impl Random {
    pub fn new(seed: usize) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write_usize(seed);
        Self(hasher)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.write_u8(0);
        usize::try_from(self.0.finish()).unwrap_or(0) % limit
    }
}
