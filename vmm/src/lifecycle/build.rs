//! Makes a machine with its memory and its devices. No kernel is loaded, and nothing runs yet.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{io, mem};

use kvm_ioctls::Kvm;
use turnstile_devices::serial::FlowControl;
use turnstile_sys::Event;
use turnstile_sys::threads::{ReservedThread, Role, Threads};

use super::last_sync::LastSync;
use super::prepare::{PreparedDevice, Resources, window_requests};
use crate::DmaMap;
use crate::arch::{self, CpuModel, CpuOptions, Platform};
use crate::cmdline::only_panics_are_warm;
use crate::config::{CpuConfig, VmConfig, VsockHostSide};
use crate::console;
use crate::device_manager::vfio::VfioHotplug;
use crate::device_manager::{DeviceManager, GuestDrivers, VmContext};
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::host::Host;
use crate::kvm::{self, KvmVm, SpareVcpu};
use crate::memory::{self, Collapser, Layer, Memory, Windows};
use crate::meter::{Meter, MeterConfig};
use crate::snapshot::SavedGuest;
use crate::vcpu::{self, NewVcpus};

pub(super) struct Machine {
    pub(super) devices: Arc<DeviceManager>,
    pub(super) platform: Arc<Platform>,
    pub(super) vm: VmContext,
    pub(super) memory_bytes: u64,
    pub(super) guest: SavedGuest,
    /// Makes the guest's pages huge while it runs, where they do not come that way.
    pub(super) collapser: Option<Collapser>,
    pub(super) console_input: Option<console::Input>,
    pub(super) console_output: Arc<console::Output>,
    pub(super) power_button: Event,
    /// Readable while a pause waits for the vCPUs.
    pub(super) pausing: Arc<Event>,
    pub(super) vsock: Option<VsockHostSide>,
    /// `None` unless the guest is Linux.
    pub(super) last_sync: Option<Arc<LastSync>>,
    /// Whether the guest has a window, or may get one.
    pub(super) has_windows: bool,
    pub(super) has_agent: bool,
    pub(super) allows_hot_plug: bool,
    pub(super) vcpu_threads: Vec<ReservedThread>,
    pub(super) control_thread: ReservedThread,
    kvm: Kvm,
    cpu: CpuConfig,
    prefault: bool,
    spare_vcpu: SpareVcpu,
}

/// `layers` are the memory of the snapshot from which the machine is restored, if it is.
pub(super) fn build(
    config: &VmConfig,
    mut resources: Resources,
    layers: &[Layer],
) -> Result<Machine, Error> {
    let timeline = Arc::clone(&resources.timeline);
    let threads = match resources.sandbox.take() {
        Some(sandbox) => Threads::confined(sandbox).context("start a thread")?,
        None => Threads::default(),
    };
    // These threads start and confine themselves while this one waits for KVM.
    let vcpu_threads = (0..resources.cpus)
        .map(|index| threads.reserve(format!("vcpu{index}"), Role::Vcpu))
        .collect();
    let control_thread = threads.reserve("control".into(), Role::Control);
    let ending = Arc::new(EndLatch::new().context("create an event")?);
    let kvm = kvm::open()?;

    let is_linux = resources.guest.saved.linux_release.is_some();
    let memory_bytes = config.memory_bytes();
    let requests = window_requests(&resources.virtio);
    let windows =
        Windows::place(&config.ram_ranges(), &requests, &resources.passthrough.large_bar_sizes())
            .context("place pmem, the DAX windows and large BARs")?;
    let Memory { ram, mut collapser } =
        create_memory(config, &mut resources, &windows, layers, &threads)
            .context("map the guest's memory")?;
    timeline.mark("memory");

    let kvm_vm = Arc::new(KvmVm::new(&kvm, &ram, memory_bytes, &windows)?);
    if config.tracks_dirty_pages {
        kvm_vm.start_dirty_log().context("track dirty pages")?;
    }
    timeline.mark("kvm");

    let meter_config = MeterConfig {
        host: Host::describe(),
        memory_bytes,
        kaslr: resources.guest.saved.kaslr.clone(),
        counting: config.counting,
        threads: threads.clone(),
        timeline: Arc::clone(&timeline),
    };
    let meter = Arc::new(Meter::new(meter_config, &kvm_vm, &windows));
    let vm = VmContext {
        kvm_vm,
        ram,
        cpus: resources.cpus,
        is_linux,
        boots_plainly: config.boots_plainly,
        huge_pages: resources.backing.pages,
        is_sealed: resources.backing.sealed,
        threads,
        meter,
        timeline,
        ending,
    };

    let platform =
        Arc::new(Platform::new(Arc::clone(&vm.kvm_vm) as _).context("create the buses")?);
    let power_button = platform
        .add_power(
            vm.ram.clone(),
            Arc::clone(&vm.ending),
            only_panics_are_warm(&config.cmdline),
            config.boots_plainly,
        )
        .context("create the power button")?;
    let pausing = Arc::new(Event::new().context("create an event")?);
    let console_output = Arc::new(console::Output::new(
        resources.console_output,
        config.boots_plainly,
        &vm.ending,
        &pausing,
        &vm.timeline,
    ));
    let console_input = add_serial(&platform, &console_output, resources.console_input, is_linux)
        .context("create the console")?;

    let vfio_hotplug =
        VfioHotplug::new(&resources.passthrough, vm.ram.clone(), &windows, collapser.is_some());
    let drivers = GuestDrivers::new(resources.guest.modules);
    let devices = DeviceManager::new(
        vm.clone(),
        Arc::clone(&platform),
        config.transport,
        windows.bars.clone(),
        drivers,
        vfio_hotplug,
    )
    .context("create the buses")?;
    devices.add_limiter("serial", Arc::clone(&console_output.limiter));
    let pins_pmem = config.passthrough.dma_map == Some(DmaMap::RamAndPmem);
    let spare_vcpu = SpareVcpu::new(&vm.kvm_vm, pins_pmem);
    let vsock = add_virtio_devices(&devices, resources.virtio, &windows, &spare_vcpu)?;
    let mut last_sync = None;
    if is_linux {
        let register = Arc::new(LastSync::new(devices.virtio_counters()));
        platform
            .add_pid_1_registers(Arc::clone(&register) as _)
            .context("create the ports of PID 1")?;
        last_sync = Some(register);
    }
    devices.add_passthrough(resources.passthrough, &windows, &mut collapser)?;
    vm.timeline.mark("devices");

    Ok(Machine {
        devices: Arc::new(devices),
        platform,
        vm,
        memory_bytes,
        guest: resources.guest.saved,
        collapser,
        console_input,
        console_output,
        power_button,
        pausing,
        vsock,
        last_sync,
        has_windows: !requests.is_empty() || config.takes_any_device(),
        has_agent: config.agent,
        allows_hot_plug: config.allows_hot_plug(),
        vcpu_threads,
        control_thread,
        kvm,
        cpu: config.cpu.clone(),
        prefault: config.prefault,
        spare_vcpu,
    })
}

impl Machine {
    /// The processor that this host gives a new guest.
    pub(super) fn cpu_model(&self) -> Result<CpuModel, Error> {
        let options = CpuOptions {
            cpus: self.vm.cpus,
            smt: self.cpu.smt,
            template: &self.cpu.template,
            has_windows: self.has_windows,
        };
        CpuModel::new(&self.kvm, &options)
    }

    /// Creates the vCPUs in their reset state.
    pub(super) fn create_vcpus(&mut self, model: CpuModel) -> Result<NewVcpus, Error> {
        let spare = mem::take(&mut self.spare_vcpu);
        let vcpus =
            vcpu::create(model, &self.vm.kvm_vm, self.vm.cpus, spare).context("create a vCPU")?;
        if self.prefault {
            for range in arch::ram_ranges(self.memory_bytes) {
                kvm::prefault_for_guest(range, &vcpus.all[0].fd())
                    .context("prefault the guest's memory")?;
            }
        }
        Ok(vcpus)
    }
}

fn create_memory(
    config: &VmConfig,
    resources: &mut Resources,
    windows: &Windows,
    layers: &[Layer],
    threads: &Threads,
) -> io::Result<Memory> {
    let files = mem::take(&mut resources.passthrough.pool_ram);
    let mut memory =
        Memory::allocate(config.ram_ranges(), resources.backing, files, windows.all())?;
    if !layers.is_empty() {
        memory::load_layers(&memory.ram, layers, resources.backing)?;
    }
    if resources.backing.prefault {
        memory::populate(&memory.ram, threads)?;
        // Every page is in use now, so one scan finds them all.
        if let Some(mut collapser) = memory.collapser.take() {
            collapser.scan();
        }
    }
    Ok(memory)
}

fn add_serial(
    platform: &Platform,
    output: &Arc<console::Output>,
    input: Option<OwnedFd>,
    is_linux: bool,
) -> io::Result<Option<console::Input>> {
    let flow_control = if is_linux { FlowControl::Rts } else { FlowControl::None };
    let output = Arc::clone(output);
    let serial = platform.add_serial(flow_control, move |byte| output.send(byte))?;
    Ok(input.map(|source| console::Input::new(source, serial)))
}

/// Returns the host side of vsock, if the VM has that device.
fn add_virtio_devices(
    manager: &DeviceManager,
    devices: Vec<PreparedDevice>,
    windows: &Windows,
    spare_vcpu: &SpareVcpu,
) -> Result<Option<VsockHostSide>, Error> {
    let mut vsock = None;
    let mut next_window = 0;
    for PreparedDevice { id, opened, pci_slot, .. } in devices {
        let mut window = None;
        if opened.window.is_some() {
            window = Some(Arc::clone(windows.get(next_window)));
            next_window += 1;
        }
        if let Some(host_side) = manager.add_virtio(&id, opened, pci_slot, window, spare_vcpu)?
            && let Ok(host_side) = host_side.downcast()
        {
            vsock = Some(*host_side);
        }
    }
    Ok(vsock)
}
