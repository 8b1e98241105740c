//! Finds the lowest free space among ranges, as `mmap` must.
//!
//! Fu, Dong and Hwang replaced gVisor's [`Linear`] search by a [`GapTree`]. [`Allocator`] is
//! rust-vmm's, for comparison.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod allocator;
mod linear;
mod tree;

use std::ops::Range;

pub use allocator::Allocator;
pub use linear::Linear;
pub use tree::GapTree;

/// The addresses from 0 to a limit, of which some ranges are taken. Ranges never merge.
pub trait Space {
    /// The name of the search in reports.
    fn name(&self) -> &'static str;

    /// Takes `range`, which must be free and not empty.
    fn take(&mut self, range: Range<u64>);

    /// Takes the lowest `len` free addresses, and returns the first. `len` must not be 0.
    fn allocate(&mut self, len: u64) -> Option<u64>;

    /// Gives back a range that was taken.
    fn free(&mut self, range: Range<u64>);
}

/// One empty space of each kind.
pub fn all(limit: u64) -> [Box<dyn Space>; 3] {
    [Box::new(Linear::new(limit)), Box::new(GapTree::new(limit)), Box::new(Allocator::new(limit))]
}

/// Takes the ranges with these numbers, with a gap after each that is too small for [`search`].
pub fn fragment(space: &mut dyn Space, numbers: Range<u64>) {
    for number in numbers {
        space.take(2 * number..2 * number + 1);
    }
}

/// Allocates beyond all that [`fragment`] has taken, and frees that again.
pub fn search(space: &mut dyn Space) -> Option<u64> {
    space.allocate(2).inspect(|&start| space.free(start..start + 2))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn all_find_the_same_places(steps in vec((1..24_u64, any::<Option<usize>>()), 0..200)) {
            let mut spaces = all(400);
            let mut taken = Vec::<Range<u64>>::new();
            for (len, victim) in steps {
                let [first, others @ ..] = spaces.each_mut().map(|it| it.allocate(len));
                prop_assert_eq!(others, [first; 2]);
                if let Some(start) = first {
                    let is_apart = |it: &Range<u64>| it.end <= start || start + len <= it.start;
                    prop_assert!(start + len <= 400 && taken.iter().all(is_apart));
                    taken.push(start..start + len);
                }
                if let Some(index) = victim.and_then(|it| it.checked_rem(taken.len())) {
                    let range = taken.swap_remove(index);
                    for it in &mut spaces { it.free(range.clone()); }
                }
            }
        }
    }

    #[test]
    fn a_search_passes_every_fragment() {
        for mut space in all(u64::MAX / 2) {
            fragment(&mut *space, 0..1000);
            assert_eq!([(); 2].map(|()| search(&mut *space)), [Some(1999); 2], "{}", space.name());
        }
    }
}
