//! The path of a request, from the available ring to the used ring, top to bottom.
//!
//! What the host can do at once is done by the caller, which is the queue's thread or a vCPU.
//! What would block goes to io_uring or to the pool, so that cached reads never wait behind it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use turnstile_sys as sys;

use super::disk::Disk;
use super::layers::Location;
use super::mapped::Mapped;
use super::request::{Operation, Outcome, Request};
use super::sigbus::Unblocked;
use super::stall::{SleepDetector, StallGuard, VcpuSleepDetector};
use super::uring::{self, Uring, UringSlot};
use crate::rate_limit::Reservation;
use crate::virtio::{BrokenRing, IoPool, Ring};

/// Completions share an interrupt for this long at most, while the guest runs beside the queue.
const BATCH: Duration = Duration::from_micros(50);

/// A vCPU leaves to the queue's thread what it has not begun in this time, and any longer request.
const VCPU_BATCH: Duration = Duration::from_micros(500);
const MAX_VCPU_BYTES: usize = 256 << 10;

/// A reset waits for all that io_uring holds, but only for the requests that the pool has begun.
const MAX_URING_BYTES: usize = 4 << 20;

/// Why a queue stops before it is told to.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Guest(#[from] BrokenRing),
    #[error("the host failed to serve a queue: {0}")]
    Host(#[from] io::Error),
}

/// One queue, and its requests in flight.
pub(super) struct Queue {
    pub(super) ring: Ring,
    pool: IoPool<Box<Request>, Finished>,
    uring: UringSlot,
    /// Requests over a rate limit, by when they may start.
    throttled: VecDeque<Throttled>,
    /// The generation of the disk's limits by which all of `throttled` has been judged.
    limits_generation: u64,
    /// Requests that a vCPU has taken, and that are large or may block.
    left_by_vcpu: VecDeque<Box<Request>>,
    #[expect(clippy::vec_box, reason = "requests travel as pointers")]
    spare: Vec<Box<Request>>,
    is_on_vcpu: bool,
    /// Whether the current caller has SIGBUS unblocked, and so may copy from the mapping.
    accepts_sigbus: bool,
    /// One for each of the disk's layers.
    readers: Vec<Reader>,
    reads: StallGuard,
    writes: StallGuard,
    pub(super) thread_sleeps: SleepDetector,
    vcpu_sleeps: VcpuSleepDetector,
    /// The size that the image had a moment ago, or 0, and until when that is trusted.
    known_size: u64,
    size_expires: Instant,
    write_through: bool,
    pub(super) disk: Arc<Disk>,
    /// The latest reading of the clock. One reading for each request serves every purpose.
    pub(super) now: Instant,
}

/// A request that waits for the disk's rate limits.
struct Throttled {
    request: Box<Request>,
    reservation: Reservation,
    /// When the limit on writes, which never changes, lets the request start.
    write_due: Instant,
}

impl Throttled {
    fn due(&self) -> Instant {
        self.reservation.due.max(self.write_due)
    }
}

/// How a queue reads what the host has cached of one image.
struct Reader {
    /// False once the file system has refused `RWF_NOWAIT`.
    can_ask_for_cached: bool,
    mapped: Option<Mapped>,
}

/// A request that the pool has carried out.
pub(super) struct Finished {
    request: Box<Request>,
    outcome: Outcome,
    /// How long the request took, if it stalled.
    stall: Option<Duration>,
}

impl Queue {
    pub(super) fn new(
        ring: Ring,
        disk: Arc<Disk>,
        pool: IoPool<Box<Request>, Finished>,
        uring: UringSlot,
        write_through: bool,
    ) -> Self {
        let now = Instant::now();
        let readers = disk.mappings.iter().map(|mapping| Reader {
            can_ask_for_cached: true,
            mapped: mapping.map(|when| Mapped::new(when, now)),
        });
        Self {
            ring,
            pool,
            uring,
            throttled: VecDeque::new(),
            limits_generation: disk.limiter.generation(),
            left_by_vcpu: VecDeque::new(),
            spare: Vec::new(),
            is_on_vcpu: false,
            accepts_sigbus: false,
            readers: readers.collect(),
            reads: StallGuard::new(now),
            writes: StallGuard::new(now),
            thread_sleeps: SleepDetector::default(),
            vcpu_sleeps: VcpuSleepDetector::default(),
            known_size: 0,
            size_expires: now,
            write_through,
            disk,
            now,
        }
    }

    /// Does one round of the work of the queue's thread.
    pub(super) fn serve(&mut self, sigbus: Option<&Unblocked>) -> Result<(), Fault> {
        self.is_on_vcpu = false;
        self.accepts_sigbus = sigbus.is_some();
        while let Some(request) = self.left_by_vcpu.pop_front() {
            self.start(request)?;
        }
        self.renew_throttled();
        self.take_requests(BATCH)?;
        self.release_throttled()?;
        self.collect_background()?;
        self.ring.announce();
        Ok(())
    }

    /// Answers what cannot block. Returns whether that has left work for the queue's thread.
    pub(super) fn serve_on_vcpu(&mut self) -> Result<bool, Fault> {
        let may_copy = self.mappings().any(Mapped::is_in_use);
        let sigbus = may_copy.then(Unblocked::new);
        self.is_on_vcpu = true;
        self.accepts_sigbus = sigbus.is_some();
        let in_flight = self.ring.in_flight();
        let had_deadline = self.deadline().is_some();
        self.take_requests(VCPU_BATCH)?;
        self.ring.announce();
        Ok(self.ring.in_flight() != in_flight || !had_deadline && self.deadline().is_some())
    }

    /// Whether [`Self::serve`] has anything to do. Cheap enough to spin on.
    pub(super) fn has_work(&mut self) -> bool {
        let is_due = |uring: &mut Uring| uring.has_finished() || uring.has_unsubmitted();
        self.ring.has_work()
            || self.pool.has_finished()
            || self.uring.taken.as_mut().is_some_and(is_due)
    }

    /// The io_uring, once a request has needed it.
    pub(super) fn uring(&self) -> Option<&Uring> {
        self.uring.taken.as_ref()
    }

    /// When the queue has to be looked at again, even if nothing happens.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let next_start = self.throttled.front().map(Throttled::due);
        next_start.or_else(|| self.mappings().filter_map(Mapped::expiry).min())
    }

    fn mappings(&self) -> impl Iterator<Item = &Mapped> {
        self.readers.iter().filter_map(|reader| reader.mapped.as_ref())
    }

    /// Reads the clock after the queue's thread has slept.
    pub(super) fn woke(&mut self) {
        self.now = Instant::now();
        for mapped in self.readers.iter_mut().filter_map(|reader| reader.mapped.as_mut()) {
            mapped.unmap_if_expired(self.now);
        }
    }

    /// Takes requests off the ring and parses them, for one batch.
    fn take_requests(&mut self, time: Duration) -> Result<(), Fault> {
        let batch_end = self.now + time;
        while self.now < batch_end && self.ring.has_work() {
            let spare = self.spare.pop();
            let mut request =
                spare.unwrap_or_else(|| Request::new(self.ring.new_chain(), self.now));
            if !self.ring.pop(&mut request.chain)? {
                self.spare.push(request);
                break;
            }
            request.arrived = self.now;
            request.chain.reserve_status()?;
            match Operation::parse(&mut request.chain, self.disk.stack.shape()) {
                Ok(operation) => {
                    request.operation = operation;
                    self.admit(request)?;
                }
                Err(failure) => self.complete(request, &Err(failure))?,
            }
        }
        Ok(())
    }

    /// Starts the request, or holds it until the rate limits allow it. Others may overtake it.
    fn admit(&mut self, mut request: Box<Request>) -> Result<(), Fault> {
        let bytes = request.cost();
        let reservation = self.disk.limiter.reserve(bytes, self.now);
        let mut write_due = self.now;
        if request.operation.changes_disk() {
            write_due = self.disk.write_limiter.reserve(bytes, self.now).due;
        }
        let start = reservation.due.max(write_due);
        if start <= self.now {
            return self.start(request);
        }
        request.count_throttling(self.now, start, self.ring.counters());
        let place = self.throttled.partition_point(|other| other.due() <= start);
        self.throttled.insert(place, Throttled { request, reservation, write_due });
        Ok(())
    }

    /// Judges the requests that wait by the new limits, if there are any, oldest first.
    fn renew_throttled(&mut self) {
        let generation = self.disk.limiter.generation();
        if generation == self.limits_generation {
            return;
        }
        self.limits_generation = generation;
        let throttled = self.throttled.make_contiguous();
        throttled.sort_by_key(|held| held.request.arrived);
        for held in &mut *throttled {
            self.disk.limiter.renew(&mut held.reservation, self.now);
        }
        throttled.sort_by_key(Throttled::due);
    }

    fn release_throttled(&mut self) -> Result<(), Fault> {
        while let Some(held) = self.throttled.pop_front_if(|held| held.due() <= self.now) {
            self.start(held.request)?;
        }
        Ok(())
    }

    /// Carries the request out on this thread, unless it may block.
    fn start(&mut self, request: Box<Request>) -> Result<(), Fault> {
        let len = request.data_len();
        if self.is_on_vcpu && len > MAX_VCPU_BYTES {
            return self.defer(request, None);
        }
        let stack = &self.disk.stack;
        let (location, inline) = match request.operation {
            Operation::Read { offset } => match stack.locate_read(offset, len) {
                Some(location) => return self.start_read(request, location),
                None if stack.read_cached(offset, &request.chain.writable) => {
                    return self.complete(request, &Ok(()));
                }
                None => (None, false),
            },
            Operation::Write { offset } => {
                let location = stack.locate_write(offset, len);
                let may_block = self.write_through
                    || Arc::strong_count(&self.disk.write_blockers) > 1
                    || stack.top().image().geometry().direct.is_some()
                    || location.is_none() && !stack.allocates_freely(offset, len);
                (location, !may_block && self.writes.allows_inline(self.now))
            }
            Operation::Flush => (None, self.disk.ignores_flush()),
            Operation::Identify => (None, true),
            Operation::Discard { .. } | Operation::WriteZeroes { .. } => (None, false),
        };
        if inline { self.execute_inline(request) } else { self.defer(request, location) }
    }

    /// Starts a read whose data is in one image, in one piece.
    fn start_read(&mut self, request: Box<Request>, at: Location) -> Result<(), Fault> {
        let buffers = &request.chain.writable;
        let reader = &mut self.readers[at.layer];
        if let Some(mapped) = &mut reader.mapped
            && self.accepts_sigbus
            // SAFETY: each way in here sets `accepts_sigbus` from what its thread holds.
            && unsafe { mapped.read(at.offset, buffers) }
        {
            let started = self.now;
            self.complete(request, &Ok(()))?;
            if let Some(mapped) = &mut self.readers[at.layer].mapped {
                mapped.note_copy(started, self.now);
            }
            return Ok(());
        }
        let image = self.disk.image(at.layer);
        let buffered = image.geometry().direct.is_none();
        let mut was_cached = false;
        if buffered && reader.can_ask_for_cached {
            match image.read_cached(at.offset, buffers) {
                // tmpfs, overlayfs and FUSE cannot say, so reads there go the way of writes.
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
                    reader.can_ask_for_cached = false;
                    self.ring.signals().log(format_args!(
                        "reads avoid io_uring, as the file system lacks RWF_NOWAIT"
                    ));
                }
                outcome => was_cached = outcome == Ok(true),
            }
        }
        if let Some(mapped) = &mut reader.mapped {
            mapped.note_read(buffers.len(), was_cached, image, self.now);
        }
        if was_cached {
            self.complete(request, &Ok(()))
        } else if buffered && !reader.can_ask_for_cached && self.reads.allows_inline(self.now) {
            self.execute_inline(request)
        } else {
            self.defer(request, Some(at))
        }
    }

    /// Carries the request out on this thread, and learns whether that stalled it.
    fn execute_inline(&mut self, request: Box<Request>) -> Result<(), Fault> {
        if self.now >= self.size_expires {
            self.known_size = 0;
            self.size_expires = self.now + BATCH;
        }
        let operation = request.operation;
        let bytes = request.data_len();
        let started = self.now;
        if self.is_on_vcpu {
            self.vcpu_sleeps.before_call();
        }
        let outcome = request.execute(&self.disk, self.write_through, &mut self.known_size);
        self.complete(request, &outcome)?;
        let took = self.now - started;
        let has_stalled = if self.is_on_vcpu {
            self.vcpu_sleeps.stalled(bytes, took)
        } else {
            self.thread_sleeps.stalled(bytes, took)
        };
        if has_stalled {
            self.record_stall(operation, took);
        }
        Ok(())
    }

    /// Hands a request that may block to io_uring, or else to the pool.
    fn defer(
        &mut self,
        mut request: Box<Request>,
        location: Option<Location>,
    ) -> Result<(), Fault> {
        if self.is_on_vcpu {
            self.left_by_vcpu.push_back(request);
            return Ok(());
        }
        self.ring.counters().deferred.add(1);
        self.now = Instant::now();
        if let Some(at) = location
            && self.suits_uring(&request, at)
        {
            if self.uring.taken.is_none() {
                self.uring.take(&self.disk.stack);
            }
            if let Some(uring) = &mut self.uring.taken {
                let Err(refused) = uring.push(request, at) else {
                    return Ok(uring.submit_if_many()?);
                };
                request = refused;
            }
        }
        if !matches!(request.operation, Operation::Read { .. } | Operation::Write { .. }) {
            request.write_blocker = Some(Arc::clone(&self.disk.write_blockers));
        }
        self.submit_to_pool(request)
    }

    /// Whether io_uring needs no thread for this. For a buffered write it would start one of its
    /// own, which is slower than ours and does not tell how long the call took.
    fn suits_uring(&self, request: &Request, at: Location) -> bool {
        let image = self.disk.image(at.layer);
        let offset = at.offset;
        match request.operation {
            _ if request.data_len() > MAX_URING_BYTES => false,
            Operation::Read { .. } => {
                self.readers[at.layer].can_ask_for_cached
                    && image.is_aligned(offset, &request.chain.writable)
            }
            Operation::Write { .. } => {
                image.geometry().direct.is_some()
                    && !self.write_through
                    && !image.expects_partial_blocks()
                    && image.is_aligned(offset, &request.chain.readable)
                    && image.check_not_shrunk(offset + request.data_len() as u64, &mut 0).is_ok()
            }
            _ => false,
        }
    }

    fn submit_to_pool(&mut self, request: Box<Request>) -> Result<(), Fault> {
        let write_through = self.write_through;
        let new_runner = || {
            let disk = Arc::clone(&self.disk);
            Ok(move |request| execute_blocking(request, &disk, write_through))
        };
        match self.pool.submit(request, new_runner) {
            Ok(()) => Ok(()),
            // The host has no thread to give, so this one has to block.
            Err(request) => self.finish(execute_blocking(request, &self.disk, write_through)),
        }
    }

    /// Completes the requests that io_uring and the pool are done with.
    fn collect_background(&mut self) -> Result<(), Fault> {
        if let Some(uring) = &mut self.uring.taken {
            uring.submit()?;
        }
        while let Some((request, moved)) = self.uring.taken.as_mut().and_then(Uring::take_finished)
        {
            match moved {
                Ok(len) if len == request.data_len() => self.complete(request, &Ok(()))?,
                Err(error) if !uring::is_transient(&error) => {
                    self.complete(request, &Err(error.into()))?;
                }
                // Doing it again either finishes it or tells why it stopped short.
                _ => self.submit_to_pool(request)?,
            }
        }
        while let Some(finished) = self.pool.take_finished() {
            self.finish(finished)?;
        }
        Ok(())
    }

    fn finish(&mut self, Finished { mut request, outcome, stall }: Finished) -> Result<(), Fault> {
        let operation = request.operation;
        request.write_blocker = None;
        self.complete(request, &outcome)?;
        if let Some(stall) = stall {
            self.record_stall(operation, stall);
        }
        Ok(())
    }

    fn record_stall(&mut self, operation: Operation, stall: Duration) {
        match operation {
            Operation::Read { .. } => self.reads.record_stall(stall, self.now),
            Operation::Write { .. } => self.writes.record_stall(stall, self.now),
            _ => {}
        }
    }

    /// Writes the request's status, and puts it in the used ring. The interrupt comes later.
    ///
    /// Counts come before the answer, so that they hold all that the guest has seen. The clock is
    /// read afterwards, while the guest is already at work.
    fn complete(&mut self, mut request: Box<Request>, outcome: &Outcome) -> Result<(), Fault> {
        request.count(outcome, self.ring.counters());
        self.ring.push(&request.chain, request.answer(outcome))?;
        self.now = Instant::now();
        request.count_answered(outcome, self.now, self.ring.counters());
        self.spare.push(request);
        Ok(())
    }

    /// Does one round of answering the requests that have been taken, and takes no more. Throttled
    /// ones start early, since a pause cannot wait for a rate limit; their debt stays booked, and
    /// delays the requests after them.
    pub(super) fn drain(&mut self) -> Result<(), Fault> {
        self.is_on_vcpu = false;
        self.accepts_sigbus = false;
        while let Some(request) = self.left_by_vcpu.pop_front() {
            self.start(request)?;
        }
        while let Some(held) = self.throttled.pop_front() {
            self.start(held.request)?;
        }
        self.collect_background()?;
        self.ring.announce();
        Ok(())
    }

    /// Drops the rest of the queue, which waits for the I/O that it has begun.
    pub(super) fn into_ring(self) -> Ring {
        self.ring
    }
}

fn execute_blocking(request: Box<Request>, disk: &Disk, write_through: bool) -> Finished {
    let mut sleeps = SleepDetector::from_now();
    let start = Instant::now();
    let outcome = sys::catch_panic(|| request.execute(disk, write_through, &mut 0));
    let took = start.elapsed();
    let stall = if sleeps.stalled(request.data_len(), took) { Some(took) } else { None };
    Finished { request, outcome, stall }
}
