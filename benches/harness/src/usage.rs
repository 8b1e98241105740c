//! What a process uses, seen from outside so that no contender has to report on itself.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::{MemoryMap, Process, Task, all_processes};

/// A VMM may pad the guest's mapping to align it.
const PADDING_BYTES: u64 = 4 << 20;

/// The CPU time of all threads, with those that have ended and with io_uring's workers.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut clock = 0;
    // SAFETY: the call writes one `clockid_t`.
    let error = unsafe { libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) };
    ensure!(error == 0, "no CPU clock: {}", io::Error::from_raw_os_error(error));
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    let status = unsafe { libc::clock_gettime(clock, &raw mut time) };
    ensure!(status == 0, "cannot read the CPU clock: {}", io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

/// The CPU time of the children that `pid` has waited for, to the nearest clock tick.
pub fn cpu_time_of_children(pid: u32) -> Result<Duration> {
    let stat = Process::new(pid.cast_signed())?.stat()?;
    let ticks = u64::try_from(stat.cutime + stat.cstime)?;
    Ok(Duration::from_millis(1000 * ticks / procfs::ticks_per_second()))
}

/// How often the threads that `pid` has now were given a CPU.
pub fn times_scheduled(pid: u32) -> Result<u64> {
    Process::new(pid.cast_signed())?.tasks()?.map(|task| Ok(task?.schedstat()?.pcount)).sum()
}

/// Tells a VMM's own time from that of its one vCPU, which the guest keeps busy by polling.
pub struct VmmMeter {
    processes: Vec<u32>,
    vcpu: Task,
}

impl VmmMeter {
    /// Meters `vmm`, `server` and all their descendants, since servers fork to confine themselves.
    pub fn attach(vmm: u32, server: Option<u32>) -> Result<Self> {
        let is_vcpu = |name: &str| name.contains("vcpu") || name.starts_with("CPU ");
        // The oldest thread with the name, since a thread that the vCPU starts has that at first.
        let mut threads = Process::new(vmm.cast_signed())?.tasks()?.flatten();
        let vcpu = threads.find(|task| task.stat().is_ok_and(|stat| is_vcpu(&stat.comm)));
        let vcpu = vcpu.context("no thread is named like a vCPU")?;
        Ok(Self { processes: with_descendants([vmm].into_iter().chain(server).collect())?, vcpu })
    }

    /// The time of all threads but the vCPU's. It is exact while those are asleep.
    pub fn outside_vcpu(&self) -> Result<Duration> {
        // A running thread's account advances in steps, and one may fall between two readings.
        loop {
            let vcpu_ns = self.vcpu.schedstat()?.sum_exec_runtime;
            let total: Duration =
                self.processes.iter().copied().map(cpu_time).sum::<Result<_>>()?;
            if vcpu_ns == self.vcpu.schedstat()?.sum_exec_runtime {
                return Ok(total.saturating_sub(Duration::from_nanos(vcpu_ns)));
            }
        }
    }
}

/// Goes by each process's parent, since not all kernels list a process's children.
fn with_descendants(mut family: Vec<u32>) -> Result<Vec<u32>> {
    // A process may end while the list is read.
    let all: Vec<_> = all_processes()?.filter_map(|process| process.ok()?.stat().ok()).collect();
    let mut visited = 0;
    while let Some(&parent) = family.get(visited) {
        let children = all.iter().filter(|stat| stat.ppid.cast_unsigned() == parent);
        family.extend(children.map(|stat| stat.pid.cast_unsigned()));
        visited += 1;
    }
    Ok(family)
}

/// The resident memory of `pid`, with its guest's.
pub fn resident_mib(pid: u32) -> Result<f64> {
    let bytes = Process::new(pid.cast_signed())?.statm()?.resident * procfs::page_size();
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// The summed proportional set sizes of all processes below this one, with their guests' memory.
pub fn proportional_mib_of_descendants() -> Result<f64> {
    let mut bytes = 0;
    for pid in with_descendants(vec![std::process::id()])?.into_iter().skip(1) {
        let process = Process::new(pid.cast_signed())?;
        if process.stat()?.state != 'Z' {
            let totals = process.smaps_rollup()?.memory_map_rollup;
            bytes += totals.iter().filter_map(|it| it.extension.map.get("Pss")).sum::<u64>();
        }
    }
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// A VMM's resident memory, apart from the guest's.
#[derive(Debug, PartialEq)]
pub struct Resident {
    /// Includes the pages of the program and its libraries, which VMs share.
    pub total_mib: f64,
    /// What each further VM costs.
    pub anonymous_mib: f64,
    /// Divides each shared page among the processes that share it.
    pub proportional_mib: f64,
}

impl Resident {
    /// The guest's mapping is known by its size.
    pub fn outside_guest(pid: u32, guest_mib: u64) -> Result<Self> {
        Self::sum(Process::new(pid.cast_signed())?.smaps()?.0, guest_mib << 20)
    }

    fn sum(mappings: Vec<MemoryMap>, guest_bytes: u64) -> Result<Self> {
        let sizes = guest_bytes..=guest_bytes + PADDING_BYTES;
        let (guest, others): (Vec<_>, Vec<_>) =
            mappings.into_iter().partition(|it| sizes.contains(&(it.address.1 - it.address.0)));
        ensure!(guest.len() == 1, "{} mappings have the size of the guest's memory", guest.len());
        let mib = |key| {
            let bytes: u64 = others.iter().filter_map(|it| it.extension.map.get(key)).sum();
            bytes as f64 / f64::from(1 << 20)
        };
        Ok(Self {
            total_mib: mib("Rss"),
            anonymous_mib: mib("Anonymous"),
            proportional_mib: mib("Pss"),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command, Stdio};
    use std::sync::Barrier;
    use std::thread;

    use procfs::FromRead;
    use procfs::process::MemoryMaps;
    use rustix::time::{ClockId, clock_gettime};

    use super::*;

    #[test]
    fn the_time_of_the_vcpu_is_left_out() {
        const SPIN: Duration = Duration::from_millis(50);
        let barrier = Barrier::new(2);
        let (total, outside) = thread::scope(|scope| {
            let vcpu = || {
                while Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap() < SPIN {}
                barrier.wait();
                barrier.wait();
            };
            thread::Builder::new().name("vcpu0".into()).spawn_scoped(scope, vcpu).unwrap();
            barrier.wait();
            let outside = VmmMeter::attach(process::id(), None).and_then(|meter| {
                // Other tests have children.
                VmmMeter { processes: vec![process::id()], ..meter }.outside_vcpu()
            });
            let total = cpu_time(process::id());
            barrier.wait();
            (total, outside)
        });
        assert!(total.unwrap() >= outside.unwrap() + SPIN);
    }

    #[test]
    fn the_children_of_a_vmm_are_metered() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert!(with_descendants(vec![process::id()]).unwrap().contains(&child.id()));
        assert_eq!(with_descendants(vec![child.id()]).unwrap(), [child.id()]);
        child.wait().unwrap();
    }

    #[test]
    fn the_guests_mapping_is_left_out_and_must_be_there() {
        let mapping = |mib: u64, rss_kib, anonymous_kib| {
            let head = format!("0-{:x} rw-p 0 00:00 0 ", mib << 20);
            format!("{head}\nRss: {rss_kib} kB\nAnonymous: {anonymous_kib} kB\n")
        };
        let smaps = mapping(1, 768, 0) + &mapping(256, 9000, 9000) + &mapping(2, 512, 256);
        let sum = |mib: u64| Resident::sum(MemoryMaps::from_read(smaps.as_bytes())?.0, mib << 20);
        let expected = Resident { total_mib: 1.25, anonymous_mib: 0.25, proportional_mib: 0.0 };
        assert_eq!(sum(256).unwrap(), expected);
        assert!(sum(128).is_err());
    }
}
