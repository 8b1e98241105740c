//! Gives the threads of a machine their work, once its guest is in place.

use std::sync::{Arc, Mutex};

use super::build::Machine;
use super::control::ControlThread;
use crate::agent::Agent;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::pause;
use crate::vcpu::{Vcpu, VcpuContext, Vcpus};
use crate::vm::Vm;

pub(super) fn run(machine: Machine, vcpus: Vec<Vcpu>, is_paused: bool) -> Result<Vm, Error> {
    let Machine { devices, platform, vm, .. } = machine;
    let ended = Arc::new(EndLatch::new().context("create an event")?);
    let mut agent = None;
    let mut vsock_linger = None;
    let mut vsock_file = None;
    if let Some(vsock) = machine.vsock {
        if machine.has_agent {
            let listening =
                Agent::new(vsock.listeners, Arc::clone(&vm.ending), Arc::clone(&vm.timeline));
            agent = Some(listening.context("create the agent's socket")?);
        }
        vsock_linger = Some(vsock.linger);
        vsock_file = vsock.socket_file;
    }

    let boot_timer = Arc::clone(&platform.boot_timer);
    let console_output = machine.console_output;
    let console_tail = Arc::clone(&console_output.tail);
    let context = VcpuContext {
        platform,
        meter: Arc::clone(&vm.meter),
        ending: Arc::clone(&vm.ending),
        pausing: machine.pausing,
        before_resume: Arc::new(move || console_output.flush()),
    };
    let vcpus = Arc::new(
        Vcpus::spawn(vcpus, machine.vcpu_threads, context).context("start a vCPU's thread")?,
    );
    vm.timeline.mark("vcpus");
    vm.meter.trace_vcpus(&vcpus.thread_ids());
    vm.timeline.mark("counters");

    let (pause, pause_server) =
        pause::channel(&vcpus, &devices, &vm.ending, is_paused).context("create an event")?;
    let control = ControlThread {
        vcpus,
        devices: Arc::clone(&devices),
        vm: vm.clone(),
        ended: Arc::clone(&ended),
        pause_server,
        console_input: machine.console_input,
        collapser: machine.collapser,
        last_sync: machine.last_sync,
    };
    let (control, _) = machine
        .control_thread
        .run(move || control.run(is_paused))
        .context("start the control thread")?;
    Ok(Vm {
        ending: vm.ending,
        ended,
        allows_hot_plug: machine.allows_hot_plug,
        devices,
        pause,
        agent,
        power_button: machine.power_button,
        boot_timer,
        console_tail,
        meter: vm.meter,
        vsock_file: Mutex::new(vsock_file),
        vsock_linger,
        control: Some(control),
    })
}
