//! The scheduler's account of a VMM's CPU time.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, Timespec, clock_gettime};

/// Tells a VMM's own time from that of its one vCPU, which the guest keeps busy by polling.
pub struct CpuMeter {
    /// Covers threads that have ended, and io_uring's workers.
    process_clocks: Vec<libc::clockid_t>,
    vcpu_schedstat: PathBuf,
}

impl CpuMeter {
    pub fn attach(pid: u32) -> Result<Self> {
        let mut threads =
            fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|task| task.path());
        let named_vcpu = |thread: &PathBuf| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|name| is_vcpu(&name))
        };
        // The oldest, since a thread that the vCPU starts has its name at first.
        let vcpu = threads.find(named_vcpu).context("no thread is named like a vCPU")?;
        Ok(Self { process_clocks: vec![clock_of(pid)?], vcpu_schedstat: vcpu.join("schedstat") })
    }

    /// Adds the process `server`, and all descendants of it and of the VMM. Servers fork to confine
    /// themselves.
    pub fn with_servers(mut self, vmm: u32, server: Option<u32>) -> Result<Self> {
        let parents = parents()?;
        let mut family: Vec<_> = [vmm].into_iter().chain(server).collect();
        let mut visited = 0;
        while let Some(&pid) = family.get(visited) {
            family.extend(parents.iter().filter(|pair| pair.1 == pid).map(|pair| pair.0));
            visited += 1;
        }
        self.process_clocks = family.into_iter().map(clock_of).collect::<Result<_>>()?;
        Ok(self)
    }

    /// The time of all threads.
    pub fn total(&self) -> Result<Duration> {
        self.process_clocks.iter().map(|&clock| read_clock(clock)).sum()
    }

    /// The time of all threads but the vCPU's. It is exact while those are asleep.
    pub fn outside_vcpu(&self) -> Result<Duration> {
        // A running thread's account advances in steps, and one may fall between two readings.
        loop {
            let (vcpu, total) = (self.vcpu()?, self.total()?);
            if vcpu == self.vcpu()? {
                return Ok(total.saturating_sub(vcpu));
            }
        }
    }

    fn vcpu(&self) -> Result<Duration> {
        let text = fs::read_to_string(&self.vcpu_schedstat).context("cannot read `schedstat`")?;
        Ok(Duration::from_nanos(text.split(' ').next().unwrap_or_default().parse()?))
    }
}

/// How often the threads that `pid` has now were given a CPU.
pub fn times_scheduled(pid: u32) -> Result<u64> {
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(text.split_whitespace().nth(2).unwrap_or_default().parse::<u64>()?)
    };
    fs::read_dir(format!("/proc/{pid}/task"))?.map(of_thread).sum()
}

/// The CPU time of the calling thread.
pub fn own_thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("CPU time is not negative")
}

/// The CPU time of this program.
pub fn own_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("CPU time is not negative")
}

fn clock_of(pid: u32) -> Result<libc::clockid_t> {
    let mut clock = 0;
    // SAFETY: the call writes one `clockid_t`.
    let error = unsafe { libc::clock_getcpuclockid(pid.try_into()?, &raw mut clock) };
    ensure!(error == 0, "no CPU clock: {}", io::Error::from_raw_os_error(error));
    Ok(clock)
}

fn read_clock(clock: libc::clockid_t) -> Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    if unsafe { libc::clock_gettime(clock, &raw mut time) } != 0 {
        return Err(io::Error::last_os_error()).context("cannot read the CPU clock");
    }
    Ok(Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec }.try_into()?)
}

/// Every process with its parent. Not all kernels list a process's children.
fn parents() -> Result<Vec<(u32, u32)>> {
    let with_parent = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        // The name may hold anything. The state and the parent follow it.
        Some((pid, stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(with_parent).collect())
}

fn is_vcpu(thread_name: &str) -> bool {
    thread_name.contains("vcpu") || thread_name.starts_with("CPU ")
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::{process, thread};

    use super::*;

    #[test]
    fn the_time_of_the_vcpu_is_left_out() {
        const SPIN: Duration = Duration::from_millis(50);
        let barrier = Barrier::new(2);
        let (total, outside) = thread::scope(|scope| {
            let vcpu = || {
                while own_thread_time() < SPIN {}
                barrier.wait();
                barrier.wait();
            };
            thread::Builder::new().name("vcpu0".into()).spawn_scoped(scope, vcpu).unwrap();
            barrier.wait();
            let times = CpuMeter::attach(process::id()).map(|meter| {
                let outside = meter.outside_vcpu();
                (meter.total(), outside)
            });
            barrier.wait();
            times.unwrap()
        });
        assert!(total.unwrap() >= outside.unwrap() + SPIN);
    }

    #[test]
    fn the_children_of_a_vmm_are_metered() {
        let mut child =
            process::Command::new("cat").stdin(process::Stdio::piped()).spawn().unwrap();
        let meter = CpuMeter { process_clocks: Vec::new(), vcpu_schedstat: PathBuf::new() };
        let clocks = meter.with_servers(process::id(), None).unwrap().process_clocks;
        assert_eq!(clocks, [process::id(), child.id()].map(|pid| clock_of(pid).unwrap()));
        child.wait().unwrap();
    }
}
