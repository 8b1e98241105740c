//! Puts a VM together, stage by stage.

use std::sync::{Arc, Mutex, Once};
use std::{io, mem};

use turnstile_devices::serial::FlowControl;
use turnstile_sys::Event;
use turnstile_sys::threads::{Role, Threads};

use crate::agent::Agent;
use crate::arch::{self, BootImage};
use crate::control::{Running, Subscriber};
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::hot_plug::{Bay, Drivers, Occupant};
use crate::knobs::Knobs;
use crate::kvm::{self, KvmVm, SpareVcpu};
use crate::last_sync::LastSync;
use crate::machine::Machine;
use crate::memory::{self, Memory, WindowRequest, Windows};
use crate::meter::{Meter, MeterConfig, TraceDrain};
use crate::passthrough::Socket;
use crate::plug::{Backplane, Plugged};
use crate::vcpu::{self, VcpuContext, Vcpus};
use crate::{Host, Prepared, Vm, console};

pub(crate) fn start(mut prepared: Prepared, is_paused: bool) -> Result<Vm, Error> {
    let timeline = Arc::clone(&prepared.timeline);
    let threads = prepared.sandbox.take().map(Threads::confined).transpose();
    let threads = threads.context("start a thread")?.unwrap_or_default();
    let new_latch = || EndLatch::new().map(Arc::new).context("create an event");
    let (ending, ended) = (new_latch()?, new_latch()?);
    let kvm = kvm::open()?;
    let windows = place_windows(&prepared).context("place pmem, the DAX windows and large BARs")?;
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
        .platform
        .add_power(ram.clone(), Arc::clone(&ending), prepared.warm_reset_is_panic)
        .context("create the power button")?;
    let console_tail = Arc::default();
    let pausing = Arc::new(Event::new().context("create an event")?);
    let output = Arc::new(console::Output::new(
        prepared.console_output.take(),
        prepared.drops_output,
        Arc::clone(&ending),
        Arc::clone(&pausing),
    ));
    let mut subscribers =
        add_console(&mut machine, &mut prepared, &console_tail, Arc::clone(&output))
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
        let port = last_sync.insert(Arc::new(LastSync::new(&devices)));
        machine
            .platform
            .add_pid_1_registers(Arc::clone(port) as _)
            .context("create the ports of PID 1")?;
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

    let image = BootImage {
        kernel: &prepared.kernel,
        initrd: prepared.initrd.as_ref().map(|initrd| initrd as _),
        cmdline: &prepared.cmdline,
        memory_bytes: prepared.memory_bytes,
        reserved_ram: &prepared.reserved_ram,
        board: &machine.board(prepared.cpus),
    };
    arch::load_boot_image(&image, &ram).context("load the kernel")?;
    timeline.mark("kernel");

    let vcpus = vcpu::create(&kvm, &vm, prepared.cpus, spare_vcpu).context("create a vCPU")?;
    prepared.kernel.set_entry_registers(vcpus[0].fd()).context("create a vCPU")?;
    for range in arch::ram_ranges(prepared.memory_bytes).filter(|_| prepared.backing.prefault) {
        kvm::prefault_for_guest(range, vcpus[0].fd()).context("prefault the guest's memory")?;
    }
    let config = MeterConfig {
        host: Host::describe(),
        memory_bytes: prepared.memory_bytes,
        kaslr: prepared.kernel.kaslr(&prepared.cmdline),
        counting: prepared.counting,
        threads: threads.clone(),
        timeline: Arc::clone(&timeline),
    };
    let meter = Arc::new(Meter::new(config, &vm, &windows));
    for probe in devices {
        meter.add_device(&probe.id, probe.counters);
    }
    for (id, probe) in shares {
        meter.add_device(&id, probe);
    }
    for (id, probe) in passthrough {
        meter.add_device(&id, probe);
    }
    let context = VcpuContext {
        platform: Arc::clone(&machine.platform),
        meter: Arc::clone(&meter),
        ending: Arc::clone(&ending),
        pausing,
        before_resume: Arc::new(move || output.flush()),
    };
    let vcpus = Arc::new(Vcpus::spawn(vcpus, &threads, context).context("start a vCPU's thread")?);
    timeline.mark("vcpus");

    meter.trace_vcpus(&vcpus.thread_ids());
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
    subscribers.push(Box::new(TraceDrain(Arc::clone(&meter))));
    let (limiters, boot_timer) =
        (mem::take(&mut machine.limiters), Arc::clone(&machine.platform.boot_timer));
    let running = Running {
        vcpus: Arc::clone(&vcpus),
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
    if !is_paused {
        vcpus.resume();
    }
    Ok(Vm {
        ending,
        ended,
        power_button,
        vcpus,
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
    let windows = windows.all();
    let files = mem::take(&mut prepared.devices.passthrough.ram);
    let mut memory = Memory::allocate(prepared.memory_bytes, prepared.backing, files, windows)?;
    if prepared.backing.prefault {
        memory::populate(&memory.ram, threads)?;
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
    output: Arc<console::Output>,
) -> io::Result<Vec<Subscriber>> {
    let flow_control = if prepared.is_linux() { FlowControl::Rts } else { FlowControl::None };
    let (first, timeline, tail) = (Once::new(), Arc::clone(&prepared.timeline), Arc::clone(tail));
    let limiter = Arc::clone(machine.limiters.entry("serial".into()).or_default());
    let serial = machine.platform.add_serial(flow_control, move |byte| {
        first.call_once(|| timeline.mark("first_output"));
        tail.push(byte);
        if limiter.admits(1) {
            output.send(byte);
        }
    })?;
    let input = prepared.console_input.take().map(|source| console::Input::new(source, serial));
    Ok(input.into_iter().map(|input| Box::new(input) as _).collect())
}

fn place_windows(prepared: &Prepared) -> io::Result<Windows> {
    let devices = &prepared.devices;
    let pmem = devices
        .pmem
        .iter()
        .map(|image| WindowRequest::Pmem { len: image.size(), read_only: image.is_read_only() });
    let dax = devices.shares.iter().filter_map(|share| share.connection.window_len());
    let requests: Vec<_> = pmem.chain(dax.map(|len| WindowRequest::Dax { len })).collect();
    let bars = devices.passthrough.bars().filter(|bar| Windows::holds(bar));
    Windows::place(prepared.memory_bytes, &requests, &bars.map(|bar| bar.size).collect::<Vec<_>>())
}
