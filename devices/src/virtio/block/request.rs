//! What a guest asks of a disk (5.2.6), checked and carried out.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use virtio_bindings::virtio_blk::*;

use super::config::{MAX_RANGE_SECTORS, MAX_REQUEST_BYTES};
use super::disk::Disk;
use super::geometry::SECTOR_SIZE;
use super::layers::Shape;
use super::options::SERIAL_LEN;
use crate::counters::QueueCounters;
use crate::virtio::{Buffers, Chain};

const HEADER_LEN: usize = 16;
const RANGE_LEN: usize = 16;

/// A request that has passed every check. Offsets and lengths are in bytes, within the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Read { offset: u64 },
    Write { offset: u64 },
    Flush,
    Identify,
    Discard { offset: u64, len: u64 },
    WriteZeroes { offset: u64, len: u64, may_unmap: bool },
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the guest made a request of an unknown kind")]
    Unsupported,
    #[error("the guest made a malformed request")]
    Malformed,
    #[error("the guest reached past the end of the disk")]
    OutOfRange,
    #[error("the guest wrote to a read-only disk")]
    ReadOnly,
    #[error(transparent)]
    Host(#[from] io::Error),
}

pub(super) type Outcome = Result<(), Failure>;

/// A request in flight. It owns its buffers, and is used again once it is answered.
pub(super) struct Request {
    pub(super) chain: Chain,
    pub(super) operation: Operation,
    pub(super) arrived: Instant,
    /// How long a rate limit holds the request back.
    throttled_for: Duration,
    /// See [`Disk::write_blockers`].
    pub(super) write_blocker: Option<Arc<()>>,
}

impl Operation {
    pub(super) fn changes_disk(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Discard { .. } | Self::WriteZeroes { .. })
    }

    /// Takes the header off `chain`, whose status byte is already set aside.
    pub(super) fn parse(chain: &mut Chain, shape: &Shape) -> Result<Self, Failure> {
        if chain.has_stray_buffer() {
            return Err(Failure::Malformed);
        }
        let header = chain.readable.take_front::<HEADER_LEN>();
        let [t0, t1, t2, t3, _, _, _, _, sector @ ..] = header.ok_or(Failure::Malformed)?;
        let sector = u64::from_le_bytes(sector);
        let data = |data: &Buffers, opposite: &Buffers| {
            let len = data.len() as u64;
            if !len.is_multiple_of(SECTOR_SIZE) || len > MAX_REQUEST_BYTES || !opposite.is_empty() {
                return Err(Failure::Malformed);
            }
            locate(sector, len, shape)
        };
        let operation = match u32::from_le_bytes([t0, t1, t2, t3]) {
            VIRTIO_BLK_T_IN => Self::Read { offset: data(&chain.writable, &chain.readable)? },
            VIRTIO_BLK_T_OUT => Self::Write { offset: data(&chain.readable, &chain.writable)? },
            VIRTIO_BLK_T_FLUSH => Self::Flush,
            VIRTIO_BLK_T_GET_ID => Self::Identify,
            VIRTIO_BLK_T_DISCARD => match parse_range(&mut chain.readable, shape)? {
                (offset, len, 0) => Self::Discard { offset, len },
                _ => return Err(Failure::Unsupported),
            },
            VIRTIO_BLK_T_WRITE_ZEROES => match parse_range(&mut chain.readable, shape)? {
                (offset, len, flags @ (0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)) => {
                    Self::WriteZeroes { offset, len, may_unmap: flags != 0 }
                }
                _ => return Err(Failure::Unsupported),
            },
            _ => return Err(Failure::Unsupported),
        };
        if operation.changes_disk() && shape.read_only {
            return Err(Failure::ReadOnly);
        }
        Ok(operation)
    }
}

/// The byte offset of `sector`, if `len` bytes from there are on the disk.
fn locate(sector: u64, len: u64, shape: &Shape) -> Result<u64, Failure> {
    let fits = |offset: &u64| offset.checked_add(len).is_some_and(|end| end <= shape.capacity);
    sector.checked_mul(SECTOR_SIZE).filter(fits).ok_or(Failure::OutOfRange)
}

/// The offset, length and flags of the one range that a discard or write-zeroes may have.
fn parse_range(data: &mut Buffers, shape: &Shape) -> Result<(u64, u64, u32), Failure> {
    let range = data.take_front::<RANGE_LEN>();
    let [sector @ .., n0, n1, n2, n3, f0, f1, f2, f3] = range.ok_or(Failure::Malformed)?;
    let sectors = u32::from_le_bytes([n0, n1, n2, n3]);
    if sectors > MAX_RANGE_SECTORS || !data.is_empty() {
        return Err(Failure::Malformed);
    }
    let len = u64::from(sectors) * SECTOR_SIZE;
    Ok((locate(u64::from_le_bytes(sector), len, shape)?, len, u32::from_le_bytes([f0, f1, f2, f3])))
}

impl Request {
    /// An empty request, for a ring to fill.
    pub(super) fn new(chain: Chain, now: Instant) -> Box<Self> {
        Box::new(Self {
            chain,
            operation: Operation::Identify,
            arrived: now,
            throttled_for: Duration::ZERO,
            write_blocker: None,
        })
    }

    /// The bytes that move between the guest and the image.
    pub(super) fn data_len(&self) -> usize {
        match self.operation {
            Operation::Read { .. } => self.chain.writable.len(),
            Operation::Write { .. } => self.chain.readable.len(),
            _ => 0,
        }
    }

    /// What a limit on bytes is charged. Some hosts have to write zeroes out.
    pub(super) fn cost(&self) -> u64 {
        match self.operation {
            Operation::WriteZeroes { len, .. } => len,
            _ => self.data_len() as u64,
        }
    }

    /// Carries the request out, however long that blocks. See `Image::check_not_shrunk`.
    pub(super) fn execute(
        &self,
        disk: &Disk,
        write_through: bool,
        known_size: &mut u64,
    ) -> Outcome {
        let stack = &disk.stack;
        match self.operation {
            Operation::Read { offset } => stack.read(offset, &self.chain.writable)?,
            Operation::Write { offset } => stack.write(offset, &self.chain.readable, known_size)?,
            Operation::Flush => disk.flush()?,
            Operation::Identify => {
                let mut serial = [0; SERIAL_LEN];
                crate::bus::read_from(&disk.options.serial, 0, &mut serial);
                self.chain.writable.write_at(0, &serial);
            }
            Operation::Discard { offset, len } => stack.discard(offset..offset + len)?,
            Operation::WriteZeroes { offset, len, may_unmap } => {
                stack.write_zeroes(offset..offset + len, may_unmap)?;
            }
        }
        if write_through && self.operation.changes_disk() {
            stack.flush()?;
        }
        Ok(())
    }

    /// Writes the status byte, and returns the length for the used ring.
    pub(super) fn answer(&self, outcome: &Outcome) -> u32 {
        let (status, data_len) = match (outcome, self.operation) {
            (Ok(()), Operation::Read { .. }) => (VIRTIO_BLK_S_OK, self.data_len()),
            (Ok(()), Operation::Identify) => {
                (VIRTIO_BLK_S_OK, SERIAL_LEN.min(self.chain.writable.len()))
            }
            (Ok(()), _) => (VIRTIO_BLK_S_OK, 0),
            (Err(Failure::Unsupported), _) => (VIRTIO_BLK_S_UNSUPP, 0),
            (Err(_), _) => (VIRTIO_BLK_S_IOERR, 0),
        };
        self.chain.write_status(status.to_le_bytes()[0]);
        u32::try_from(data_len + 1).unwrap_or(u32::MAX)
    }

    pub(super) fn count(&self, outcome: &Outcome, counters: &QueueCounters) {
        match (outcome, self.operation) {
            (
                Err(Failure::Host(error)),
                Operation::Write { .. } | Operation::WriteZeroes { .. } | Operation::Flush,
            ) => counters.record_write_error(error),
            (Err(failure), _) => counters.record_error(failure),
            (_, Operation::Read { .. }) => counters.bytes_read.add(self.data_len() as u64),
            (_, Operation::Write { .. }) => counters.bytes_written.add(self.data_len() as u64),
            (_, Operation::Flush) => counters.flushes.add(1),
            _ => {}
        }
        counters.requests.add(1);
    }

    /// Counts that a rate limit holds the request from `now` until `start`.
    pub(super) fn count_throttling(
        &mut self,
        now: Instant,
        start: Instant,
        counters: &QueueCounters,
    ) {
        self.throttled_for = start - now;
        counters.record_throttling(now, start);
    }

    /// Counts what need not delay the answer: the time until `now`, and the place of a read.
    pub(super) fn count_answered(
        &mut self,
        outcome: &Outcome,
        now: Instant,
        counters: &QueueCounters,
    ) {
        let latency = now - self.arrived;
        counters.latency.record(latency);
        let service_time = latency.saturating_sub(mem::take(&mut self.throttled_for));
        let disk = counters.disk.get_or_init(Box::default);
        match (outcome, self.operation) {
            (Ok(()), Operation::Read { offset }) => {
                disk.reads.record(service_time);
                disk.working_set.record(0, offset, self.data_len() as u64);
            }
            (Ok(()), Operation::Write { .. }) => disk.writes.record(service_time),
            (Ok(()), Operation::Flush) => disk.flushes.record(service_time),
            _ => {}
        }
    }
}
