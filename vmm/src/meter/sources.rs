//! Reads all of a VM's counters into its statistics.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use turnstile_sys as sys;
use turnstile_sys::threads::{CpuTime, Threads};

use super::devices::{DeviceStats, Probe};
use super::regions::RegionMap;
use super::restore::RestoreProbe;
use super::timeline::{Timeline, nanos};
use super::trace::{Counting, Tracer};
use crate::arch::VmmExits;
use crate::kvm::{StatsFile, StatsValues};
use crate::stats::host::Host;
use crate::stats::{self, Exits, Kaslr, Pages, Stats, key};

/// What a meter needs to know of its VM.
pub(crate) struct MeterConfig {
    pub(crate) host: Host,
    pub(crate) memory_bytes: u64,
    pub(crate) kaslr: Kaslr,
    pub(crate) counting: Counting,
    pub(crate) threads: Threads,
    pub(crate) timeline: Arc<Timeline>,
}

pub(crate) struct VcpuProbe {
    pub(crate) kvm: io::Result<StatsFile>,
    pub(crate) to_vmm: Arc<VmmExits>,
}

/// Where a VM's counts come from.
pub(super) struct Sources {
    pub(super) config: MeterConfig,
    pub(super) uses_shadow_paging: bool,
    pub(super) kvm: io::Result<StatsFile>,
    pub(super) vcpus: OnceLock<Vec<VcpuProbe>>,
    pub(super) regions: RegionMap,
    /// What counts the exits by reason, or why nothing does.
    pub(super) tracer: OnceLock<Result<Tracer, String>>,
    /// Each device's ID and probe, in the order in which they were added.
    pub(super) devices: Mutex<Vec<(String, Box<dyn Probe>)>>,
    /// `None` unless the VM was restored, and once it has ended, so that its memory can go.
    pub(super) restore: Mutex<Option<RestoreProbe>>,
}

impl Sources {
    pub(super) fn stats(&self) -> Stats {
        let mut unavailable = BTreeMap::new();
        let mut explain = |keys: &[&str], reason: &str| {
            unavailable.extend(keys.iter().map(|key| (key.to_string(), reason.to_owned())));
        };

        let probes = self.vcpus.get().into_iter().flatten();
        let mut vcpus: Vec<_> = (0..).zip(probes).map(|(id, probe)| probe.read(id)).collect();
        if let Err(reason) = self.add_samples(&mut vcpus) {
            explain(&key::TRACED, reason);
        } else if self.config.counting != Counting::Timed {
            explain(&[key::EXIT_TIME], "it is an opt-in: --counters timed");
        }
        if self.uses_shadow_paging {
            let reason = "this host's KVM uses shadow paging, which has none; `kvm.pf_taken` counts its page faults";
            explain(&[key::EPT_VIOLATIONS], reason);
            for samples in vcpus.iter_mut().flat_map(|vcpu| &mut vcpu.samples) {
                samples.ept_violations = None;
            }
        }

        let values = read_kvm(&self.kvm);
        let pages = values.as_ref().and_then(pages);
        let mut kvm = values.map(|values| values.counters);
        for vcpu in &vcpus {
            kvm = stats::sum(kvm, &vcpu.kvm);
        }
        for (key, is_absent) in [("kvm", kvm.is_none()), ("pages", pages.is_none())] {
            if is_absent {
                explain(&[key], "it needs KVM's statistics descriptor, of Linux 5.15 or later");
            }
        }
        let DeviceStats { devices, shares, passthrough, balloon, servers } = self.device_stats();
        let threads = match self.config.threads.times() {
            Ok(times) => Some(times.into_iter().chain(servers).map(thread).collect()),
            Err(error) => {
                explain(&["threads"], &format!("/proc: {error}"));
                None
            }
        };

        let restore = match sys::lock(&self.restore).as_ref().map(RestoreProbe::read) {
            Some(Ok(restore)) => Some(restore),
            Some(Err(error)) => {
                explain(&["restore"], &format!("the page map in /proc: {error}"));
                None
            }
            None => None,
        };

        let stats = Stats {
            format: stats::FORMAT,
            host: self.config.host,
            end: None,
            elapsed_ns: self.config.timeline.elapsed_ns(),
            memory_bytes: self.config.memory_bytes,
            kaslr: Some(self.config.kaslr.clone()),
            exits: Exits::default(),
            ept_violations: None,
            regions: self.regions.to_stats(),
            pages,
            restore,
            kvm,
            vcpus,
            devices,
            shares,
            passthrough,
            balloon,
            threads,
            timeline: self.config.timeline.stages(),
            phases: Vec::new(),
            sources: BTreeMap::new(),
            unavailable,
        };
        stats.summarized()
    }

    pub(super) fn device_stats(&self) -> DeviceStats {
        let mut stats = DeviceStats::default();
        for (id, probe) in sys::lock(&self.devices).iter() {
            probe.report(id.clone(), &mut stats);
        }
        stats
    }

    pub(super) fn pages(&self) -> Option<Pages> {
        pages(&read_kvm(&self.kvm)?)
    }

    /// What counts the exits by reason, or why nothing does.
    pub(super) fn tracer(&self) -> Result<&Tracer, &str> {
        self.tracer.get().ok_or("the vCPUs have not started")?.as_ref().map_err(String::as_str)
    }

    fn add_samples(&self, vcpus: &mut [stats::Vcpu]) -> Result<(), &str> {
        let tracer = self.tracer()?;
        let total = |vcpu: &stats::Vcpu| vcpu.kvm.as_ref()?.get("exits").copied();
        let samples = vcpus.iter().enumerate().map(|(index, it)| tracer.samples(index, total(it)));
        let samples: Vec<_> = samples.collect();
        // A software KVM can be loaded on a processor that needs none.
        let has_exited = vcpus.iter().any(|vcpu| {
            total(vcpu) > Some(0) || vcpu.exits.to_vmm.values().any(|count| *count > 0)
        });
        if has_exited && samples.iter().all(|samples| samples.exits.is_empty()) {
            return Err("KVM's exit tracepoint opens on this host, but never fires");
        }
        for (vcpu, samples) in vcpus.iter_mut().zip(samples) {
            vcpu.samples = Some(samples);
        }
        Ok(())
    }
}

impl VcpuProbe {
    fn read(&self, id: u32) -> stats::Vcpu {
        stats::Vcpu {
            id,
            exits: Exits { to_vmm: self.to_vmm.counts(), ..Exits::default() },
            ept_violations: None,
            kvm: read_kvm(&self.kvm).map(|values| values.counters),
            samples: None,
        }
    }
}

fn read_kvm(file: &io::Result<StatsFile>) -> Option<StatsValues> {
    file.as_ref().ok()?.read().ok()
}

fn pages(values: &StatsValues) -> Option<Pages> {
    let get = |name| values.gauges.get(name).copied();
    Some(Pages { size_4k: get("pages_4k")?, size_2m: get("pages_2m")?, size_1g: get("pages_1g")? })
}

fn thread((name, time): (String, CpuTime)) -> stats::Thread {
    let [total_ns, user_ns, system_ns, guest_ns] =
        [time.total, time.user, time.system, time.guest].map(nanos);
    stats::Thread { name, total_ns, user_ns, system_ns, guest_ns }
}
