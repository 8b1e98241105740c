//! Exact counts of the host's VM exits and system calls.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use perf_event::{Builder, Counter, events};
use turnstile_harness::tracefs::TRACEFS;
use turnstile_vmm::Host;

use crate::results::Counts;

pub const EPT_VIOLATION: &str = "ept_violation";

/// The names are those of Turnstile's own counters.
pub const REASONS: [&str; 7] =
    [EPT_VIOLATION, "ept_misconfig", "io", "msr", "hlt", "interrupt", "other"];

/// A filter for each reason but the last (Intel SDM 3D, appendix C; AMD APM 2, appendix C). AMD sets
/// the reserved-bit flag of a nested page fault where Intel has a misconfiguration.
const VMX: [&str; 6] = ["== 48", "== 49", "== 30", "== 31 || exit_reason == 32", "== 12", "== 1"];
const SVM: [&str; 6] = [
    "== 0x400 && !(info1 & 8)",
    "== 0x400 && info1 & 8",
    "== 0x7b",
    "== 0x7c",
    "== 0x78 || exit_reason == 0xa6",
    "== 0x60",
];

/// Where KVM cannot set that flag, as on Zen 4, the address tells: every VMM has its devices in the
/// gap below 4 GiB, or from 256 GiB on.
const SVM_WITHOUT_FLAG: [&str; 2] = [
    "== 0x400 && (info2 < 0xc0000000 || (info2 >= 0x100000000 && info2 < 0x4000000000))",
    "== 0x400 && info2 >= 0xc0000000 && (info2 < 0x100000000 || info2 >= 0x4000000000)",
];

/// `_IOW('$', 6, char *)`.
const PERF_EVENT_IOC_SET_FILTER: libc::Ioctl = 0x4008_2406;

/// A counter on each processor.
pub struct Tracepoint(Vec<Counter>);

pub struct Exits {
    all: Tracepoint,
    by_reason: Vec<Tracepoint>,
}

impl Tracepoint {
    pub fn system_calls() -> Result<Self> {
        Self::open("raw_syscalls/sys_enter", None)
    }

    fn open(name: &str, filter: Option<&str>) -> Result<Self> {
        let counters = online_cpus()?.into_iter().map(|cpu| counter(name, filter, cpu));
        let counters = counters.collect::<Result<_>>();
        Ok(Self(
            counters
                .with_context(|| format!("cannot count {name}, which takes root and tracefs"))?,
        ))
    }

    pub fn start(&mut self) -> Result<()> {
        for counter in &mut self.0 {
            counter.reset()?;
            counter.enable()?;
        }
        Ok(())
    }

    pub fn stop(&mut self) -> Result<u64> {
        let mut total = 0;
        for counter in &mut self.0 {
            counter.disable()?;
            total += counter.read()?;
        }
        Ok(total)
    }
}

fn counter(tracepoint: &str, filter: Option<&str>, cpu: usize) -> Result<Counter> {
    let id = fs::read_to_string(format!("{TRACEFS}/events/{tracepoint}/id"))?;
    let mut builder = Builder::new(events::Tracepoint::with_id(id.trim().parse()?));
    let counter = builder.any_pid().one_cpu(cpu).exclude_kernel(false).exclude_hv(false).build()?;
    if let Some(filter) = filter {
        let filter = CString::new(filter)?;
        // SAFETY: the call reads a C string.
        let status =
            unsafe { libc::ioctl(counter.as_raw_fd(), PERF_EVENT_IOC_SET_FILTER, filter.as_ptr()) };
        ensure!(status == 0, io::Error::last_os_error());
    }
    Ok(counter)
}

impl Exits {
    pub fn open(is_vmx: bool) -> Result<Self> {
        let open = |filter: Option<&str>| Tracepoint::open("kvm/kvm_exit", filter);
        let mut filters = if is_vmx { VMX } else { SVM };
        if !is_vmx && !Host::marks_mmio_pages() {
            filters[..SVM_WITHOUT_FLAG.len()].copy_from_slice(&SVM_WITHOUT_FLAG);
        }
        let by_reason = filters.iter().map(|test| open(Some(&format!("exit_reason {test}"))));
        Ok(Self { all: open(None)?, by_reason: by_reason.collect::<Result<_>>()? })
    }

    pub fn start(&mut self) -> Result<()> {
        self.all.start()?;
        self.by_reason.iter_mut().try_for_each(Tracepoint::start)
    }

    pub fn stop(&mut self) -> Result<Counts> {
        let mut counts: Vec<_> =
            self.by_reason.iter_mut().map(Tracepoint::stop).collect::<Result<_>>()?;
        counts.push(self.all.stop()?.saturating_sub(counts.iter().sum()));
        Ok(REASONS.map(String::from).into_iter().zip(counts).collect())
    }
}

pub(super) fn online_cpus() -> io::Result<Vec<usize>> {
    let text = fs::read_to_string("/proc/stat")?;
    Ok(text
        .lines()
        .filter_map(|line| line.split(' ').next()?.strip_prefix("cpu")?.parse().ok())
        .collect())
}
