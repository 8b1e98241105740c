//! Where a queue's notifications go: to an eventfd, or to a handler on the vCPU that sent them.

use std::sync::{Arc, Mutex, RwLock};

use turnstile_sys::{self as sys, Event};

use crate::hypervisor::{Doorbell, Hypervisor};

/// Serves a queue on the thread of the vCPU that has rung its doorbell.
pub(crate) trait KickHandler: Send + Sync {
    /// Returns false if the queue's own thread must take the notification.
    /// The vCPU cannot run meanwhile, so this leaves whatever is known to block to that thread.
    fn serve(&self) -> bool;
}

/// One queue's doorbell. Without a handler the hypervisor raises the event by itself.
pub struct Notifier {
    event: Arc<Event>,
    /// A vhost-user server has none: its frontend deals with the doorbell.
    hypervisor: Option<Arc<dyn Hypervisor>>,
    /// Apart from `route`, whose lock is held while the hypervisor waits for the vCPUs.
    handler: RwLock<Option<Arc<dyn KickHandler>>>,
    route: Mutex<Route>,
}

#[derive(Clone, Copy, Default)]
struct Route {
    doorbell: Option<Doorbell>,
    has_handler: bool,
}

impl Route {
    fn in_hypervisor(self) -> Option<Doorbell> {
        if self.has_handler { None } else { self.doorbell }
    }
}

impl Notifier {
    pub(crate) fn new(event: Arc<Event>, hypervisor: Option<Arc<dyn Hypervisor>>) -> Arc<Self> {
        Arc::new(Self { event, hypervisor, handler: RwLock::default(), route: Mutex::default() })
    }

    pub(crate) fn event(&self) -> &Event {
        &self.event
    }

    /// Takes a notification that the hypervisor did not.
    pub(crate) fn kick(&self) {
        if !sys::read(&self.handler).as_ref().is_some_and(|handler| handler.serve()) {
            self.event.raise();
        }
    }

    /// Moves the doorbell.
    pub(crate) fn place(&self, doorbell: Option<Doorbell>) {
        self.reroute(|route| route.doorbell = doorbell);
    }

    /// Has `handler` take the notifications, or else the event. On return the previous handler
    /// has been dropped. The hypervisor may take milliseconds for the change.
    pub(crate) fn set_handler(&self, handler: Option<Arc<dyn KickHandler>>) {
        let has_handler = handler.is_some();
        *sys::write(&self.handler) = handler;
        self.reroute(|route| route.has_handler = has_handler);
    }

    fn reroute(&self, change: impl FnOnce(&mut Route)) {
        let Some(hypervisor) = &self.hypervisor else { return };
        let mut route = sys::lock(&self.route);
        let old = route.in_hypervisor();
        change(&mut route);
        if old == route.in_hypervisor() {
            return;
        }
        // A failure is the guest's doing, by overlapping two BARs. It costs speed alone, since
        // the write then arrives at `kick`.
        if let Some(old) = old {
            let _ = hypervisor.detach_doorbell(old, &self.event);
        }
        if let Some(new) = route.in_hypervisor() {
            let _ = hypervisor.attach_doorbell(new, &self.event);
        }
    }
}
