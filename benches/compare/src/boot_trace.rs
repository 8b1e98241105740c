//! Follows a guest's start through KVM's tracepoints, up to a mark that the guest sets.
//!
//! The mark is a CPUID instruction. That needs no device, no driver and no privilege, so it is the
//! same on every VMM, and the kernel stops the count at that very exit.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};
use turnstile_harness::tracefs::Instance;

/// A CPUID leaf in the range for hypervisors, and not where Linux looks for one.
pub const MARK_LEAF: u32 = 0x4fff_fff0;

/// A trace sees every VM of the host, so only one may run meanwhile.
pub struct BootTrace {
    // An instance cannot be removed while this is open.
    marks: BufReader<File>,
    _marking: Instance,
    counting: Instance,
    started: Duration,
}

impl BootTrace {
    pub fn start() -> Result<Self> {
        let is_mark = format!("function == {MARK_LEAF:#x}");
        let counting = Instance::create("exits")?;
        counting.set("events/kvm/kvm_cpuid/trigger", &format!("traceoff if {is_mark}"))?;
        counting.set("events/kvm/kvm_exit/enable", "1")?;

        // A buffer of its own, so that no other event wakes this process.
        let marking = Instance::create("mark")?;
        marking.set("trace_clock", "mono")?;
        marking.set("buffer_percent", "0")?;
        marking.set("events/kvm/kvm_cpuid/filter", &is_mark)?;
        marking.set("events/kvm/kvm_cpuid/enable", "1")?;
        let marks = BufReader::new(File::open(marking.dir.join("trace_pipe"))?);
        let started = clock_gettime(ClockId::Monotonic).try_into()?;
        Ok(Self { marks, _marking: marking, counting, started })
    }

    /// The time from the start to the mark, or `None` if there is none within `timeout`.
    pub fn time_to_mark(&mut self, timeout: Duration) -> Result<Option<Duration>> {
        let mut pipe = [PollFd::new(self.marks.get_ref(), PollFlags::IN)];
        if poll(&mut pipe, Some(&timeout.try_into()?))? == 0 {
            return Ok(None);
        }
        let mut line = String::new();
        self.marks.read_line(&mut line)?;
        let time = timestamp(&line).with_context(|| format!("no time in `{line}`"))?;
        Ok(Some(time.saturating_sub(self.started)))
    }

    /// The exits up to the mark, with those that the buffer had no room for.
    pub fn exits(&self) -> Result<u64> {
        Ok(self.counting.count("entries")? + self.counting.count("overrun")?)
    }
}

fn timestamp(line: &str) -> Option<Duration> {
    let seconds = line.split_once(": kvm_cpuid:")?.0.rsplit(' ').next()?;
    Duration::try_from_secs_f64(seconds.parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_is_found_whatever_the_thread_is_called() {
        let line = " fc_vcpu 0-212  [000] .....  17.250000: kvm_cpuid: func 4ffffff0 idx 0";
        assert_eq!(timestamp(line), Some(Duration::from_millis(17_250)));
    }
}
