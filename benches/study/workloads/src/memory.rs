//! The latency and the bandwidth of memory, and the cost of its first use.

use std::hint::black_box;
use std::time::Instant;

use crate::Result;
use crate::output::{self, nanoseconds_since};
use crate::random::Random;
use crate::sys::{Buffer, PAGE};

const WORD: usize = size_of::<usize>();
const LINE_WORDS: usize = 8;
const KINDS: [(&str, bool); 2] = [("", false), (" with huge pages", true)];

pub fn touch(pages: usize) -> Result {
    // A guest's kernel hands out first what it has used before.
    const USED_BYTES: usize = 32 << 20;
    let mut buffer = Buffer::new(USED_BYTES + pages * PAGE, false)?;
    let (used, fresh) = buffer.words().split_at_mut(USED_BYTES / WORD);
    let touch = |words: &mut [usize]| {
        for word in black_box(words).iter_mut().step_by(PAGE / WORD) {
            *word = 1;
        }
    };
    touch(used);
    output::watched(|| touch(&mut fresh[..pages * PAGE / WORD]))
}

/// Times random accesses in working sets from 64 KiB to `largest` bytes.
pub fn latency(largest: usize, accesses: usize) -> Result {
    for (kind, wants_huge_pages) in KINDS {
        for bytes in (16..=largest.ilog2()).map(|power| 1 << power) {
            let mut buffer = Buffer::new(bytes, wants_huge_pages)?;
            let cycle = link_at_random(&mut buffer.words()[..bytes / WORD]);
            follow(cycle, cycle.len() / LINE_WORDS);
            let start = Instant::now();
            follow(cycle, accesses);
            let time = nanoseconds_since(start) / accesses as f64;
            output::point(format_args!("latency{kind}, ns"), bytes >> 10, time);
        }
    }
    Ok(())
}

/// Makes the accesses of [`latency`], for the probes to watch.
pub fn chase(bytes: usize, accesses: usize) -> Result {
    let mut buffer = Buffer::new(bytes, false)?;
    let cycle = link_at_random(&mut buffer.words()[..bytes / WORD]);
    output::watched(|| follow(cycle, accesses))
}

pub fn copy(bytes: usize, times: usize) -> Result {
    for (kind, wants_huge_pages) in KINDS {
        let mut buffer = Buffer::new(2 * bytes, wants_huge_pages)?;
        let words = &mut buffer.words()[..2 * (bytes / WORD)];
        words.fill(1);
        let (from, to) = words.split_at_mut(bytes / WORD);
        let start = Instant::now();
        for _ in 0..times {
            black_box(&mut *to).copy_from_slice(from);
        }
        let megabytes = (bytes * times) as f64 / 1e6;
        output::figure(format_args!("copy{kind}, MB/s"), megabytes / start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// Has each cache line name the next of one cycle through all, by Sattolo's shuffle.
fn link_at_random(words: &mut [usize]) -> &[usize] {
    let lines = words.len() / LINE_WORDS;
    let mut random = Random::new(0);
    for line in 0..lines {
        words[line * LINE_WORDS] = line * LINE_WORDS;
    }
    for line in (1..lines).rev() {
        words.swap(line * LINE_WORDS, random.below(line) * LINE_WORDS);
    }
    words
}

/// Each access waits for the one before.
fn follow(cycle: &[usize], accesses: usize) {
    let mut at = 0;
    for _ in 0..accesses {
        at = cycle[at];
    }
    black_box(at);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cycle_goes_through_every_line() {
        let mut words = [0; 100 * LINE_WORDS];
        let cycle = link_at_random(&mut words);
        let walk =
            std::iter::successors(
                Some(cycle[0]),
                |at| if *at == 0 { None } else { Some(cycle[*at]) },
            );
        assert_eq!(walk.count(), 100);
    }
}
