//! Gives a machine, which has its snapshot's memory already, the rest of the saved state.

use std::sync::Arc;

use log::debug;
use turnstile_sys::Event;
use turnstile_sys::threads::Role;

use super::build::Machine;
use super::prepare::RestoreSource;
use crate::device_manager::VmContext;
use crate::error::{Context, Error};
use crate::meter::RestoreStart;
use crate::snapshot::Recorder;
use crate::vcpu::NewVcpus;

pub(super) fn restore(
    machine: &mut Machine,
    source: &mut RestoreSource,
) -> Result<NewVcpus, Error> {
    if let Some(server) = &mut source.page_server {
        server
            .take_over(&machine.vm.ram, machine.vm.huge_pages)
            .context("give the memory to the page-fault handler")?;
    }
    if let Some(recorder) = &mut source.recorder {
        recorder.watch(&machine.vm.ram);
    }
    let snapshot = &source.snapshot;
    let state = &snapshot.state;
    let model = machine.cpu_model()?.with_leaves(&state.kvm.leaves());
    let vcpus = machine.create_vcpus(model.map_err(|problem| snapshot.error(problem))?)?;

    let mut advanced = None;
    if source.advances_clock
        && let Some(time) = state.saved_at.and_then(|then| then.elapsed().ok())
    {
        advanced = Some(state.kvm.with_clock_advanced(time));
    }
    // The interrupt controllers come before the devices, which may interrupt.
    vcpus
        .registers
        .restore(advanced.as_ref().unwrap_or(&state.kvm))
        .map_err(|error| snapshot.error(error))?;
    machine.platform.restore(&state.platform).map_err(|error| snapshot.error(error))?;
    machine.devices.restore(&state.devices).map_err(|error| snapshot.error(error))?;
    machine.platform.renew_generation_id(&machine.vm.ram).context("renew the generation ID")?;
    machine.vm.timeline.mark("state");

    let ram = &machine.vm.ram;
    let mut start = RestoreStart::Copied;
    if source.maps_snapshot {
        start = RestoreStart::Mapped { is_recording: source.recorder.is_some() };
    }
    if let Some(working_set) = &source.working_set {
        working_set.populate(ram).context("read the snapshot's memory")?;
        working_set.map_for_guest(ram, &vcpus.all[0].fd()).context("map the working set")?;
        machine.vm.timeline.mark("working_set");
        let read = working_set.read().collect();
        start = RestoreStart::WorkingSet { read, written: working_set.written().collect() };
    }
    machine.vm.meter.add_restore(&machine.vm.kvm_vm, start);
    Ok(vcpus)
}

/// Starts the thread that records the working set. `commands` is the agent's event, if there is one.
pub(super) fn spawn_recorder(
    recorder: Recorder,
    commands: Option<Arc<Event>>,
    vm: &VmContext,
) -> Option<std::thread::JoinHandle<()>> {
    let VmContext { ram, threads, ending, .. } = vm.clone();
    let record = move || {
        if Recorder::wait(commands.as_deref(), &ending)? {
            threads.with_proc(move || recorder.record(&ram))??;
            debug!("the working set is recorded");
        }
        std::io::Result::Ok(())
    };
    let log_failure = |error: &std::io::Error| debug!("the working set is not recorded: {error}");
    let work = move || drop(record().inspect_err(log_failure));
    vm.threads.spawn("working-set".into(), Role::Control, work).inspect_err(log_failure).ok()
}
