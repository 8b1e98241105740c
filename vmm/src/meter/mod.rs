//! The live counters of a VM, and how a snapshot is made of them.

mod devices;
mod phases;
mod regions;
mod timeline;
mod trace;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{fs, io};

pub(crate) use devices::{DeviceProbe, PassthroughProbe, ShareProbe};
use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use phases::Phases;
pub(crate) use regions::RegionMap;
pub(crate) use timeline::Timeline;
use timeline::nanos;
pub(crate) use trace::{Tracepoints, Tracer};
use turnstile_devices::counters::Counter;
use turnstile_sys as sys;
use turnstile_sys::threads::{CpuTime, Threads};

use crate::arch::layout;
use crate::kvm::stats::{StatsFile, Values};
use crate::stats::{self, Counts, Ending, Exits, Kaslr, Pages, Stats, key};
use crate::{Counting, End, Host, Virtualization};

/// The exits that one vCPU's thread has served.
#[derive(Default)]
pub(crate) struct VmmExits {
    pub(crate) io: Counter,
    pub(crate) mmio: Counter,
}

pub(crate) struct VcpuProbe {
    pub(crate) kvm: io::Result<StatsFile>,
    pub(crate) to_vmm: Arc<VmmExits>,
}

/// A vCPU's tracer, whose ring the control thread empties, or else the vCPU.
pub(crate) struct SharedTracer {
    tracer: Mutex<Tracer>,
    /// How often the vCPU has been kicked since the ring was emptied.
    kicks: AtomicU32,
}

impl SharedTracer {
    pub(crate) fn new(tracer: Tracer) -> Self {
        Self { tracer: Mutex::new(tracer), kicks: AtomicU32::new(0) }
    }

    fn lock(&self) -> MutexGuard<'_, Tracer> {
        sys::lock(&self.tracer)
    }

    fn drain(&self) {
        let mut tracer = self.lock();
        tracer.drain();
        self.kicks.store(0, Ordering::Relaxed);
    }
}

/// Where a VM's counts come from.
pub(crate) struct Sources {
    pub(crate) host: Host,
    pub(crate) uses_shadow_paging: bool,
    pub(crate) memory_bytes: u64,
    pub(crate) kaslr: Kaslr,
    pub(crate) counting: Counting,
    pub(crate) kvm: io::Result<StatsFile>,
    pub(crate) vcpus: Vec<VcpuProbe>,
    /// One for each vCPU, or why there are none.
    pub(crate) tracers: Result<Vec<SharedTracer>, String>,
    pub(crate) devices: Mutex<Vec<DeviceProbe>>,
    pub(crate) shares: Vec<ShareProbe>,
    pub(crate) passthrough: Mutex<Vec<PassthroughProbe>>,
    pub(crate) threads: Threads,
    pub(crate) timeline: Arc<Timeline>,
}

pub(crate) struct Meter {
    sources: Arc<Sources>,
    phases: Phases,
    last: OnceLock<Stats>,
}

impl Meter {
    pub(crate) fn new(sources: Sources) -> Self {
        Self { sources: Arc::new(sources), phases: Phases::default(), last: OnceLock::new() }
    }

    pub(crate) fn snapshot(&self) -> Stats {
        self.last.get().cloned().unwrap_or_else(|| {
            let phases = self.phases.finished();
            Stats { phases, ..self.read() }
        })
    }

    /// What the shares' servers have counted so far.
    pub(crate) fn shares(&self) -> Vec<stats::Share> {
        self.sources.shares.iter().map(ShareProbe::read).collect()
    }

    /// Takes the snapshot that stands from now on, once `close_devices` has let their I/O complete.
    /// The guest's memory must still be mapped.
    pub(crate) fn finish(&self, end: &End, close_devices: impl FnOnce()) {
        // KVM drops all its mappings with a device's BAR.
        let sources = Arc::clone(&self.sources);
        let read = move || read_kvm(&sources.kvm).and_then(|values| pages(&values.gauges));
        let pages = self.sources.threads.with_proc(read).ok().flatten();
        close_devices();
        self.last.get_or_init(|| Stats { end: Some(Ending::of(end)), pages, ..self.snapshot() });
    }

    pub(crate) fn add_device(&self, probe: DeviceProbe) {
        sys::lock(&self.sources.devices).push(probe);
    }

    pub(crate) fn add_passthrough(&self, probe: PassthroughProbe) {
        sys::lock(&self.sources.passthrough).push(probe);
    }

    /// The counts of a device go with it.
    pub(crate) fn forget(&self, id: &str) {
        sys::lock(&self.sources.devices).retain(|probe| probe.id != id);
        sys::lock(&self.sources.passthrough).retain(|probe| probe.id != id);
    }

    pub(crate) fn mark_phase(&self, mark: u8, vcpu: u8) {
        if let Some(tracer) = self.tracers().get(usize::from(vcpu)) {
            tracer.lock().forget_this_exit();
        }
        self.phases.mark(mark, vcpu.into(), || self.read());
    }

    /// Has a vCPU that was kicked empty its own ring, if the control thread has fallen behind.
    pub(crate) fn relieve_tracer(&self, vcpu: u8) {
        if let Some(tracer) = self.tracers().get(usize::from(vcpu))
            && tracer.kicks.fetch_add(1, Ordering::Relaxed) + 1 >= Tracer::MAX_KICKS
        {
            tracer.drain();
        }
    }

    fn read(&self) -> Stats {
        let sources = Arc::clone(&self.sources);
        self.sources
            .threads
            .with_proc(move || sources.read())
            .unwrap_or_else(|_| self.sources.read())
    }

    fn tracers(&self) -> &[SharedTracer] {
        self.sources.tracers.as_deref().unwrap_or_default()
    }
}

impl Sources {
    fn read(&self) -> Stats {
        let mut unavailable = BTreeMap::new();
        let mut explain = |keys: &[&str], reason: &str| {
            unavailable.extend(keys.iter().map(|key| (key.to_string(), reason.to_owned())));
        };

        let mut vcpus: Vec<_> = (0..).zip(&self.vcpus).map(|(id, probe)| probe.read(id)).collect();
        if let Err(reason) = self.add_samples(&mut vcpus) {
            explain(&key::TRACED, &reason);
        } else if self.counting != Counting::Timed {
            explain(&[key::EXIT_TIME], "it is an opt-in: --counters timed");
        }
        if self.uses_shadow_paging {
            let reason = "this host's KVM uses shadow paging, which has none; `kvm.pf_taken` counts its page faults";
            explain(&[key::EPT_VIOLATIONS], reason);
            vcpus
                .iter_mut()
                .flat_map(|vcpu| &mut vcpu.samples)
                .for_each(|samples| samples.ept_violations = None);
        }

        let values = read_kvm(&self.kvm);
        let pages = values.as_ref().and_then(|values| pages(&values.gauges));
        let kvm = values.and_then(|values| {
            vcpus
                .iter()
                .try_fold(values.counters, |sum, vcpu| Some(stats::sum(sum, vcpu.kvm.as_ref()?)))
        });
        for (key, is_absent) in [("kvm", kvm.is_none()), ("pages", pages.is_none())] {
            if is_absent {
                explain(&[key], "it needs KVM's statistics descriptor, of Linux 5.15 or later");
            }
        }
        let threads = self
            .threads
            .times()
            .inspect_err(|error| explain(&["threads"], &format!("/proc: {error}")));

        let stats = Stats {
            format: stats::FORMAT,
            host: self.host,
            end: None,
            elapsed_ns: self.timeline.elapsed_ns(),
            memory_bytes: self.memory_bytes,
            kaslr: Some(self.kaslr.clone()),
            exits: Exits::default(),
            ept_violations: None,
            pages,
            kvm,
            vcpus,
            devices: sys::lock(&self.devices).iter().map(DeviceProbe::read).collect(),
            shares: self.shares.iter().map(ShareProbe::read).collect(),
            passthrough: sys::lock(&self.passthrough).iter().map(PassthroughProbe::read).collect(),
            threads: threads.ok().map(|threads| threads.into_iter().map(thread).collect()),
            timeline: self.timeline.stages(),
            phases: Vec::new(),
            sources: BTreeMap::new(),
            unavailable,
        };
        stats.summarized()
    }

    fn add_samples(&self, vcpus: &mut [stats::Vcpu]) -> Result<(), String> {
        let samples: Vec<_> =
            self.tracers.as_ref()?.iter().map(|tracer| tracer.lock().samples()).collect();
        // A software KVM can be loaded on a processor that needs none.
        let has_exited = vcpus.iter().any(|vcpu| {
            let in_kvm = vcpu.kvm.as_ref().and_then(|kvm| kvm.get("exits"));
            vcpu.exits.to_vmm.values().chain(in_kvm).any(|count| *count > 0)
        });
        if has_exited && samples.iter().all(|samples| samples.exits.is_empty()) {
            return Err("KVM's exit tracepoint opens on this host, but never fires".into());
        }
        vcpus.iter_mut().zip(samples).for_each(|(vcpu, samples)| vcpu.samples = Some(samples));
        Ok(())
    }
}

impl VcpuProbe {
    fn read(&self, id: u32) -> stats::Vcpu {
        let to_vmm = [("io".into(), self.to_vmm.io.get()), ("mmio".into(), self.to_vmm.mmio.get())];
        stats::Vcpu {
            id,
            exits: Exits { to_vmm: to_vmm.into(), ..Exits::default() },
            ept_violations: None,
            kvm: read_kvm(&self.kvm).map(|values| values.counters),
            samples: None,
        }
    }
}

fn read_kvm(file: &io::Result<StatsFile>) -> Option<Values> {
    file.as_ref().ok()?.read().ok()
}

fn pages(gauges: &Counts) -> Option<Pages> {
    let get = |name| gauges.get(name).copied();
    Some(Pages { size_4k: get("pages_4k")?, size_2m: get("pages_2m")?, size_1g: get("pages_1g")? })
}

fn thread((name, time): (String, CpuTime)) -> stats::Thread {
    let [total_ns, user_ns, system_ns, guest_ns] =
        [time.total, time.user, time.system, time.guest].map(nanos);
    stats::Thread { name, total_ns, user_ns, system_ns, guest_ns }
}

/// Whether a module's parameter is switched off.
fn is_off(path: &str) -> bool {
    fs::read(path).is_ok_and(|value| matches!(value.first(), Some(b'N' | b'0')))
}

/// Whether KVM marks the pages that it knows to be MMIO, so that later accesses are
/// misconfigurations. On AMD the mark is a reserved address bit, and a processor with all 52, such
/// as Zen 4, has none (`kvm_mmu_reset_all_pte_masks` in Linux).
pub(crate) fn marks_mmio_pages(virtualization: Virtualization) -> bool {
    let has_no_reserved_bit =
        virtualization == Virtualization::Svm && layout::address_limit() >= 1 << 52;
    !has_no_reserved_bit && !is_off("/sys/module/kvm/parameters/mmio_caching")
}

pub(crate) fn uses_shadow_paging(virtualization: Virtualization) -> bool {
    match virtualization {
        Virtualization::Vmx => is_off("/sys/module/kvm_intel/parameters/ept"),
        Virtualization::Svm => is_off("/sys/module/kvm_amd/parameters/npt"),
        Virtualization::Software => true,
    }
}

/// Empties the tracers' rings as they fill, on the control thread.
pub(crate) struct Drain(pub(crate) Arc<Meter>);

impl MutEventSubscriber for Drain {
    fn init(&mut self, ops: &mut EventOps) {
        for (index, tracer) in (0..).zip(self.0.tracers()) {
            // Should this fail, the vCPU empties the ring itself.
            let _ = ops.add(Events::with_data_raw(tracer.lock().fd(), index, EventSet::IN));
        }
    }

    fn process(&mut self, events: Events, _ops: &mut EventOps) {
        self.0.tracers()[events.data() as usize].drain();
    }
}
