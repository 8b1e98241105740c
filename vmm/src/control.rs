//! The control thread: it serves the slow devices, and takes the VM apart when that ends.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use turnstile_devices::GuestRam;
use turnstile_sys as sys;
use turnstile_sys::threads::{Role, Threads};

use crate::End;
use crate::end::EndLatch;
use crate::hot_plug::Bay;
use crate::last_sync::LastSync;
use crate::machine::Machine;
use crate::memory::Collapser;
use crate::meter::Meter;
use crate::passthrough::Attached;
use crate::vcpu::Vcpus;

pub(crate) type Subscriber = Box<dyn MutEventSubscriber + Send>;

/// All that runs, in the order in which it stops.
pub(crate) struct Running {
    pub(crate) vcpus: Arc<Vcpus>,
    pub(crate) subscribers: Vec<Subscriber>,
    pub(crate) machine: Machine,
    pub(crate) bay: Arc<Mutex<Option<Bay>>>,
    pub(crate) attached: Attached,
    pub(crate) meter: Arc<Meter>,
    pub(crate) memory: GuestRam,
    pub(crate) collapser: Option<Collapser>,
    pub(crate) threads: Threads,
    /// `None` unless the guest is Linux.
    pub(crate) last_sync: Option<Arc<LastSync>>,
}

impl Running {
    /// Runs the VM until `ending` is declared, and declares `ended` once all of it has stopped.
    pub(crate) fn run(self, ending: &Arc<EndLatch>, ended: &EndLatch) {
        let Self {
            vcpus,
            subscribers,
            machine,
            bay,
            attached,
            meter,
            memory,
            collapser,
            threads,
            last_sync,
        } = self;
        // Without it the guest runs on, with small pages.
        let collapsing = collapser.and_then(|collapser| {
            let ending = Arc::clone(ending);
            threads.spawn("collapse".into(), Role::Control, move || collapser.run(ending.fd())).ok()
        });
        ending.guard(|| {
            if let Err(error) = serve(subscribers, ending) {
                ending.declare(End::failed(format!("the control thread failed: {error}")));
            }
        });
        vcpus.stop();
        let mut end = ending.wait().clone();
        if let Some(last_sync) = last_sync {
            end = last_sync.judge(end, &meter.devices().shares);
        }
        ended.guard(|| {
            meter.finish(&end, || {
                // Whoever has the bay may be waiting for the agent, until its device has gone.
                machine.close();
                drop((sys::lock(&bay).take(), attached));
            });
        });
        ended.declare(end);
        drop((memory, collapsing.map(JoinHandle::join)));
    }
}

fn serve(subscribers: Vec<Subscriber>, ending: &Arc<EndLatch>) -> Result<(), event_manager::Error> {
    let mut manager = EventManager::<Subscriber>::new()?;
    manager.add_subscriber(Box::new(WakeAtEnd(Arc::clone(ending))));
    for subscriber in subscribers {
        manager.add_subscriber(subscriber);
    }
    while ending.get().is_none() {
        match ending.time_left().map(|left| i32::try_from(left.as_millis()).unwrap_or(i32::MAX)) {
            Some(0) => ending.declare(End::Panic),
            milliseconds => drop(manager.run_with_timeout(milliseconds.unwrap_or(-1))?),
        }
    }
    Ok(())
}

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
