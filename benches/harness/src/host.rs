//! The host as a whole: what it is, and what it is busy with.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, thread};

use anyhow::{Context, Result};
use procfs::{CpuInfo, CpuTime, Current, CurrentSI, KernelStats, Meminfo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// Names the host, without which no figure means anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    cpus: usize,
    processor: String,
    kernel: String,
}

impl fmt::Display for Description {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} × {}, Linux {}", self.cpus, self.processor, self.kernel)
    }
}

pub fn describe() -> Result<Description> {
    Ok(Description {
        cpus: cpus(),
        processor: CpuInfo::current()?.model_name(0).unwrap_or("an unknown processor").into(),
        kernel: rustix::system::uname().release().to_string_lossy().into(),
    })
}

pub fn has_cpu_flag(flag: &str) -> bool {
    CpuInfo::current().is_ok_and(|info| info.flags(0).is_some_and(|all| all.contains(&flag)))
}

/// The number of processors that this process may use.
pub fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The type of the file system that holds `path`.
pub fn file_system(path: &Path) -> Result<String> {
    let path = path.canonicalize()?;
    let above = procfs::mounts()?.into_iter().filter(|mount| path.starts_with(&mount.fs_file));
    Ok(above.max_by_key(|mount| mount.fs_file.len()).context("nothing is mounted")?.fs_vfstype)
}

/// The memory that the kernel reckons programs can have.
pub fn available_mib() -> Result<f64> {
    let bytes = Meminfo::current()?.mem_available.context("the kernel has no MemAvailable")?;
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// The memory that programs and the kernel hold, and that cannot be reclaimed.
///
/// A change in [`available_mib`] is no measure of this. Each processor keeps a list of free pages,
/// which can grow to hundreds of MiB and counts as used there.
pub fn held_mib() -> Result<f64> {
    let it = Meminfo::current()?;
    let programs = [it.anon_pages, it.shmem];
    let kernel = [it.s_unreclaim, it.kernel_stack, it.page_tables, it.secondary_page_tables];
    let bytes: u64 = programs.into_iter().chain(kernel).flatten().sum();
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// The memory that not even the page cache uses.
pub fn free_bytes() -> Result<u64> {
    Ok(Meminfo::current()?.mem_free)
}

/// Raises this process's soft limit to its hard one.
pub fn raise_limit(resource: Resource) -> Result<()> {
    let maximum = getrlimit(resource).maximum;
    Ok(setrlimit(resource, Rlimit { current: maximum, maximum })?)
}

/// How long the first processor has run any task, up to its last context switch (Linux's
/// Documentation/scheduler/sched-stats.rst). Unlike [`CpuTimes`], this is exact.
pub fn first_cpu_busy_time() -> Result<Duration> {
    let text = fs::read_to_string("/proc/schedstat").context("cannot read /proc/schedstat")?;
    let field = text.lines().find_map(|line| line.strip_prefix("cpu0 ")?.split(' ').nth(6));
    Ok(Duration::from_nanos(field.context("/proc/schedstat has no processor")?.parse()?))
}

/// The states of a busy processor, as `mpstat` splits them. `system` has hard interrupts too.
pub const CPU_STATES: [&str; 5] = ["user", "system", "iowait", "softirq", "guest"];

/// The time of all processors since the host started, in milliseconds.
#[derive(Debug, PartialEq, Eq)]
pub struct CpuTimes {
    /// The time in each of [`CPU_STATES`].
    pub busy_ms: [u64; 5],
    idle_ms: u64,
    /// What a hypervisor below this host gave to others. It can swamp any result.
    stolen_ms: u64,
}

impl CpuTimes {
    pub fn now() -> Result<Self> {
        Ok(Self::split(&KernelStats::current()?.total))
    }

    pub fn stolen_percent_since(&self, earlier: &Self) -> f64 {
        let total = |it: &Self| it.busy_ms.iter().sum::<u64>() + it.idle_ms + it.stolen_ms;
        let elapsed = total(self).saturating_sub(total(earlier)).max(1);
        100.0 * self.stolen_ms.saturating_sub(earlier.stolen_ms) as f64 / elapsed as f64
    }

    fn split(time: &CpuTime) -> Self {
        let guest = time.guest_ms().unwrap_or(0) + time.guest_nice_ms().unwrap_or(0);
        // The kernel counts guest time as user time too (proc_stat(5)).
        let user = (time.user_ms() + time.nice_ms()).saturating_sub(guest);
        let system = time.system_ms() + time.irq_ms().unwrap_or(0);
        let iowait = time.iowait_ms().unwrap_or(0);
        let busy_ms = [user, system, iowait, time.softirq_ms().unwrap_or(0), guest];
        Self { busy_ms, idle_ms: time.idle_ms(), stolen_ms: time.steal_ms().unwrap_or(0) }
    }
}

#[cfg(test)]
mod tests {
    use procfs::FromReadSI;

    use super::*;

    fn times(ticks: &str) -> CpuTimes {
        let text = format!("cpu  {ticks}\nctxt 0\nbtime 0\nprocesses 0\n");
        let stats = KernelStats::from_read(text.as_bytes(), procfs::current_system_info());
        CpuTimes::split(&stats.unwrap().total)
    }

    #[test]
    fn guest_time_is_not_counted_twice() {
        assert_eq!(times("100 10 20 999 3 2 4 7 60 5").busy_ms, [450, 220, 30, 40, 650]);
        let start = times("0 0 0 0 0 0 0 0 0 0");
        assert_eq!(times("50 0 10 30 0 0 0 10 40 0").stolen_percent_since(&start), 10.0);
    }
}
