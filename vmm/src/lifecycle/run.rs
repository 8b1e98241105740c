//! Gives the threads of a machine their work, once its guest is in place.

use std::sync::{Arc, Mutex};

use super::build::Machine;
use super::control::ControlThread;
use super::prepare::RestoreSource;
use super::restore::spawn_recorder;
use crate::agent::Agent;
use crate::config::VmConfig;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::pause::{self, RunState};
use crate::snapshot::{History, SnapshotSource, Snapshotter};
use crate::vcpu::{NewVcpus, VcpuContext, Vcpus};
use crate::vm::Vm;

pub(super) fn run(
    machine: Machine,
    vcpus: NewVcpus,
    config: VmConfig,
    restored: Option<RestoreSource>,
    state: RunState,
) -> Result<Vm, Error> {
    let Machine { devices, platform, vm, .. } = machine;
    let ended = Arc::new(EndLatch::new().context("create an event")?);
    let mut agent = None;
    let mut vsock_linger = None;
    let mut vsock_file = None;
    let mut vsock_listeners = None;
    if let Some(vsock) = machine.vsock {
        vsock_listeners = Some(vsock.listeners.clone());
        if machine.has_agent {
            let listening =
                Agent::new(vsock.listeners, Arc::clone(&vm.ending), Arc::clone(&vm.timeline))
                    .context("create the agent's socket")?;
            if let Some(source) = &restored {
                listening.announce_restore(&source.interfaces).context("reseed the guest")?;
            }
            agent = Some(listening);
        }
        vsock_linger = Some(vsock.linger);
        vsock_file = vsock.socket_file;
    }

    let is_restored = restored.is_some();
    let mut history = History::of_boot(config.tracks_dirty_pages);
    let mut recording = None;
    if let Some(RestoreSource { snapshot, recorder, page_server, .. }) = restored {
        history.set_origin(snapshot.layers.clone(), page_server, vm.ram.page_count());
        if let Some(recorder) = recorder {
            let commands = agent.as_ref().map(Agent::watch_commands).transpose();
            recording = spawn_recorder(recorder, commands.context("create an event")?, &vm);
        }
    }
    let source = SnapshotSource {
        config,
        guest: machine.guest,
        vm: Arc::clone(&vm.kvm_vm),
        registers: vcpus.registers,
        platform: Arc::clone(&platform),
        devices: Arc::clone(&devices),
    };
    let snapshotter = Arc::new(Snapshotter::new(source, history, Arc::clone(&vm.ending)));

    let boot_timer = Arc::clone(&platform.boot_timer);
    let keyboard = platform.keyboard();
    let console_output = machine.console_output;
    let console_tail = Arc::clone(&console_output.tail);
    let context = VcpuContext {
        platform,
        meter: Arc::clone(&vm.meter),
        ending: Arc::clone(&vm.ending),
        pausing: machine.pausing,
        has_windows: machine.has_windows,
        before_resume: Arc::new(move || console_output.flush()),
    };
    let vcpus = Arc::new(
        Vcpus::spawn(vcpus.all, machine.vcpu_threads, context).context("start a vCPU's thread")?,
    );
    vm.timeline.mark("vcpus");
    vm.meter.trace_vcpus(&vcpus.thread_ids());
    vm.timeline.mark("counters");

    let (pause, pause_server) = pause::channel(&vcpus, &devices, &vm.ending, state, is_restored)
        .context("create an event")?;
    let control = ControlThread {
        vcpus,
        devices: Arc::clone(&devices),
        vm: vm.clone(),
        ended: Arc::clone(&ended),
        pause_server,
        console_input: machine.console_input,
        collapser: machine.collapser,
        last_sync: machine.last_sync,
        snapshotter: Arc::clone(&snapshotter),
        recording,
    };
    let (control, _) = machine
        .control_thread
        .run(move || control.run(state))
        .context("start the control thread")?;
    Ok(Vm {
        ending: vm.ending,
        ended,
        allows_hot_plug: machine.allows_hot_plug,
        devices,
        pause,
        snapshotter,
        agent,
        power_button: machine.power_button,
        keyboard,
        boot_timer,
        console_tail,
        meter: vm.meter,
        vsock_file: Mutex::new(vsock_file),
        vsock_linger,
        vsock_listeners,
        control: Some(control),
    })
}
