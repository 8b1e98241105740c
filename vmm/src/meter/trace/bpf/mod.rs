//! Counts in the kernel, with a BPF program on each of two tracepoints.
//!
//! The programs add to an array that is mapped here, so reading it takes no system call, and no
//! confined thread needs `bpf`.

mod assembler;
mod counts;
mod programs;
mod syscall;

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, slice};

use counts::VcpuCounts;
use perf_event::events::Tracepoint;
use perf_event::{Builder, Counter};
use programs::Programs;
use rustix::thread::{Pid, sched_getcpu};
use vm_memory::{FileOffset, MmapRegion};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::tracefs::Tracepoints;
use crate::arch::exit_reasons::Numbering;
use crate::meter::regions::RegionMap;
use crate::stats::Samples;

ioctl_iowr_nr!(PERF_EVENT_IOC_QUERY_BPF, b'$'.into(), 10, usize);

/// `PROC_PID_INIT_INO`, from linux/proc_ns.h.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub(crate) struct BpfCounter {
    /// A [`VcpuCounts`] for each vCPU.
    mapping: MmapRegion,
    numbering: &'static Numbering,
    shows_misconfigurations: bool,
    /// Each vCPU's largest loss so far. The exits during a reading can hide a part of it.
    lost: Vec<AtomicU64>,
    /// A program is attached for as long as its event is open.
    _events: [Counter; 2],
}

impl BpfCounter {
    /// Starts to count for `threads`, unless the exit tracepoint has `max_programs` already.
    pub(super) fn attach(
        threads: &[Pid],
        points: &Tracepoints,
        regions: &RegionMap,
        max_programs: u32,
    ) -> io::Result<Self> {
        // A program sees the IDs that threads have in the initial namespace.
        if fs::metadata("/proc/self/ns/pid")?.ino() != INITIAL_PID_NAMESPACE {
            return Err(io::Error::other("this process is in a PID namespace"));
        }
        let len = threads.len() * size_of::<VcpuCounts>();
        let array = syscall::create_array(len)?;
        let programs = Programs { threads, points, regions, array: array.as_fd() };
        let on_exit = syscall::load_program("turnstile_exit", &programs.on_exit())?;
        let on_fault = syscall::load_program("turnstile_fault", &programs.on_page_fault())?;
        let array = FileOffset::new(File::from(array), 0);
        let mapping = MmapRegion::build(Some(array), len, libc::PROT_READ, libc::MAP_SHARED)
            .map_err(io::Error::other)?;

        let mut exits = open_event(points.exit)?;
        if count_programs(&exits)? >= max_programs {
            return Err(io::Error::other(format!("kvm_exit has {max_programs} programs already")));
        }
        let mut faults = open_event(points.page_fault)?;
        // In this order, no violation is counted without its address.
        faults.set_bpf(on_fault.as_raw_fd())?;
        exits.set_bpf(on_exit.as_raw_fd())?;
        Ok(Self {
            mapping,
            numbering: points.numbering,
            shows_misconfigurations: points.shows_misconfigurations,
            lost: threads.iter().map(|_| AtomicU64::new(0)).collect(),
            _events: [exits, faults],
        })
    }

    pub(super) fn vcpus(&self) -> usize {
        self.mapping.size() / size_of::<VcpuCounts>()
    }

    /// A vCPU's counts up to this moment. `total` is KVM's own count of its exits, read before.
    pub(super) fn samples(&self, vcpu: usize, total: Option<u64>) -> Samples {
        // SAFETY: the mapping is aligned to a page and holds so many. They consist of atomic words,
        // which are only loaded, and that with relaxed ordering, as read-only memory requires.
        let all: &[VcpuCounts] =
            unsafe { slice::from_raw_parts(self.mapping.as_ptr().cast(), self.vcpus()) };
        let mut samples = all[vcpu].to_samples(self.numbering, self.shows_misconfigurations, total);
        let lost_before = self.lost[vcpu].fetch_max(samples.lost, Ordering::Relaxed);
        samples.lost = samples.lost.max(lost_before);
        samples
    }
}

/// Opens an event that only holds a program, which runs on all CPUs whatever the event's state.
///
/// The event stays disabled, and belongs to a CPU, since a thread's would slow its context switches.
fn open_event(tracepoint: u64) -> io::Result<Counter> {
    Builder::new(Tracepoint::with_id(tracepoint)).any_pid().one_cpu(sched_getcpu()).build()
}

/// How many programs the event's tracepoint has, from any process.
fn count_programs(event: &Counter) -> io::Result<u32> {
    #[repr(C)]
    struct Query {
        ids_len: u32,
        prog_cnt: u32,
    }
    let mut query = Query { ids_len: 0, prog_cnt: 0 };
    // SAFETY: with no room for IDs, the kernel touches only these two fields of `perf_event_query_bpf`.
    match unsafe { ioctl_with_mut_ref(event, PERF_EVENT_IOC_QUERY_BPF(), &mut query) } {
        0 => Ok(query.prog_cnt),
        _ => Err(io::Error::last_os_error()),
    }
}
