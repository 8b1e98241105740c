//! Counts the exits of a VM in another process, which does not count them by reason itself.

use std::collections::BTreeMap;
use std::{fs, io};

use rustix::thread::Pid;

use super::bpf::BpfCounter;
use super::tracefs::{Counting, Tracepoints};
use crate::arch;
use crate::meter::regions::RegionMap;
use crate::stats::Stats;

/// Counts a running VM's exits by reason until it is dropped. The VM takes no part in that.
pub struct ExitWatch(BpfCounter);

impl ExitWatch {
    /// Starts to count for the one VM of `process`, which has given `stats`. Fails with the reason.
    pub fn attach(process: Pid, stats: &Stats) -> Result<Self, String> {
        let points = Tracepoints::find(Counting::Reasons, stats.host)?;
        let regions =
            RegionMap::from_stats(&stats.regions).ok_or("the VM is of another version")?;
        let threads = threads_by_name(process).map_err(|error| format!("/proc: {error}"))?;
        let vcpus =
            stats.vcpus.iter().map(|vcpu| threads.get(&format!("vcpu{}", vcpu.id)).copied());
        let vcpus: Vec<_> = vcpus.collect::<Option<_>>().ok_or("its vCPUs run on another host")?;
        let counter = BpfCounter::attach(&vcpus, &points, &regions, u32::MAX);
        counter.map(Self).map_err(|error| error.to_string())
    }

    /// Adds the counts since [`Self::attach`] to the VM's statistics. Only the difference between
    /// two results is meaningful.
    pub fn add_to(&self, mut stats: Stats) -> Stats {
        let has_violations = !arch::uses_shadow_paging(stats.host.virtualization);
        for (index, vcpu) in (0..self.0.vcpus()).zip(&mut stats.vcpus) {
            let mut samples = self.0.samples(index, None);
            if !has_violations {
                samples.ept_violations = None;
            }
            vcpu.samples = Some(samples);
        }
        stats.summarized()
    }
}

fn threads_by_name(process: Pid) -> io::Result<BTreeMap<String, Pid>> {
    let mut threads = BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{}/task", process.as_raw_nonzero()))? {
        let entry = entry?;
        let id = entry.file_name().to_string_lossy().parse().ok().and_then(Pid::from_raw);
        // A thread that has ended meanwhile has no name.
        if let Some(id) = id
            && let Ok(name) = fs::read_to_string(entry.path().join("comm"))
        {
            threads.insert(name.trim_end().to_owned(), id);
        }
    }
    Ok(threads)
}
