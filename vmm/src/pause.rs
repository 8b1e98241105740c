//! Pauses and resumes a VM: its vCPUs and its virtio devices.
//!
//! The control thread does the work, because the caller's seccomp filter may not let it stop and
//! start devices. That also keeps a pause, a resume and the VM's end from overlapping.
//!
//! A suspended device has finished or put back all that it took from its queues, raised the
//! interrupts that it owed, and ended its threads. It does not touch the guest's memory until the
//! VM resumes.
//!
//! - A disk completes its requests. Those that a rate limit holds start at once, and their debt
//!   delays later ones.
//! - A network device puts unused buffers and an unsent frame back. New frames wait in the tap.
//! - vsock keeps its connections and their data, and its callers wait.
//! - A vhost-user server gives each ring back once its requests are done. A disk's requests are
//!   waited for first, since QEMU's server would not wait by itself.
//! - A device that needs a reset stays stopped, and a passed-through device is not stopped at all.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use log::debug;
use turnstile_sys::{self as sys, Event};

use crate::device_manager::DeviceManager;
use crate::end::{End, EndLatch};
use crate::error::{Context, Error};
use crate::vcpu::Vcpus;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunState {
    Paused,
    Running,
}

struct Request {
    state: RunState,
    reply: mpsc::SyncSender<io::Result<()>>,
}

/// The side of the VM's owner.
pub(crate) struct PauseClient {
    requests: mpsc::Sender<Request>,
    /// Locked for the whole of a request, and of a snapshot.
    state: Mutex<ClientState>,
    wake: Arc<Event>,
}

struct ClientState {
    wanted: RunState,
    /// The vCPUs of a VM that booted paused, until the first request. No device is suspended then,
    /// so the guest can start without a detour through the control thread.
    unstarted: Weak<Vcpus>,
}

/// The side of the control thread, which drops it when the VM ends.
pub(crate) struct PauseServer {
    requests: mpsc::Receiver<Request>,
    wake: Arc<Event>,
    vcpus: Arc<Vcpus>,
    devices: Arc<DeviceManager>,
    ending: Arc<EndLatch>,
}

pub(crate) fn channel(
    vcpus: &Arc<Vcpus>,
    devices: &Arc<DeviceManager>,
    ending: &Arc<EndLatch>,
    wanted: RunState,
    is_restored: bool,
) -> io::Result<(PauseClient, PauseServer)> {
    let (sender, receiver) = mpsc::channel();
    let is_unstarted = wanted == RunState::Paused && !is_restored;
    let unstarted = if is_unstarted { Arc::downgrade(vcpus) } else { Weak::new() };
    let state = Mutex::new(ClientState { wanted, unstarted });
    let client = PauseClient { requests: sender, state, wake: Arc::new(Event::new()?) };
    let server = PauseServer {
        requests: receiver,
        wake: Arc::clone(&client.wake),
        vcpus: Arc::clone(vcpus),
        devices: Arc::clone(devices),
        ending: Arc::clone(ending),
    };
    Ok((client, server))
}

impl PauseClient {
    /// Returns once the VM is in `state`, or is ending.
    pub(crate) fn set(&self, state: RunState) -> Result<(), Error> {
        let mut current = sys::lock(&self.state);
        current.wanted = state;
        if let Some(vcpus) = std::mem::take(&mut current.unstarted).upgrade()
            && state == RunState::Running
        {
            vcpus.resume();
            return Ok(());
        }
        self.request(state)
    }

    /// The state that the VM's owner has last asked for.
    pub(crate) fn state(&self) -> RunState {
        sys::lock(&self.state).wanted
    }

    /// Pauses the VM, unless it is ending. Nobody can resume it while the result lives.
    pub(crate) fn hold(&self) -> Result<PauseHold<'_>, Error> {
        let mut hold = PauseHold { client: self, state: sys::lock(&self.state) };
        hold.state.unstarted = Weak::new();
        self.request(RunState::Paused)?;
        Ok(hold)
    }

    fn request(&self, state: RunState) -> Result<(), Error> {
        let (reply, answer) = mpsc::sync_channel(1);
        if self.requests.send(Request { state, reply }).is_ok() {
            self.wake.raise();
        }
        if let Ok(outcome) = answer.recv() {
            outcome.context("suspend the devices")?;
        }
        Ok(())
    }
}

/// Keeps a VM paused. Dropping it resumes a VM that was running.
pub(crate) struct PauseHold<'a> {
    client: &'a PauseClient,
    state: MutexGuard<'a, ClientState>,
}

impl PauseHold<'_> {
    pub(crate) fn stay_paused(mut self) {
        self.state.wanted = RunState::Paused;
    }
}

impl Drop for PauseHold<'_> {
    fn drop(&mut self) {
        if self.state.wanted == RunState::Running {
            // A resume reports no error: one that fails ends the VM.
            let _ = self.client.request(RunState::Running);
        }
    }
}

impl PauseServer {
    fn pause(&self) -> io::Result<()> {
        // The vCPUs stop first, so that the guest makes no new requests.
        self.vcpus.pause();
        self.devices.suspend()?;
        debug!("the devices are suspended");
        Ok(())
    }

    /// A guest would wait for ever for a device that stays suspended, so that ends the VM.
    pub(crate) fn resume(&self) {
        match self.devices.resume() {
            Ok(()) => self.vcpus.resume(),
            Err(error) => self.ending.declare(End::failed(error.to_string())),
        }
    }
}

impl MutEventSubscriber for PauseServer {
    fn init(&mut self, ops: &mut EventOps) {
        if let Err(error) = ops.add(Events::new(self.wake.eventfd(), EventSet::IN)) {
            self.ending.declare(End::failed(format!("the control thread cannot wait: {error}")));
        }
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.wake.take();
        for request in self.requests.try_iter() {
            let outcome = match request.state {
                RunState::Paused => self.pause(),
                RunState::Running => {
                    self.resume();
                    Ok(())
                }
            };
            // The client waits for this reply, so the send cannot fail.
            let _ = request.reply.send(outcome);
        }
    }
}
