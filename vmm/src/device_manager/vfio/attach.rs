//! Opens a VM's functions and maps its memory for them: before the guest starts, or beside its boot.

use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Once, OnceLock};
use std::thread::JoinHandle;

use turnstile_devices::bus::BusDevice;
use turnstile_devices::vfio::{Bar, Counters, DeferredFunction, Interface};

use super::dma::DmaRegions;
use super::function::{device_id, function_config, tell_kvm_of_group};
use super::resources::{GroupLeases, VfioResources};
use crate::device_manager::bus::DeviceBus;
use crate::device_manager::context::VmContext;
use crate::end::End;
use crate::error::{Context, Error};
use crate::kvm::KnownFile;
use crate::memory::{Collapser, Windows};
use crate::meter::{PassthroughProbe, Timeline};

/// The IOMMU groups that the guest boots with. They must be dropped after their functions.
#[derive(Default)]
pub(crate) struct BootGroups {
    tasks: Vec<JoinHandle<()>>,
    known_to_kvm: Vec<KnownFile>,
    leases: GroupLeases,
}

/// How far the start has come, and the register at which PID 1 asks for that.
struct Progress {
    unopened: AtomicUsize,
    is_mapped: Arc<OnceLock<bool>>,
    is_shown: Arc<AtomicBool>,
    usable: Once,
    timeline: Arc<Timeline>,
}

impl BootGroups {
    /// Puts the functions on the bus, and returns the ID and the slot of each.
    pub(in crate::device_manager) fn attach(
        &mut self,
        mut resources: VfioResources,
        dma: &DmaRegions,
        vm: &VmContext,
        bus: &mut DeviceBus,
        windows: &Windows,
        collapser: &mut Option<Collapser>,
    ) -> Result<Vec<(String, usize)>, Error> {
        let mut slots = Vec::new();
        if resources.functions.is_empty() {
            return Ok(slots);
        }
        let progress = Arc::new(Progress {
            unopened: resources.functions.len().into(),
            is_mapped: Arc::default(),
            is_shown: Arc::new((!resources.fast_start.probe).into()),
            usable: Once::new(),
            timeline: Arc::clone(&vm.timeline),
        });
        bus.platform
            .add_passthrough_register(Arc::clone(&progress) as _)
            .context("create a port")?;
        let (opening, all_opened) = mpsc::channel();
        let collapser = collapser.take();
        let map =
            mapping_task(&resources, dma.clone(), vm, collapser, all_opened, Arc::clone(&progress));
        let maps_in_background = resources.fast_start.memory && !resources.is_all_mapped();
        self.leases = std::mem::take(&mut resources.leases);
        for group in &self.leases.groups {
            self.known_to_kvm.extend(tell_kvm_of_group(group, vm)?);
        }

        let mut high_bars = windows.device_bars.iter().copied();
        for (index, claimed) in resources.functions.into_iter().enumerate() {
            let id = device_id(index);
            let (placeholder, deliver) = DeferredFunction::new(Arc::clone(&progress.is_shown));
            let slot = bus.add_function(&id, placeholder).context("plug in a device")?;
            bus.board.intx_slots.push(slot);
            let bars = place_bars(&claimed.host.bars, bus, &mut high_bars)
                .context("place a device's BARs")?;
            let counters = Arc::new(Counters::new(claimed.host.address, vm.threads.clone()));
            let function_config =
                function_config(vm, slot, bars, Arc::clone(&progress.is_mapped), &counters);
            vm.meter.add_device(&id, PassthroughProbe { pooled: claimed.is_pooled, counters });
            self.known_to_kvm.extend(claimed.tell_kvm(vm)?);

            // A function that is open already is not worth a thread.
            let opens_in_background = resources.fast_start.open && !claimed.is_open();
            let progress = Arc::clone(&progress);
            let opening = opening.clone();
            let open = move || {
                // The send fails only if the slot has gone, and the VM with it.
                let _ = deliver.send(claimed.open(function_config)?);
                if progress.unopened.fetch_sub(1, Ordering::Relaxed) == 1 {
                    progress.timeline.mark("device_open");
                }
                drop(opening);
                Ok(())
            };
            if opens_in_background {
                self.spawn(id.clone(), vm, open)?;
            } else {
                open()?;
            }
            slots.push((id, slot));
        }
        drop(opening);
        if maps_in_background {
            self.spawn("dma-map".into(), vm, map)?;
        } else {
            map()?;
        }
        Ok(slots)
    }

    /// Runs `task` in the background, and ends the VM if it fails.
    fn spawn(
        &mut self,
        name: String,
        vm: &VmContext,
        task: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let ending = Arc::clone(&vm.ending);
        let work = move || {
            ending.guard(|| {
                if let Err(error) = task() {
                    ending.declare(End::failed(error.to_string()));
                }
            });
        };
        self.tasks.push(vm.threads.spawn_for_set_up(name, work).context("start a thread")?);
        Ok(())
    }
}

impl Drop for BootGroups {
    fn drop(&mut self) {
        for task in self.tasks.drain(..) {
            // A task that panicked has ended the VM with that reason.
            let _ = task.join();
        }
    }
}

/// The task that maps the guest's memory for DMA. `all_opened` disconnects once each function has
/// been opened, or has failed to be.
fn mapping_task(
    resources: &VfioResources,
    dma: DmaRegions,
    vm: &VmContext,
    collapser: Option<Collapser>,
    all_opened: Receiver<Infallible>,
    progress: Arc<Progress>,
) -> impl FnOnce() -> Result<(), Error> + use<> {
    let containers = resources.containers();
    let unmapped: Vec<_> =
        containers.iter().filter(|it| !resources.has_ram_mapped(it)).cloned().collect();
    let is_populated = resources.pool_container.is_some();
    let threads = vm.threads.clone();
    let map = move || {
        if !is_populated {
            dma.populate(&threads, collapser)?;
        }
        // iommufd knows what it can map, and pins it, only once a device is attached.
        if containers.iter().any(|it| it.interface() == Interface::Iommufd) {
            let Err(_disconnected) = all_opened.recv();
        }
        for container in &unmapped {
            dma.check_width(container).map_err(io::Error::other)?;
            container.map_ram(&dma.ram)?;
        }
        for container in &containers {
            dma.map_pmem(container)?;
        }
        io::Result::Ok(())
    };
    move || {
        let mapped = turnstile_sys::catch_panic(map);
        if mapped.is_ok() {
            progress.timeline.mark("dma_mapped");
        }
        progress.is_mapped.get_or_init(|| mapped.is_ok());
        Ok(mapped.context("map the guest's memory for DMA")?)
    }
}

/// Gives each BAR its guest address. Those of large BARs are chosen already, and come from `high`.
fn place_bars(
    bars: &[Bar],
    bus: &mut DeviceBus,
    high: &mut impl Iterator<Item = u64>,
) -> io::Result<Vec<(Bar, u64)>> {
    let mut placed = Vec::new();
    for bar in bars {
        let address = if Windows::holds(bar) {
            high.next().ok_or(io::ErrorKind::OutOfMemory)?
        } else {
            bus.allocate_bar(bar.size)?
        };
        placed.push((*bar, address));
    }
    Ok(placed)
}

impl BusDevice for Progress {
    /// Gives 1 once all is ready, and shows the functions from then on.
    fn read(&self, _offset: u64, data: &mut [u8]) {
        if self.unopened.load(Ordering::Relaxed) == 0 && self.is_mapped.get() == Some(&true) {
            self.is_shown.store(true, Ordering::Relaxed);
            if let Some(first) = data.first_mut() {
                *first = 1;
            }
        }
    }

    fn write(&self, _offset: u64, _data: &[u8]) {
        self.usable.call_once(|| self.timeline.mark("device_usable"));
    }
}
