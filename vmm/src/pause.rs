//! Pauses and resumes a VM: its vCPUs and its virtio devices.
//!
//! The control thread does the work, because the caller's seccomp filter may not let it stop and
//! start devices. That also keeps a pause, a resume and the VM's end from overlapping.

use std::io;
use std::sync::{Arc, Mutex, Weak, mpsc};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use log::debug;
use turnstile_sys::{self as sys, Event};

use crate::device_manager::DeviceManager;
use crate::end::{End, EndLatch};
use crate::error::{Context, Error};
use crate::vcpu::Vcpus;

#[derive(Clone, Copy)]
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
    /// The vCPUs of a VM that started paused, until the first request. No device is suspended then,
    /// so the guest can start without a detour through the control thread.
    unstarted: Mutex<Weak<Vcpus>>,
    wake: Arc<Event>,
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
    is_paused: bool,
) -> io::Result<(PauseClient, PauseServer)> {
    let (sender, receiver) = mpsc::channel();
    let unstarted = Mutex::new(if is_paused { Arc::downgrade(vcpus) } else { Weak::new() });
    let client = PauseClient { requests: sender, unstarted, wake: Arc::new(Event::new()?) };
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
        // The lock keeps a pause from overtaking the start.
        let mut unstarted = sys::lock(&self.unstarted);
        if let Some(vcpus) = std::mem::take(&mut *unstarted).upgrade()
            && matches!(state, RunState::Running)
        {
            vcpus.resume();
            return Ok(());
        }
        drop(unstarted);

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

impl PauseServer {
    fn pause(&self) -> io::Result<()> {
        // The vCPUs stop first, so that the guest makes no new requests.
        self.vcpus.pause();
        self.devices.suspend()?;
        debug!("the devices are suspended");
        Ok(())
    }

    /// A guest would wait for ever for a device that stays suspended, so that ends the VM.
    fn resume(&self) {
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
