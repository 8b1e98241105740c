//! Opens a VM's devices and maps its memory for them: before the guest starts, or beside its boot.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::thread::JoinHandle;

use turnstile_devices::GuestRam;
use turnstile_devices::bus::BusDevice;
use turnstile_devices::vfio::{Arrival, Bar, Counters, Function, Wiring};
use turnstile_sys::threads::Threads;

use super::claim::{Claimed, Holdings};
use super::reach::Reach;
use super::{Claim, Late};
use crate::End;
use crate::arch;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::kvm::{KnownGroup, KvmVm};
use crate::machine::Machine;
use crate::memory::{Collapser, WindowRequest, Windows};
use crate::meter::{PassthroughProbe, Timeline};

/// What passed-through devices plug into.
pub(crate) struct Socket<'a> {
    pub(crate) machine: &'a mut Machine,
    pub(crate) vm: &'a Arc<KvmVm>,
    pub(crate) ram: &'a GuestRam,
    pub(crate) collapser: &'a mut Option<Collapser>,
    pub(crate) windows: &'a Windows,
    pub(crate) threads: &'a Threads,
    pub(crate) timeline: &'a Arc<Timeline>,
    pub(crate) ending: &'a Arc<EndLatch>,
}

/// To be dropped after the machine, which has the devices open.
#[derive(Default)]
pub(crate) struct Attached {
    tasks: Vec<JoinHandle<()>>,
    _known_to_kvm: Vec<KnownGroup>,
    _holdings: Holdings,
}

/// How far the start has come. It is also the port at which PID 1 asks.
struct Progress {
    unopened: AtomicUsize,
    is_mapped: Arc<OnceLock<bool>>,
    is_shown: Arc<AtomicBool>,
    usable: Once,
    timeline: Arc<Timeline>,
}

impl Socket<'_> {
    pub(crate) fn attach(
        mut self,
        mut claim: Claim,
    ) -> Result<(Attached, Vec<(String, PassthroughProbe)>), Error> {
        let (mut attached, mut probes) = (Attached::default(), Vec::new());
        if claim.devices.is_empty() {
            return Ok((attached, probes));
        }
        let progress = Arc::new(Progress {
            unopened: claim.len().into(),
            is_mapped: Arc::default(),
            is_shown: Arc::new((!claim.fast_start.probe).into()),
            usable: Once::new(),
            timeline: Arc::clone(self.timeline),
        });
        self.machine
            .platform
            .add_passthrough_register(Arc::clone(&progress) as _)
            .context("create a port")?;
        let map = self.mapping(&claim, &progress);
        let maps_in_background = claim.fast_start.memory && !claim.is_all_mapped();
        attached._holdings = std::mem::take(&mut claim.holdings);
        let known = attached._holdings.groups.iter().map(|group| KnownGroup::new(self.vm, group));
        attached._known_to_kvm =
            known.collect::<io::Result<_>>().context("tell KVM of an IOMMU group")?;

        let mut high_bars = self.windows.device_bars.iter().copied();
        for (index, device) in claim.devices.into_iter().enumerate() {
            let (id, address) = (format!("vfio{index}"), device.host.address);
            let counters = Arc::new(Counters::new(address, self.threads.clone()));
            let (arrival, arrive) = Arrival::new(Arc::clone(&progress.is_shown));
            let slot = self.machine.add_function(&id, arrival).context("plug in a device")?;
            let bars =
                self.place(&device.host.bars, &mut high_bars).context("place a device's BARs")?;
            let is_mapped = Arc::clone(&progress.is_mapped);
            let wiring = wiring(self.vm, self.ending, slot, bars, is_mapped, &counters);
            probes
                .push((id.clone(), PassthroughProbe { pooled: device.pooled.is_some(), counters }));
            let progress = Arc::clone(&progress);
            // One from the pool is open already, and not worth a thread.
            let in_background = claim.fast_start.open && device.pooled.is_none();
            attached.tasks.extend(self.perform(id, in_background, move || {
                let function = open(device, wiring)
                    .map_err(|error| io::Error::other(format!("{address}: {error}")));
                // If the slot has gone, so has the VM.
                let _ = arrive.send(function.context("pass a device through")?);
                if progress.unopened.fetch_sub(1, Ordering::Relaxed) == 1 {
                    progress.timeline.mark("device_open");
                }
                Ok(())
            })?);
        }
        attached.tasks.extend(self.perform("dma-map".into(), maps_in_background, map)?);
        Ok((attached, probes))
    }

    /// What it takes to add devices once the guest runs.
    pub(crate) fn for_later(&self, claim: &Claim) -> Late {
        Late::new(claim.terms.clone(), self.reach(claim), self.collapser.is_some())
    }

    fn reach(&self, claim: &Claim) -> Reach {
        let mut pmem = Vec::new();
        for (request, window) in self.windows.iter() {
            if claim.terms.maps_pmem
                && let WindowRequest::Pmem { read_only, .. } = *request
            {
                pmem.push((Arc::clone(window), read_only));
            }
        }
        Reach { ram: self.ram.clone(), pmem }
    }

    /// The task that maps the guest's memory for DMA.
    fn mapping(
        &mut self,
        claim: &Claim,
        progress: &Arc<Progress>,
    ) -> impl FnOnce() -> Result<(), Error> + use<> {
        let containers = claim.containers();
        let unmapped: Vec<_> =
            containers.iter().filter(|it| !claim.has_ram_mapped(it)).cloned().collect();
        let (reach, threads, collapser) =
            (self.reach(claim), self.threads.clone(), self.collapser.take());
        let is_zeroed = claim.mapped.is_some();
        let map = move || {
            if !is_zeroed {
                reach.populate(&threads, collapser)?;
            }
            unmapped.iter().try_for_each(|container| container.map_ram(&reach.ram))?;
            containers.iter().try_for_each(|container| reach.map_pmem(container))
        };
        let progress = Arc::clone(progress);
        move || {
            let mapped = turnstile_sys::catch_panic(map);
            if mapped.is_ok() {
                progress.timeline.mark("dma_mapped");
            }
            progress.is_mapped.get_or_init(|| mapped.is_ok());
            mapped.context("map the guest's memory for DMA")
        }
    }

    fn place(
        &mut self,
        bars: &[Bar],
        high: &mut impl Iterator<Item = u64>,
    ) -> io::Result<Vec<(Bar, u64)>> {
        let place = |bar: &Bar| {
            let address = if Windows::holds(bar) {
                high.next().ok_or(io::ErrorKind::OutOfMemory)?
            } else {
                self.machine.allocate_bar(bar.size)?
            };
            Ok((*bar, address))
        };
        bars.iter().map(place).collect()
    }

    /// A task that fails in the background ends the VM.
    fn perform(
        &self,
        name: String,
        in_background: bool,
        task: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<Option<JoinHandle<()>>, Error> {
        if !in_background {
            return task().map(|()| None);
        }
        let ending = Arc::clone(self.ending);
        let fail = |ending: &EndLatch, error: Error| ending.declare(End::failed(error.to_string()));
        let work = move || ending.guard(|| task().unwrap_or_else(|error| fail(&ending, error)));
        self.threads.spawn_for_set_up(name, work).map(Some).context("start a thread")
    }
}

pub(super) fn wiring(
    vm: &Arc<KvmVm>,
    ending: &Arc<EndLatch>,
    slot: usize,
    bars: Vec<(Bar, u64)>,
    is_mapped: Arc<OnceLock<bool>>,
    counters: &Arc<Counters>,
) -> Wiring {
    let (ending, address) = (Arc::clone(ending), counters.address());
    Wiring {
        bars,
        intx: arch::intx_line(slot),
        hypervisor: Arc::clone(vm) as _,
        access: Arc::clone(vm) as _,
        is_mapped,
        counters: Arc::clone(counters),
        on_failure: Box::new(move |error| {
            let what = format!("cannot set up the interrupts of {address}: {error}");
            ending.declare(End::failed(what));
        }),
    }
}

pub(super) fn open(claimed: Claimed, wiring: Wiring) -> io::Result<Function> {
    let Claimed { host, group, pooled, .. } = claimed;
    let open_and_reset = || {
        let device = group.open_device(host.address)?;
        if host.can_reset { device.check_reset().map(|()| device) } else { Ok(device) }
    };
    Function::new(pooled.map_or_else(open_and_reset, Ok).map_err(io::Error::other)?, wiring)
}

impl Drop for Attached {
    fn drop(&mut self) {
        // The latch has the news of a panic.
        self.tasks.drain(..).for_each(|task| drop(task.join()));
    }
}

impl BusDevice for Progress {
    /// Gives 1 once all is ready, and shows the devices from then on.
    fn read(&self, _offset: u64, data: &mut [u8]) {
        if self.unopened.load(Ordering::Relaxed) == 0 && self.is_mapped.get() == Some(&true) {
            self.is_shown.store(true, Ordering::Relaxed);
            data.iter_mut().take(1).for_each(|byte| *byte = 1);
        }
    }

    fn write(&self, _offset: u64, _data: &[u8]) {
        self.usable.call_once(|| self.timeline.mark("device_usable"));
    }
}
