//! The host's CPU time by state, as `mpstat` splits it.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::results::Counts;

/// `system` has the time in hard interrupts too.
pub const STATES: [&str; 5] = ["user", "system", "iowait", "softirq", "guest"];

pub struct Reading {
    at: Instant,
    ticks: [u64; 5],
}

impl Reading {
    pub fn now() -> Result<Self> {
        let ticks = parse(&fs::read_to_string("/proc/stat")?).context("/proc/stat is malformed")?;
        Ok(Self { at: Instant::now(), ticks })
    }

    /// The milliseconds that have passed, and those in each state.
    pub fn since(&self, earlier: &Self) -> (u64, Counts) {
        let ms = self.ticks.iter().zip(earlier.ticks).map(|(now, then)| {
            now.saturating_sub(then) * 1000 / rustix::param::clock_ticks_per_second()
        });
        let elapsed = (self.at - earlier.at).as_millis().try_into().unwrap_or(u64::MAX);
        (elapsed, STATES.map(String::from).into_iter().zip(ms).collect())
    }
}

/// The kernel counts guest time as user time too (proc_stat(5)).
fn parse(text: &str) -> Option<[u64; 5]> {
    let fields = text.lines().next()?.split_whitespace().skip(1).map(|it| it.parse().ok());
    let fields: Vec<u64> = fields.collect::<Option<_>>()?;
    let [user, nice, system, _, iowait, irq, softirq, _, guest, guest_nice] =
        *fields.first_chunk()?;
    let guest = guest + guest_nice;
    Some([(user + nice).saturating_sub(guest), system + irq, iowait, softirq, guest])
}

#[cfg(test)]
mod tests {
    #[test]
    fn guest_time_is_not_counted_twice() {
        assert_eq!(
            super::parse("cpu  100 10 20 999 3 2 4 7 60 5\ncpu0 1"),
            Some([45, 22, 3, 4, 65])
        );
    }
}
