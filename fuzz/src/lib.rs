//! Each function makes what it can of any bytes, and panics if Turnstile misbehaves.

#![allow(clippy::unwrap_used, reason = "a failure here is a finding")]

mod driver;
mod fuse;
mod machine;
mod metadata;
mod replies;
mod session;
mod snapshot;
mod text;

use arbitrary::{Arbitrary, Unstructured};
pub use fuse::fuse;
pub use machine::{devices, network};
pub use metadata::metadata;
pub use replies::replies;
pub use session::session;
pub use snapshot::snapshot;
pub use text::text;
pub use turnstile_usernet::testing::fuzz as usernet;

/// The fuzzer's bytes. After their end it gives zeroes.
struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    fn below(&mut self, limit: u8) -> u8 {
        self.any::<u8>() % limit
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.any::<u8>()) % choices.len()]
    }

    /// Mostly small or at an edge, so that the checks behind the first one are reached too.
    fn number(&mut self) -> u64 {
        match self.below(8) {
            0..4 => self.below(16).into(),
            4 => self.any::<u16>().into(),
            5 => 1 << self.below(64),
            6 => u64::MAX >> self.below(64),
            _ => self.any(),
        }
    }

    fn word(&mut self) -> u32 {
        (self.number() & u64::from(u32::MAX)).try_into().unwrap()
    }

    /// Up to `most` little-endian numbers of 32 and 64 bits.
    fn record(&mut self, most: u8) -> Vec<u8> {
        let field = |input: &mut Self| match input.any() {
            true => input.word().to_le_bytes().to_vec(),
            false => input.number().to_le_bytes().to_vec(),
        };
        (0..self.below(most)).flat_map(|_| field(self)).collect()
    }

    fn rest(self) -> &'a [u8] {
        self.0.take_rest()
    }
}
