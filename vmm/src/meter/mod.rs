//! The live counters of a VM, and how a snapshot is made of them.

mod devices;
mod phases;
mod regions;
mod restore;
mod sources;
mod timeline;
mod trace;

use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use devices::{BalloonProbe, DeviceStats, PassthroughProbe, Probe, ShareProbe};
use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use phases::Phases;
pub(crate) use regions::RegionMap;
use restore::RestoreProbe;
pub(crate) use restore::RestoreStart;
use rustix::thread::Pid;
use sources::Sources;
pub(crate) use sources::{MeterConfig, VcpuProbe};
pub(crate) use timeline::Timeline;
use trace::VcpuSampler;
pub use trace::{Counting, ExitWatch};
pub(crate) use trace::{Tracepoints, Tracer};
use turnstile_sys as sys;

use crate::kvm::{KvmVm, StatsFile};
use crate::memory::Windows;
use crate::stats::{Ending, Stats};
use crate::{End, arch};

pub(crate) struct Meter {
    sources: Arc<Sources>,
    phases: Phases,
    /// The snapshot that was taken when the VM ended.
    last: OnceLock<Stats>,
}

impl Meter {
    pub(crate) fn new(config: MeterConfig, vm: &KvmVm, windows: &Windows) -> Self {
        let ram = vm.memory.spans(0..usize::MAX);
        let ram = ram.map(|span| span.address.0..span.address.0 + span.byte_len() as u64);
        let regions = RegionMap::with_ram(ram).with_windows(windows);
        let sources = Sources {
            uses_shadow_paging: arch::uses_shadow_paging(config.host.virtualization),
            config,
            kvm: StatsFile::open(&vm.fd),
            vcpus: OnceLock::new(),
            regions,
            tracer: OnceLock::new(),
            devices: Mutex::default(),
            restore: Mutex::default(),
        };
        Self { sources: Arc::new(sources), phases: Phases::default(), last: OnceLock::new() }
    }

    pub(crate) fn accesses(&self) -> arch::Accesses {
        let mut accesses = arch::Accesses::default();
        for vcpu in self.sources.vcpus.get().into_iter().flatten() {
            vcpu.to_vmm.add_to(&mut accesses);
        }
        accesses
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.sources.config.memory_bytes
    }

    pub(crate) fn add_device(&self, id: &str, probe: impl Probe + 'static) {
        sys::lock(&self.sources.devices).push((id.into(), Box::new(probe)));
    }

    /// Removes a device, and its counts with it.
    pub(crate) fn remove_device(&self, id: &str) {
        sys::lock(&self.sources.devices).retain(|(other, _)| other != id);
    }

    pub(crate) fn add_restore(&self, vm: &Arc<KvmVm>, start: RestoreStart) {
        let probe = RestoreProbe { ram: vm.memory.clone(), vm: Arc::downgrade(vm), start };
        *sys::lock(&self.sources.restore) = Some(probe);
    }

    pub(crate) fn add_vcpus(&self, probes: Vec<VcpuProbe>) {
        self.sources.vcpus.get_or_init(|| probes);
    }

    /// Counts the exits of these vCPU threads by reason. Where the host does not allow that, the VM
    /// runs all the same, and its statistics say why.
    pub(crate) fn trace_vcpus(&self, threads: &[Pid]) {
        let attach = || {
            let points = Tracepoints::find(self.sources.config.counting, self.sources.config.host)?;
            Tracer::attach(threads, &points, &self.sources.regions)
        };
        if let Err(reason) = self.sources.tracer.get_or_init(attach) {
            log::debug!("exits are not counted by reason: {reason}");
        }
    }

    pub(crate) fn snapshot(&self) -> Stats {
        match self.last.get() {
            Some(last) => last.clone(),
            None => Stats { phases: self.phases.finished(), ..self.read(Sources::stats) },
        }
    }

    /// The devices' part of a snapshot.
    pub(crate) fn devices(&self) -> DeviceStats {
        self.read(Sources::device_stats)
    }

    /// Takes the snapshot that stands from now on, once `close_devices` has let their I/O complete.
    /// The guest's memory must still be mapped.
    pub(crate) fn finish(&self, end: &End, close_devices: impl FnOnce()) {
        // KVM drops all its mappings with a device's BAR.
        let pages = self.read(Sources::pages);
        close_devices();
        self.last.get_or_init(|| Stats { end: Some(Ending::of(end)), pages, ..self.snapshot() });
        sys::lock(&self.sources.restore).take();
    }

    pub(crate) fn mark_phase(&self, mark: u8, vcpu: u8) {
        if let Some(sampler) = self.samplers().get(usize::from(vcpu)) {
            sampler.forget_this_exit();
        }
        self.phases.mark(mark, vcpu.into(), || self.read(Sources::stats));
    }

    /// Has a vCPU that was kicked empty its own ring, if the control thread has fallen behind.
    pub(crate) fn drain_if_behind(&self, vcpu: u8) {
        if let Some(sampler) = self.samplers().get(usize::from(vcpu)) {
            sampler.count_kick();
        }
    }

    /// Reads on a thread whose sandbox allows it, or here if that thread could not start.
    fn read<T: Send + 'static>(&self, read: fn(&Sources) -> T) -> T {
        let sources = Arc::clone(&self.sources);
        let outcome = self.sources.config.threads.with_proc(move || read(&sources));
        outcome.unwrap_or_else(|_| read(&self.sources))
    }

    fn samplers(&self) -> &[VcpuSampler] {
        self.sources.tracer().map(Tracer::samplers).unwrap_or_default()
    }
}

/// Empties the samplers' rings as they fill, on the control thread.
pub(crate) struct TraceDrain(pub(crate) Arc<Meter>);

impl MutEventSubscriber for TraceDrain {
    fn init(&mut self, ops: &mut EventOps) {
        for (index, sampler) in (0..).zip(self.0.samplers()) {
            let readable = Events::with_data_raw(sampler.fd(), index, EventSet::IN);
            if let Err(error) = ops.add(readable) {
                log::debug!("vCPU {index} has to empty its own ring of samples: {error}");
            }
        }
    }

    fn process(&mut self, events: Events, _ops: &mut EventOps) {
        self.0.samplers()[events.data() as usize].drain();
    }
}
