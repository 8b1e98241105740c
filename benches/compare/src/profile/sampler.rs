//! Samples of the first CPU, from perf's `cpu-clock`.

use anyhow::{Context, Result, bail};
use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag};

/// A prime, so that the samples do not keep step with a load.
const PERIOD_NS: u64 = 19_997;
/// Holds the samples of 13 s.
const RING_BYTES: usize = 16 << 20;

/// `PERF_RECORD_MISC_CPUMODE_MASK` of perf_event_open(2).
const MODE_MASK: u16 = 7;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    Kernel,
    User,
    GuestKernel,
    GuestUser,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sample {
    pub mode: Mode,
    pub address: u64,
    pub pid: u32,
    pub tid: u32,
}

pub struct Sampler(perf_event::Sampler);

impl Sampler {
    pub fn open() -> Result<Self> {
        let mut builder = Builder::new(Software::CPU_CLOCK);
        builder.any_pid().one_cpu(0).include_kernel().include_hv();
        builder.sample_period(PERIOD_NS).sample(SampleFlag::IP | SampleFlag::TID);
        Ok(Self(builder.build().context("cannot open a perf event")?.sampled(RING_BYTES)?))
    }

    pub fn start(&mut self) -> Result<()> {
        Ok(self.0.enable()?)
    }

    pub fn stop(&mut self) -> Result<Vec<Sample>> {
        self.0.disable()?;
        let mut samples = Vec::new();
        while let Some(record) = self.0.next_record() {
            let Record::Sample(sample) = record.parse_record()? else { continue };
            let mode = match record.misc() & MODE_MASK {
                1 => Mode::Kernel,
                2 => Mode::User,
                4 => Mode::GuestKernel,
                5 => Mode::GuestUser,
                other => bail!("a sample has the unknown mode {other}"),
            };
            let (Some(address), Some(pid), Some(tid)) = (sample.ip(), sample.pid(), sample.tid())
            else {
                bail!("a sample lacks a field");
            };
            samples.push(Sample { mode, address, pid, tid });
        }
        Ok(samples)
    }
}
