//! The frontend's messages. A running queue belongs to its thread, so each change stops that
//! thread and starts another, and requests need no lock on the ring.
//!
//! A frontend pauses with `GET_VRING_BASE`, which stops a queue until its next `SET_VRING_KICK`.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use turnstile_devices::virtio::{BackendEvents, Features, QueueThread, Ring};
use turnstile_sys::Event;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    Backend, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
    VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueState;

use super::dirty_log::DirtyLog;
use super::forgets::ForgetBatcher;
use super::memory::Memory;
use super::transfer::Transfer;
use super::waiting::Waiting;
use super::worker::{self, Idle, Stopped};
use crate::Options;
use crate::fuse::Dispatcher;
use crate::remote_memory::RemoteClient;
use crate::report::{Report, ReportFile};
use crate::window::Window;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();
const FEATURES: u64 = Features::RINGS.with(VIRTIO_F_VERSION_1).0 | PROTOCOL_FEATURES | LOG_ALL;

/// This queue carries only what needs no quick answer, such as `FUSE_FORGET` (5.11.6.2).
const HIGH_PRIORITY_QUEUE: u16 = 0;

const MAX_QUEUE_SIZE: u16 = 32768;

pub(crate) struct Device {
    dispatcher: Arc<Dispatcher>,
    window: Option<Window>,
    remote: Arc<RemoteClient>,
    poll: bool,
    features: u64,
    protocol: Protocol,
    memory: Option<Memory>,
    dirty_log: Option<DirtyLog>,
    queues: Vec<Slot>,
    /// The save or restore whose outcome the frontend has yet to ask for.
    transfer: Option<Transfer>,
    /// A server without a parent has none, and logs its reports.
    report_file: Option<ReportFile>,
}

/// One queue, as the frontend has set it up.
#[derive(Default)]
struct Slot {
    state: QueueState,
    enabled: bool,
    kick: Option<Arc<Event>>,
    call: Option<Arc<Event>>,
    error: Option<Arc<Event>>,
    thread: Option<QueueThread<Stopped>>,
    /// The requests that wait for a lock, while the queue has no thread.
    waiting: Waiting,
}

impl Device {
    pub fn new(
        options: &Options,
        dispatcher: Dispatcher,
        window: Option<Window>,
        remote: RemoteClient,
        report_file: Option<ReportFile>,
    ) -> Self {
        Self {
            dispatcher: Arc::new(dispatcher),
            window,
            remote: Arc::new(remote),
            poll: options.poll,
            features: 0,
            protocol: Protocol::empty(),
            memory: None,
            dirty_log: None,
            queues: (0..=options.queues).map(|_| Slot::default()).collect(),
            transfer: None,
            report_file,
        }
    }

    /// Stops a queue, applies `edit`, and starts the queue again if it is ready then.
    fn change<T>(&mut self, index: impl Into<u32>, edit: impl FnOnce(&mut Slot) -> T) -> Result<T> {
        let index = u16::try_from(index.into()).unwrap_or(u16::MAX);
        let slot = self.queues.get_mut(usize::from(index)).ok_or(Error::InvalidOperation(
            "it uses more request queues than the server was started with",
        ))?;
        if let Some(thread) = slot.thread.take() {
            let stopped = thread.suspend().ok_or(Error::BackendInternalError)?;
            slot.state.next_avail = stopped.next_available;
            slot.waiting = stopped.waiting;
            if let Some((log, memory)) = self.dirty_log.as_ref().zip(self.memory.as_ref()) {
                log.collect(&memory.ram);
            }
        }
        let result = edit(slot);
        self.start_if_ready(index)?;
        Ok(result)
    }

    fn change_all(&mut self, edit: impl Fn(&mut Slot)) -> Result<()> {
        for index in (0u32..).take(self.queues.len()) {
            self.change(index, &edit)?;
        }
        Ok(())
    }

    /// Restarts every queue after the memory or the log has changed, so that all that they write from
    /// now on is marked.
    fn restart_logging(&mut self) -> Result<()> {
        if let Some((log, memory)) = self.dirty_log.as_ref().zip(self.memory.as_ref()) {
            log.collect(&memory.ram);
        }
        self.change_all(|_| ())
    }

    fn start_if_ready(&mut self, index: u16) -> Result<()> {
        let slot = &mut self.queues[usize::from(index)];
        let Some(memory) = &self.memory else { return Ok(()) };
        let Some(kick) = slot.kick.clone() else { return Ok(()) };
        let enabled = slot.enabled || self.features & PROTOCOL_FEATURES == 0;
        if !enabled || !slot.state.ready || slot.state.size == 0 {
            return Ok(());
        }
        let event_idx_enabled = Features(self.features).has(VIRTIO_RING_F_EVENT_IDX);
        let state = QueueState { max_size: MAX_QUEUE_SIZE, event_idx_enabled, ..slot.state };
        let events = BackendEvents { kick, call: slot.call.clone(), error: slot.error.clone() };
        let ring = match Ring::for_backend(index, state, memory.ram.clone(), events) {
            Ok(ring) => ring,
            // A wrong size or alignment comes from the guest, so the server lives to see the reset.
            Err(broken) => {
                log::debug!("queue {index} cannot start: {broken}");
                if let Some(error) = &slot.error {
                    error.raise();
                }
                return Ok(());
            }
        };
        // After a pause the ring still lacks the replies to the waiting requests. After a reset it
        // lacks none, and their buffers are no longer the device's.
        let mut waiting = std::mem::take(&mut slot.waiting);
        if waiting.len() != usize::from(ring.in_flight()) {
            waiting = Waiting::default();
        }
        waiting.mark_dirty(&ring);
        log::debug!("queue {index} starts at {}, with {} entries", state.next_avail, state.size);
        let idle = match index {
            HIGH_PRIORITY_QUEUE => Idle::Gather(ForgetBatcher::new(self.dispatcher.removal())),
            _ if self.poll => Idle::Poll,
            _ => Idle::Sleep,
        };
        let thread = worker::start(ring, waiting, self.dispatcher.clone(), idle);
        slot.thread = Some(thread.map_err(Error::ReqHandlerError)?);
        Ok(())
    }

    fn start_transfer(
        &mut self,
        direction: VhostTransferStateDirection,
        channel: File,
    ) -> io::Result<Transfer> {
        if self.transfer.is_some() || self.queues.iter().any(|slot| slot.thread.is_some()) {
            return Err(io::Error::other("a queue or another transfer is running"));
        }
        let dispatcher = self.dispatcher.clone();
        match direction {
            VhostTransferStateDirection::SAVE => {
                let slots = (0..).zip(&self.queues);
                let waits = slots.flat_map(|(index, slot)| slot.waiting.saved(index));
                Transfer::save(dispatcher, waits.collect(), channel)
            }
            VhostTransferStateDirection::LOAD => {
                for slot in &mut self.queues {
                    slot.waiting = Waiting::default();
                }
                Transfer::restore(dispatcher, self.queues.len(), channel)
            }
        }
    }

    /// Returns the transfer's warnings.
    fn finish_transfer(&mut self) -> io::Result<Vec<String>> {
        let transfer = self.transfer.take();
        let restored =
            transfer.ok_or_else(|| io::Error::other("no transfer has begun"))?.finish()?;
        for wait in restored.waits {
            self.queues[usize::from(wait.queue)].waiting.restored.push(wait);
        }
        Ok(restored.warnings)
    }

    /// Passes the outcome of a step of a transfer on, in words, and as the frontend gets it.
    fn report(&self, outcome: io::Result<Vec<String>>) -> Result<()> {
        let report = match &outcome {
            Ok(warnings) => Report { error: None, warnings: warnings.clone() },
            Err(error) => Report { error: Some(error.to_string()), warnings: Vec::new() },
        };
        if self.report_file.as_ref().is_none_or(|file| file.write(&report).is_err()) {
            for line in report.error.iter().chain(&report.warnings) {
                log::warn!("saving or restoring: {}", line.escape_debug());
            }
        }
        outcome.map(drop).map_err(Error::ReqHandlerError)
    }
}

fn shared_event(file: Option<File>) -> Result<Option<Arc<Event>>> {
    let Some(file) = file else { return Ok(None) };
    let event = Event::try_from(OwnedFd::from(file)).map_err(Error::ReqHandlerError)?;
    Ok(Some(Arc::new(event)))
}

fn not_offered<T>() -> Result<T> {
    Err(Error::InvalidOperation("it uses a feature that the server does not offer"))
}

impl VhostUserBackendReqHandlerMut for Device {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        log::debug!("the VMM resets the device");
        self.change_all(|slot| *slot = Slot::default())?;
        self.dispatcher.forget_all();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        if features & !FEATURES != 0 {
            return not_offered();
        }
        log::debug!("the VMM accepts the features {features:#x}");
        self.features = features;
        self.change_all(|_| ())
    }

    fn get_protocol_features(&mut self) -> Result<Protocol> {
        let mut offered = Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::RESET_DEVICE
            | Protocol::DEVICE_STATE
            | Protocol::LOG_SHMFD;
        let dax = Protocol::BACKEND_REQ | Protocol::BACKEND_SEND_FD | Protocol::SHMEM;
        offered.set(dax, self.window.is_some());
        Ok(offered)
    }

    fn set_protocol_features(&mut self, features: u64) -> Result<()> {
        self.protocol = Protocol::from_bits_truncate(features);
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.queues.len() as u64)
    }

    fn set_mem_table(
        &mut self,
        table: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        let memory = Memory::map(table, files, self.remote.clone());
        let old = self.memory.replace(memory.map_err(Error::ReqHandlerError)?);
        log::debug!("mapped {} regions of the guest's memory", table.len());
        self.restart_logging()?;
        if let Some((log, old)) = self.dirty_log.as_ref().zip(old) {
            log.collect(&old.ram);
        }
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = size.try_into().map_err(|_| Error::InvalidParam)?;
        self.change(index, |slot| slot.state.size = size)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let translate = |address| self.memory.as_ref()?.guest_address(address);
        let [Some(desc_table), Some(used_ring), Some(avail_ring)] =
            [descriptors, used, available].map(translate)
        else {
            return Err(Error::InvalidOperation("a queue lies outside the memory table"));
        };
        self.change(index, |slot| {
            slot.state = QueueState { desc_table, used_ring, avail_ring, ready: true, ..slot.state }
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = base.try_into().map_err(|_| Error::InvalidParam)?;
        self.change(index, |slot| slot.state.next_avail = base)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change(index, |slot| {
            slot.kick = None;
            log::debug!(
                "queue {index} has stopped; {} requests wait for locks",
                slot.waiting.len()
            );
            VhostUserVringState::new(index, slot.state.next_avail.into())
        })
    }

    fn set_vring_kick(&mut self, index: u8, event: Option<File>) -> Result<()> {
        let event = shared_event(event)?;
        self.change(index, |slot| slot.kick = event)
    }

    fn set_vring_call(&mut self, index: u8, event: Option<File>) -> Result<()> {
        let event = shared_event(event)?;
        self.change(index, |slot| slot.call = event)
    }

    fn set_vring_err(&mut self, index: u8, event: Option<File>) -> Result<()> {
        let event = shared_event(event)?;
        self.change(index, |slot| slot.error = event)
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.change(index, |slot| slot.enabled = enable)
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        let Some(window) = &self.window else { return not_offered() };
        Ok(VhostUserShMemConfig::new(1, &[window.size()]))
    }

    fn set_backend_req_fd(&mut self, vmm: Backend) {
        vmm.set_reply_ack_flag(self.protocol.contains(Protocol::REPLY_ACK));
        vmm.set_shmem_flag(self.protocol.contains(Protocol::SHMEM));
        if let Some(window) = &self.window {
            window.connect(vmm);
        }
    }

    fn get_config(&mut self, _: u32, _: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        not_offered()
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        not_offered()
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        not_offered()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        not_offered()
    }

    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        not_offered()
    }

    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        not_offered()
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        not_offered()
    }

    fn add_mem_region(
        &mut self,
        _: &VhostUserSingleMemoryRegion,
        _: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        not_offered()
    }

    fn remove_mem_region(&mut self, _: &VhostUserSingleMemoryRegion) -> Result<()> {
        not_offered()
    }

    fn set_device_state_fd(
        &mut self,
        direction: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        channel: File,
    ) -> Result<Option<File>> {
        match self.start_transfer(direction, channel) {
            Ok(transfer) => self.transfer = Some(transfer),
            Err(error) => self.report(Err(error))?,
        }
        Ok(None)
    }

    fn check_device_state(&mut self) -> Result<()> {
        let outcome = self.finish_transfer();
        self.report(outcome)
    }

    fn set_log_base(&mut self, log: &VhostUserLog, file: File) -> Result<()> {
        self.dirty_log = Some(DirtyLog::map(log, file).map_err(Error::ReqHandlerError)?);
        self.restart_logging()
    }
}
