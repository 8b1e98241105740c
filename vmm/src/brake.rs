//! Keeps the vCPUs out of the guest while a VM is paused.

use std::sync::{Condvar, Mutex, PoisonError};

use turnstile_sys as sys;

use crate::vcpu::Kicker;

#[derive(Default)]
pub(crate) struct Brake {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_applied: bool,
    /// The VM has ended, and its threads must be free to see that.
    is_removed: bool,
    /// The threads that are inside `KVM_RUN`, and so alive.
    inside: Vec<Kicker>,
}

/// A thread's leave to run its vCPU.
pub(crate) struct Pass<'a> {
    brake: &'a Brake,
    thread: Kicker,
    pub(crate) has_waited: bool,
}

impl Brake {
    /// Returns once no vCPU is in the guest. One that is serving an exit finishes that.
    pub(crate) fn apply(&self) {
        let mut state = sys::lock(&self.state);
        state.is_applied = !state.is_removed;
        // SAFETY: a thread takes itself off the list before it ends, which needs the lock.
        state.inside.iter().for_each(|thread| unsafe { thread.kick() });
        drop(self.changed.wait_while(state, |state| state.is_applied && !state.inside.is_empty()));
    }

    pub(crate) fn release(&self) {
        sys::lock(&self.state).is_applied = false;
        self.changed.notify_all();
    }

    /// Releases it for good.
    pub(crate) fn remove(&self) {
        sys::lock(&self.state).is_removed = true;
        self.release();
    }

    /// Waits while it is applied.
    pub(crate) fn pass(&self) -> Pass<'_> {
        let (state, thread) = (sys::lock(&self.state), Kicker::of_this_thread());
        let has_waited = state.is_applied;
        let state = self.changed.wait_while(state, |state| state.is_applied);
        state.unwrap_or_else(PoisonError::into_inner).inside.push(thread);
        Pass { brake: self, thread, has_waited }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = sys::lock(&self.brake.state);
        state.inside.retain(|thread| *thread != self.thread);
        if state.is_applied {
            self.brake.changed.notify_all();
        }
    }
}
