//! Counts exits by reason and EPT violations by region, from KVM's tracepoints.
//!
//! BPF programs do that in the kernel where they can. They take more privileges than samples do, and
//! only a few VMs of a host can have them, so the other VMs have a sample sent for each exit.

mod bpf;
mod permission;
mod sampler;
mod tally;
mod tracefs;
mod watch;

use bpf::BpfCounter;
use rustix::thread::Pid;
pub(super) use sampler::VcpuSampler;
pub use tracefs::Counting;
pub(crate) use tracefs::Tracepoints;
pub use watch::ExitWatch;

use super::regions::RegionMap;
use crate::stats::Samples;

/// Each program on the exit tracepoint runs for the exits of all the host's VMs, whereas samples slow
/// only the VM that takes them. So a VM adds no program to this many.
const MAX_PROGRAMS: u32 = 8;

/// Counts the exits of one VM's vCPUs.
pub(crate) enum Tracer {
    Bpf(BpfCounter),
    Sampled(Vec<VcpuSampler>),
}

impl Tracer {
    /// Starts to count for the vCPUs that `threads` will run. Fails with the reason, and how to
    /// change that.
    pub(crate) fn attach(
        threads: &[Pid],
        points: &Tracepoints,
        regions: &RegionMap,
    ) -> Result<Self, String> {
        if points.entry.is_none() {
            match BpfCounter::attach(threads, points, regions, MAX_PROGRAMS) {
                Ok(counter) => return Ok(Self::Bpf(counter)),
                Err(error) => {
                    log::debug!("exits are sampled, since BPF cannot count them: {error}")
                }
            }
        }
        let attach = |thread: &Pid| VcpuSampler::attach(*thread, points, regions);
        threads.iter().map(attach).collect::<Result<_, _>>().map(Self::Sampled)
    }

    /// A vCPU's counts up to this moment. `total` is KVM's own count of its exits, read before.
    pub(super) fn samples(&self, vcpu: usize, total: Option<u64>) -> Samples {
        match self {
            Self::Bpf(counter) => counter.samples(vcpu, total),
            Self::Sampled(samplers) => samplers[vcpu].samples(total),
        }
    }

    /// The samplers whose rings need emptying, by vCPU.
    pub(super) fn samplers(&self) -> &[VcpuSampler] {
        match self {
            Self::Bpf(_) => &[],
            Self::Sampled(samplers) => samplers,
        }
    }
}
