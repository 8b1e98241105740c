//! The timed part of a task.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::marks;
use crate::task::Window;

/// Times `work` between two marks. It returns how many units it has done.
pub fn measure(work: impl FnOnce() -> Result<usize>) -> Result<Window> {
    let before = virtio_interrupts(&fs::read_to_string("/proc/interrupts")?);
    // The host reads its counters at a mark, which therefore lies outside the time.
    marks::set();
    let start = Instant::now();
    let units = work()?;
    let nanoseconds = start.elapsed().as_secs_f64() * 1e9;
    marks::set();
    let interrupts = virtio_interrupts(&fs::read_to_string("/proc/interrupts")?) - before;
    ensure!(units > 0, "nothing was done");
    Ok(Window { units, nanoseconds, interrupts, p99_ns: None })
}

/// Repeats `step` for about `length`, after a warm-up. Each step does so many `units`.
pub fn repeat(
    length: Duration,
    units: usize,
    mut step: impl FnMut() -> Result<()>,
) -> Result<Window> {
    let start = Instant::now();
    let mut steps = 0;
    while start.elapsed() < warm_up(length) {
        step()?;
        steps += 1;
    }
    // The count is fixed beforehand, so that the window does not time a look at the clock.
    let steps = (steps * length.as_nanos()).div_ceil(start.elapsed().as_nanos()).try_into()?;
    measure(|| {
        for _ in 0..steps {
            step()?;
        }
        Ok(steps * units)
    })
}

pub fn warm_up(length: Duration) -> Duration {
    length / 4
}

/// The guest has one vCPU, and so one column of counts.
fn virtio_interrupts(table: &str) -> u64 {
    let lines = table.lines().filter(|line| line.contains("virtio"));
    lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_interrupts_of_virtio_devices_count() {
        let table = "     CPU0\n  4:  70  IO-APIC 4-edge ttyS0\n  6:  2  IO-APIC 6-edge virtio0\n \
                     25:  300 PCI-MSIX-0000:00:02.0 1-edge virtio1-req.0\nLOC: 9 Local timer\n";
        assert_eq!(super::virtio_interrupts(table), 302);
    }
}
