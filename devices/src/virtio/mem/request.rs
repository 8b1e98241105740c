//! The driver's requests (5.15.6).

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use vm_memory::GuestAddress;

use super::blocks::Blocks;
use super::{POLICY, Status};
use crate::GuestRam;
use crate::counters::QueueCounters;
use crate::virtio::{Chain, SimpleDevice};

const REQUEST_LEN: usize = 24;
const RESPONSE_LEN: u32 = 10;

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;

const ACK: u16 = 0;
const NACK: u16 = 1;
const BUSY: u16 = 2;
const ERROR: u16 = 3;

const STATE_PLUGGED: u16 = 0;
const STATE_UNPLUGGED: u16 = 1;
const STATE_MIXED: u16 = 2;

struct Request {
    kind: u16,
    address: u64,
    block_count: u16,
}

impl Request {
    fn parse(bytes: [u8; REQUEST_LEN]) -> Self {
        let word = |index: usize| bytes.as_chunks::<8>().0[index];
        let short = |[low, high, ..]: [u8; 8]| u16::from_le_bytes([low, high]);
        Self {
            kind: short(word(0)),
            address: u64::from_le_bytes(word(1)),
            block_count: short(word(2)),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the guest made a request of the unknown type {0}")]
    UnknownType(u16),
    #[error("the guest named blocks outside the usable region")]
    BadRange,
    #[error("the guest plugged or unplugged a block twice")]
    WrongState,
    #[error("the guest asked for more memory than is requested")]
    OverRequested,
    #[error("cannot change a memory slot: {0}")]
    Slot(#[from] io::Error),
}

impl Refusal {
    fn response_type(&self) -> u16 {
        match self {
            Self::UnknownType(_) | Self::BadRange | Self::WrongState => ERROR,
            Self::OverRequested => NACK,
            // Linux tries again later. After an ERROR it gives the device up for good.
            Self::Slot(_) => BUSY,
        }
    }
}

/// Answers the requests, on the device's thread.
pub(super) struct Requests {
    pub(super) ram: GuestRam,
    /// Locked before `status`, which is never held while a slot changes.
    pub(super) blocks: Arc<Mutex<Blocks>>,
    pub(super) status: Arc<Mutex<Status>>,
}

impl SimpleDevice for Requests {
    const ID: u32 = VIRTIO_ID_MEM;
    const POLICY: &'static DevicePolicy = &POLICY;

    fn answer(&self, _queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32 {
        sys::lock(&self.status).counts.requests += 1;
        let can_answer = !chain.has_stray_buffer() && chain.writable.len() >= RESPONSE_LEN as usize;
        let (true, Some(bytes)) = (can_answer, chain.readable.take_front()) else {
            sys::lock(&self.status).counts.malformed += 1;
            counters.record_error(&"the guest made a request that is cut short");
            return 0;
        };
        let (response_type, state) = match self.serve(&Request::parse(bytes), counters) {
            Ok(state) => (ACK, state),
            Err(refusal) => {
                counters.record_error(&refusal);
                (refusal.response_type(), 0)
            }
        };
        let response = [response_type, 0, 0, 0, state].map(u16::to_le_bytes);
        chain.writable.write_at(0, response.as_flattened()).try_into().unwrap_or(0)
    }
}

impl Requests {
    /// Carries out and counts `request`, and returns the response's state.
    fn serve(&self, request: &Request, counters: &QueueCounters) -> Result<u16, Refusal> {
        let arrived = Instant::now();
        let mut blocks = sys::lock(&self.blocks);
        let outcome = self.carry_out(request, &mut blocks, counters);
        let mut status = sys::lock(&self.status);
        let changed_bytes = status.plugged_bytes.abs_diff(blocks.plugged_bytes());
        status.plugged_bytes = blocks.plugged_bytes();
        let counts = match request.kind {
            PLUG => &mut status.counts.plug,
            UNPLUG => &mut status.counts.unplug,
            UNPLUG_ALL => &mut status.counts.unplug_all,
            STATE => &mut status.counts.state,
            _ => {
                status.counts.malformed += 1;
                return outcome;
            }
        };
        counts.record(outcome.is_err(), changed_bytes, arrived.elapsed());
        outcome
    }

    fn carry_out(
        &self,
        request: &Request,
        blocks: &mut Blocks,
        counters: &QueueCounters,
    ) -> Result<u16, Refusal> {
        let Status { requested_bytes, usable_bytes, .. } = *sys::lock(&self.status);
        let named =
            blocks.at(request.address, request.block_count, usable_bytes).ok_or(Refusal::BadRange);
        match request.kind {
            PLUG => {
                let named = named?;
                if blocks.count_plugged(&named) > 0 {
                    return Err(Refusal::WrongState);
                }
                if blocks.plugged_bytes() + blocks.bytes(named.len()) > requested_bytes {
                    return Err(Refusal::OverRequested);
                }
                blocks.plug(&named)?;
            }
            UNPLUG => {
                let named = named?;
                if blocks.count_plugged(&named) < named.len() {
                    return Err(Refusal::WrongState);
                }
                self.unplug(blocks, &named, counters)?;
            }
            UNPLUG_ALL => {
                for run in blocks.plugged_runs() {
                    self.unplug(blocks, &run, counters)?;
                }
                let mut status = sys::lock(&self.status);
                status.usable_bytes = status.requested_bytes.next_multiple_of(blocks.slot_bytes());
            }
            STATE => {
                let named = named?;
                return Ok(match blocks.count_plugged(&named) {
                    0 => STATE_UNPLUGGED,
                    count if count == named.len() => STATE_PLUGGED,
                    _ => STATE_MIXED,
                });
            }
            kind => return Err(Refusal::UnknownType(kind)),
        }
        Ok(0)
    }

    /// A slot goes before its pages do, so that the guest cannot fault them in again. Memory that
    /// the host fails to take back is unplugged all the same.
    fn unplug(
        &self,
        blocks: &mut Blocks,
        run: &Range<usize>,
        counters: &QueueCounters,
    ) -> io::Result<()> {
        for unused in blocks.unplug(run)? {
            if let Err(error) = self.discard(blocks.addresses(&unused)) {
                sys::lock(&self.status).counts.discard_failures += 1;
                counters.record_error(&error);
            }
        }
        counters.bytes_written.add(blocks.bytes(run.len()));
        Ok(())
    }

    fn discard(&self, addresses: Range<u64>) -> io::Result<()> {
        let len = usize::try_from(addresses.end - addresses.start).map_err(io::Error::other)?;
        self.ram.discard(GuestAddress(addresses.start), len)
    }
}
