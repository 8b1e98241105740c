//! The guest's loads as plain `pread` and `pwrite`, one at a time: what the host alone costs.

use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use turnstile_bare::histogram::Histogram;
use turnstile_bare::line::Measured;
use turnstile_bare::pattern::{self, SECTOR_BYTES};
use turnstile_bare::random::Random;
use turnstile_bare::step::{Load, Operation};
use turnstile_bare::tsc;

use super::load::Run;
use crate::image::Image;

const PAGE_BYTES: usize = 4096;

/// How much of what a trial wrote is looked for in the image.
const CHECKED_BYTES: u32 = 8 << 20;

/// If `load` wrote, looks for the first of its `requests` in the image.
pub fn check_writes(image: &Image, load: Load, requests: u64) -> Result<()> {
    if load.operation != Operation::Write {
        return Ok(());
    }
    let checked = requests.min((CHECKED_BYTES / load.bytes).into()).try_into()?;
    for offset in offsets(load).take(checked) {
        image.check_written(offset, load.bytes, load.seed)?;
    }
    Ok(())
}

pub fn run(image: &Image, load: Load) -> Result<Run> {
    // The buffers have the guest's number and alignment, so that the CPU's caches fare alike.
    let bytes = load.bytes as usize * usize::from(load.depth);
    let mut memory = vec![0; bytes + PAGE_BYTES];
    let padding = memory.as_ptr().align_offset(PAGE_BYTES);
    let buffers = &mut memory[padding..][..bytes];

    let mut offsets = offsets(load);
    drive(image, Load { millis: load.warm_up_millis, ..load }, &mut offsets, buffers)?;
    let thread_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let before = thread_time()?;
    let measured = drive(image, load, &mut offsets, buffers)?;
    let cpu = Some(thread_time()? - before);
    Ok(Run { measured, request_bytes: load.bytes, cpu, own_cpu: None, exits: None })
}

/// The offsets of a load's requests, in the order in which the guest sends them.
fn offsets(load: Load) -> impl Iterator<Item = u64> {
    let blocks = load.sectors / u64::from(load.bytes / SECTOR_BYTES);
    let mut random = Random::new(load.seed);
    std::iter::repeat_with(move || random.below(blocks) * u64::from(load.bytes))
}

fn drive(
    image: &Image,
    load: Load,
    offsets: &mut impl Iterator<Item = u64>,
    buffers: &mut [u8],
) -> Result<Measured> {
    let mut latencies = Histogram::default();
    let interval = Duration::from_secs(1).checked_div(load.per_second.try_into()?);
    let start = tsc();
    let mut due = Instant::now();
    for lane in (0..usize::from(load.depth)).cycle() {
        if let Some(interval) = interval {
            due += interval;
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        let submitted = tsc();
        if submitted - start >= load.millis * load.tsc_khz {
            break;
        }
        let offset = offsets.next().expect("the offsets never end");
        let buffer = &mut buffers[lane * load.bytes as usize..][..load.bytes as usize];
        let sector = offset / u64::from(SECTOR_BYTES);
        if load.operation == Operation::Write {
            pattern::stamp(buffer, sector, load.seed);
            image.file.write_all_at(buffer, offset)?;
        } else {
            image.file.read_exact_at(buffer, offset)?;
            ensure!(pattern::ends_match(buffer, sector), "wrong data at sector {sector}");
        }
        latencies.record(tsc() - submitted);
    }
    Ok(latencies.summary(tsc() - start))
}
