//! The control thread: it serves a running VM's slow events, and takes the VM apart at its end.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use log::debug;
use turnstile_sys::threads::Role;

use super::last_sync::LastSync;
use crate::console;
use crate::device_manager::{DeviceManager, VmContext};
use crate::end::{End, EndLatch};
use crate::memory::Collapser;
use crate::meter::TraceDrain;
use crate::pause::{PauseServer, RunState};
use crate::snapshot::Snapshotter;
use crate::vcpu::Vcpus;

type Subscriber = Box<dyn MutEventSubscriber>;

pub(super) struct ControlThread {
    pub(super) vcpus: Arc<Vcpus>,
    pub(super) devices: Arc<DeviceManager>,
    pub(super) vm: VmContext,
    /// Declared once all of the VM has stopped.
    pub(super) ended: Arc<EndLatch>,
    pub(super) pause_server: PauseServer,
    pub(super) console_input: Option<console::Input>,
    pub(super) collapser: Option<Collapser>,
    pub(super) last_sync: Option<Arc<LastSync>>,
    pub(super) snapshotter: Arc<Snapshotter>,
    /// The thread that records a restored guest's working set.
    pub(super) recording: Option<JoinHandle<()>>,
}

impl ControlThread {
    pub(super) fn run(self, state: RunState) {
        let Self { vcpus, devices, vm, ended, .. } = self;
        if state == RunState::Running {
            self.pause_server.resume();
        }
        let collapsing = self.collapser.and_then(|collapser| spawn_collapser(collapser, &vm));
        let mut subscribers: Vec<Subscriber> = vec![
            Box::new(WakeAtEnd(Arc::clone(&vm.ending))),
            Box::new(self.pause_server),
            Box::new(TraceDrain(Arc::clone(&vm.meter))),
        ];
        if let Some(input) = self.console_input {
            subscribers.push(Box::new(input));
        }
        vm.ending.guard(|| {
            if let Err(error) = serve_until_end(subscribers, &vm.ending) {
                vm.ending.declare(End::failed(format!("the control thread failed: {error}")));
            }
        });

        ended.guard(|| {
            self.snapshotter.close();
            vcpus.stop();
            if let Some(thread) = self.recording {
                // A panic there has been printed, and costs only the record.
                let _ = thread.join();
            }
            let mut end = vm.ending.wait().clone();
            if let Some(last_sync) = self.last_sync {
                end = last_sync.check_end(end, || vm.meter.devices().shares);
            }
            vm.meter.finish(&end, || devices.close());
            debug!("the VM has ended: {end}");
            ended.declare(end);
        });
        if let Some(thread) = collapsing {
            // The VM has its end already, and a panic there has been printed.
            let _ = thread.join();
        }
    }
}

fn spawn_collapser(collapser: Collapser, vm: &VmContext) -> Option<JoinHandle<()>> {
    let ending = Arc::clone(&vm.ending);
    vm.threads
        .spawn("collapse".into(), Role::Control, move || collapser.run(ending.fd()))
        .inspect_err(|error| debug!("the guest keeps small pages, for want of a thread: {error}"))
        .ok()
}

fn serve_until_end(
    subscribers: Vec<Subscriber>,
    ending: &EndLatch,
) -> Result<(), event_manager::Error> {
    const FOR_EVER: i32 = -1;
    let mut manager = EventManager::<Subscriber>::new()?;
    for subscriber in subscribers {
        manager.add_subscriber(subscriber);
    }
    while ending.get().is_none() {
        let milliseconds = match ending.time_left() {
            Some(left) => i32::try_from(left.as_millis()).unwrap_or(i32::MAX),
            None => FOR_EVER,
        };
        if milliseconds == 0 {
            ending.declare(End::Panic);
        } else {
            manager.run_with_timeout(milliseconds)?;
        }
    }
    Ok(())
}

/// Ends the control thread's wait when the end is declared, or the guest reports a panic.
struct WakeAtEnd(Arc<EndLatch>);

impl MutEventSubscriber for WakeAtEnd {
    fn init(&mut self, ops: &mut EventOps) {
        for fd in [self.0.fd(), self.0.report_fd()] {
            let once = EventSet::IN | EventSet::ONE_SHOT;
            if let Err(error) = ops.add(Events::new_raw(fd.as_raw_fd(), once)) {
                self.0.declare(End::failed(format!("the control thread cannot wait: {error}")));
            }
        }
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {}
}
