//! Puts a VM together, stage by stage.

use std::sync::{Arc, Mutex, Once};
use std::{io, mem};

use kvm_ioctls::Kvm;
use turnstile_devices::serial::FlowControl;
use turnstile_sys::threads::{Role, Threads};

use crate::agent::Agent;
use crate::arch::cpu::Template;
use crate::arch::{boot, layout};
use crate::brake::Brake;
use crate::control::{Running, Subscriber};
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::hot_plug::{Bay, Drivers, Occupant};
use crate::knobs::Knobs;
use crate::kvm::KvmVm;
use crate::kvm::stats::StatsFile;
use crate::machine::Machine;
use crate::memory::prefault::{self, SpareVcpu};
use crate::memory::{Memory, Windows};
use crate::meter::{
    Drain, Meter, RegionMap, SharedTracer, Sources, Tracepoints, Tracer, uses_shadow_paging,
};
use crate::passthrough::Socket;
use crate::plug::{Backplane, Plugged};
use crate::vcpu::{Vcpu, VcpuThread};
use crate::{Host, Prepared, Vm, console, host};

pub(crate) fn start(mut prepared: Prepared, is_paused: bool) -> Result<Vm, Error> {
    let timeline = Arc::clone(&prepared.timeline);
    let threads = prepared.sandbox.take().map(Threads::confined).transpose();
    let threads = threads.context("start a thread")?.unwrap_or_default();
    let new_latch = || EndLatch::new().map(Arc::new).context("create an event");
    let (ending, ended) = (new_latch()?, new_latch()?);
    let kvm = host::open_kvm()?;
    let windows = Windows::place(prepared.memory_bytes, &prepared.devices)
        .context("place pmem, the DAX windows and large BARs")?;
    let Memory { ram, mut collapser } =
        create_memory(&mut prepared, &windows, &threads).context("map the guest's memory")?;
    timeline.mark("memory");

    let vm = Arc::new(KvmVm::new(&kvm, &ram, &windows)?);
    timeline.mark("kvm");

    // Declared first, so that after an error it is dropped last.
    let attached;
    let mut machine =
        Machine::new(ram.clone(), Arc::clone(&vm) as _, prepared.transport, windows.bars.clone())
            .context("create the buses")?;
    let power_button = machine
        .add_power(Arc::clone(&ending), prepared.warm_reset_is_panic)
        .context("create the power button")?;
    let console_tail = Arc::default();
    let mut subscribers = add_console(&mut machine, &mut prepared, &console_tail, &ending)
        .context("create the console")?;
    let claim = mem::take(&mut prepared.devices.passthrough);
    let spare_vcpu = SpareVcpu::default();
    let backplane = Backplane {
        machine: &mut machine,
        memory: &ram,
        windows: &windows,
        threads: &threads,
        spare_vcpu: &spare_vcpu,
        ending: &ending,
    };
    let Plugged { devices, shares, trays, switchboard, vsock_file, vsock_linger } =
        backplane.plug(mem::take(&mut prepared.devices)).context("create a device")?;
    let mut last_sync = None;
    if prepared.is_linux() {
        last_sync = Some(machine.add_pid_1_ports(&devices).context("create the ports of PID 1")?);
    }
    let expect_agent = |it| Agent::new(it, Arc::clone(&ending), Arc::clone(&timeline));
    let agent = switchboard.filter(|_| prepared.has_agent).map(expect_agent).transpose();
    let agent = agent.context("create the agent's socket")?;
    let socket = Socket {
        machine: &mut machine,
        vm: &vm,
        ram: &ram,
        collapser: &mut collapser,
        windows: &windows,
        threads: &threads,
        timeline: &timeline,
        ending: &ending,
    };
    let late = agent.as_ref().filter(|_| prepared.may_get_more).map(|_| socket.for_later(&claim));
    let passthrough;
    (attached, passthrough) = socket.attach(claim)?;
    timeline.mark("devices");

    boot::load(&prepared, &machine.board(prepared.cpus), &ram).context("load the kernel")?;
    timeline.mark("kernel");

    let vcpus = create_vcpus(&kvm, &vm, &prepared, spare_vcpu).context("create a vCPU")?;
    for range in layout::ram(prepared.memory_bytes).filter(|_| prepared.backing.prefault) {
        prefault::map_for_guest(range, vcpus[0].fd()).context("prefault the guest's memory")?;
    }
    let probes = vcpus.iter().map(Vcpu::probe).collect();
    let brake = Arc::new(Brake::default());
    if is_paused {
        brake.apply();
    }
    let spawn = |vcpu: Vcpu| {
        vcpu.spawn(&threads, Arc::clone(&machine.buses), Arc::clone(&brake), Arc::clone(&ending))
    };
    let vcpus = vcpus
        .into_iter()
        .map(spawn)
        .collect::<io::Result<Vec<_>>>()
        .context("start a vCPU's thread")?;
    timeline.mark("vcpus");

    let host = Host::describe();
    let meter = Arc::new(Meter::new(Sources {
        host,
        uses_shadow_paging: uses_shadow_paging(host.virtualization),
        memory_bytes: prepared.memory_bytes,
        kaslr: prepared.kernel.kaslr(&prepared.cmdline),
        counting: prepared.counting,
        kvm: StatsFile::open(&vm.fd),
        vcpus: probes,
        tracers: attach_tracers(&prepared, host, &windows, &vcpus),
        devices: Mutex::new(devices),
        shares,
        passthrough: Mutex::new(passthrough),
        threads: threads.clone(),
        timeline: Arc::clone(&timeline),
    }));
    timeline.mark("counters");

    let bay = machine.pci_root().zip(late).map(|(root, late)| Bay {
        root,
        occupants: machine
            .slots
            .iter()
            .cloned()
            .map(|(id, slot)| (id, Occupant::Fixed { slot }))
            .collect(),
        late,
        drivers: Drivers::new(prepared.modules.take()),
        vm: Arc::clone(&vm),
        ram: ram.clone(),
        cpus: prepared.cpus,
        threads: threads.clone(),
        meter: Arc::clone(&meter),
        ending: Arc::clone(&ending),
    });
    let bay = Arc::new(Mutex::new(bay));
    subscribers.push(Box::new(Drain(Arc::clone(&meter))));
    let (limiters, boot_timer) =
        (mem::take(&mut machine.limiters), Arc::clone(&machine.buses.boot_timer));
    let running = Running {
        vcpus,
        brake: Arc::clone(&brake),
        subscribers,
        machine,
        bay: Arc::clone(&bay),
        attached,
        meter: Arc::clone(&meter),
        memory: ram,
        collapser,
        threads: threads.clone(),
        last_sync,
    };
    let latches = (Arc::clone(&ending), Arc::clone(&ended));
    let control = threads
        .spawn("control".into(), Role::Control, move || running.run(&latches.0, &latches.1))
        .context("start the control thread")?;
    Ok(Vm {
        ending,
        ended,
        power_button,
        brake,
        agent,
        bay,
        console_tail,
        meter,
        knobs: Knobs { limiters, trays, boot_timer },
        vsock_file: Mutex::new(vsock_file),
        vsock_linger,
        control: Some(control),
    })
}

fn create_memory(
    prepared: &mut Prepared,
    windows: &Windows,
    threads: &Threads,
) -> io::Result<Memory> {
    let windows = windows.all().map(|(window, ..)| Arc::clone(window)).collect();
    let files = mem::take(&mut prepared.devices.passthrough.ram);
    let mut memory =
        Memory::allocate(layout::ram(prepared.memory_bytes), prepared.backing, files, windows)?;
    if prepared.backing.prefault {
        prefault::populate(&memory.ram, threads)?;
        // All is in use now, so one look will do.
        if let Some(mut collapser) = memory.collapser.take() {
            collapser.scan();
        }
    }
    Ok(memory)
}

fn add_console(
    machine: &mut Machine,
    prepared: &mut Prepared,
    tail: &Arc<console::Tail>,
    ending: &Arc<EndLatch>,
) -> io::Result<Vec<Subscriber>> {
    let flow_control = if prepared.is_linux() { FlowControl::Rts } else { FlowControl::None };
    let output = console::Output::new(
        prepared.console_output.take(),
        prepared.drops_output,
        Arc::clone(ending),
    );
    let (first, timeline, tail) = (Once::new(), Arc::clone(&prepared.timeline), Arc::clone(tail));
    let limiter = Arc::clone(machine.limiters.entry("serial".into()).or_default());
    let serial = machine.add_serial(flow_control, move |byte| {
        first.call_once(|| timeline.mark("first_output"));
        tail.push(byte);
        if limiter.admits(1) {
            output.send(byte);
        }
    })?;
    let input = prepared.console_input.take().map(|source| console::Input::new(source, serial));
    Ok(input.into_iter().map(|input| Box::new(input) as _).collect())
}

fn create_vcpus(
    kvm: &Kvm,
    vm: &Arc<KvmVm>,
    prepared: &Prepared,
    spare: SpareVcpu,
) -> io::Result<Vec<Vcpu>> {
    let template = Template::new(kvm, vm, prepared.cpus, prepared.kernel.headers.entry)?;
    let create = |index| Vcpu::new(vm, index, &template);
    let vcpus = (0..prepared.cpus).map(create).collect::<io::Result<_>>()?;
    spare.provide(vm, || create(prepared.cpus).map(Vcpu::into_fd))?;
    Ok(vcpus)
}

/// A VM runs without them where it must, and its statistics give the reason.
fn attach_tracers(
    prepared: &Prepared,
    host: Host,
    windows: &Windows,
    vcpus: &[VcpuThread],
) -> Result<Vec<SharedTracer>, String> {
    let (points, regions) = (
        Tracepoints::find(prepared.counting, host)?,
        RegionMap::with_ram(prepared.memory_bytes).with_windows(windows),
    );
    vcpus
        .iter()
        .map(|vcpu| Tracer::attach(vcpu.id(), &points, &regions).map(SharedTracer::new))
        .collect()
}
