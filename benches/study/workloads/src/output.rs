//! The lines that the study reads.

use std::fmt::Display;
use std::io;
use std::time::Instant;

use crate::Result;

pub fn figure(name: impl Display, value: f64) {
    println!("@@figure {name} = {value}");
}

/// One point of a curve.
pub fn point(name: impl Display, x: usize, value: f64) {
    figure(format_args!("{name} @ {x}"), value);
}

/// Waits for the study before and after `work`, so that its probes see that alone.
pub fn watched(work: impl FnOnce()) -> Result {
    let gate = |mark| {
        println!("{mark}");
        io::stdin().read_line(&mut String::new())
    };
    gate("@@start")?;
    work();
    gate("@@stop")?;
    Ok(())
}

pub fn nanoseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e9
}

/// The percentile by nearest rank.
pub fn percentile(values: &mut [f64], percent: usize) -> Result<f64> {
    values.sort_by(f64::total_cmp);
    let rank = (values.len() * percent).div_ceil(100);
    Ok(*values.get(rank.saturating_sub(1)).ok_or("nothing was timed")?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_go_by_rank() {
        let at = |percent| super::percentile(&mut [4.0, 1.0, 3.0, 2.0], percent).unwrap();
        assert_eq!([at(50), at(51), at(99)], [2.0, 3.0, 4.0]);
        assert!(super::percentile(&mut [], 50).is_err());
    }
}
