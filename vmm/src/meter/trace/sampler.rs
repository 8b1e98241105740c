//! Samples KVM's tracepoints through `perf_event_open`, for one vCPU's thread alone.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use perf_event::events::Tracepoint;
use perf_event::{Builder, Counter, SampleFlag, Sampler};
use rustix::thread::Pid;
use turnstile_sys as sys;
use vmm_sys_util::ioctl::ioctl_with_val;
use vmm_sys_util::ioctl_io_nr;

use super::permission;
use super::tally::Tally;
use super::tracefs::Tracepoints;
use crate::kvm::KICK;
use crate::meter::regions::RegionMap;
use crate::stats::Samples;

ioctl_io_nr!(PERF_EVENT_IOC_SET_OUTPUT, b'$'.into(), 5);

const RECORD_LOST: u32 = 2;
const RECORD_SAMPLE: u32 = 9;
const RECORD_HEADER_LEN: usize = 8;

/// The larger ring holds some 6,000 exits. The smaller is for a tight limit on locked memory.
const RING_SIZES: [usize; 2] = [512 << 10, 64 << 10];

/// The vCPU is kicked after one exit for each so many bytes of its ring. An exit's samples have up
/// to a quarter of that, so four periods fit.
const RING_BYTES_PER_KICK: usize = 1024;

/// After so many kicks the ring must be emptied before the vCPU goes on.
const MAX_KICKS: u32 = 3;

// From fcntl.h.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

/// One thread's perf events, and what they have delivered.
struct Events {
    /// The exit tracepoint, whose ring takes the samples of the others too, in order.
    ring: Sampler,
    ring_len: usize,
    others: Vec<Counter>,
    /// Kicks the vCPU before it can fill the ring, however long the control thread is kept waiting.
    _pacer: Counter,
    timed: bool,
    tally: Tally,
    seen: u64,
    /// The sum of the kernel's notices of loss.
    reported_lost: u64,
    lost: u64,
    may_have_overflowed: bool,
}

/// A vCPU's samples, whose ring the control thread empties, or else the vCPU.
pub(crate) struct VcpuSampler {
    events: Mutex<Events>,
    /// How often the vCPU has been kicked since the ring was emptied.
    kicks: AtomicU32,
}

impl VcpuSampler {
    /// Fails with the reason, and how to change that.
    pub(super) fn attach(
        thread: Pid,
        points: &Tracepoints,
        regions: &RegionMap,
    ) -> Result<Self, String> {
        let [large, small] = RING_SIZES;
        let open = |ring_len| Events::open(thread, points, regions, ring_len);
        match open(large).or_else(|_| open(small)) {
            Ok(events) => Ok(Self { events: Mutex::new(events), kicks: AtomicU32::new(0) }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(format!(
                "perf_event_open is not allowed ({error}); {}, and enough of `ulimit -l`",
                permission::remedy()
            )),
            Err(error) => Err(format!("perf_event_open failed: {error}")),
        }
    }

    /// The descriptor is readable when the ring is an eighth full.
    pub(crate) fn fd(&self) -> RawFd {
        sys::lock(&self.events).ring.as_raw_fd()
    }

    /// The counts up to this moment. `total` is KVM's own count of the exits, read before.
    pub(super) fn samples(&self, total: Option<u64>) -> Samples {
        let mut events = sys::lock(&self.events);
        events.drain();
        // When the kernel skips a tracepoint's BPF programs, whoever's they are, it drops the sample
        // too, and leaves no notice.
        events.lost = events.lost.max(events.tally.missing(total));
        events.tally.samples(events.lost)
    }

    /// Leaves the exit that the vCPU is in out of the times.
    pub(crate) fn forget_this_exit(&self) {
        let mut events = sys::lock(&self.events);
        events.drain();
        events.tally.interrupt();
    }

    /// Empties the ring.
    pub(crate) fn drain(&self) {
        let mut events = sys::lock(&self.events);
        events.drain();
        self.kicks.store(0, Ordering::Relaxed);
    }

    /// Notes a kick of the vCPU, and empties the ring if it could fill before the next.
    pub(crate) fn count_kick(&self) {
        if self.kicks.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_KICKS {
            self.drain();
        }
    }
}

impl Events {
    fn open(
        thread: Pid,
        points: &Tracepoints,
        regions: &RegionMap,
        ring_len: usize,
    ) -> io::Result<Self> {
        let timed = points.entry.is_some();
        let event = |id| {
            Builder::new(Tracepoint::with_id(id))
                .observe_pid(thread.as_raw_nonzero().get())
                .include_kernel()
                .sample_period(1)
                .sample(if timed { SampleFlag::RAW | SampleFlag::TIME } else { SampleFlag::RAW })
                .wakeup_watermark(ring_len / 8)
                .enabled(true)
                .build()
        };
        let ring = event(points.exit)?.sampled(ring_len)?;
        let join = |id| {
            let counter = event(id)?;
            let ring = ring.as_raw_fd().unsigned_abs().into();
            // SAFETY: the request takes a descriptor by value, and touches no memory.
            match unsafe { ioctl_with_val(&counter, PERF_EVENT_IOC_SET_OUTPUT(), ring) } {
                0 => Ok(counter),
                _ => Err(io::Error::last_os_error()),
            }
        };
        let others = points
            .entry
            .into_iter()
            .chain([points.page_fault])
            .map(join)
            .collect::<io::Result<_>>()?;
        let tally = Tally::new(points.clone(), regions.clone());
        Ok(Self {
            ring,
            ring_len,
            others,
            _pacer: kick_every(ring_len / RING_BYTES_PER_KICK, points.exit, thread)?,
            timed,
            tally,
            seen: 0,
            reported_lost: 0,
            lost: 0,
            may_have_overflowed: false,
        })
    }

    fn drain(&mut self) {
        // The kernel reports a loss only with the next sample, which may never come. Asking it for
        // its counts interrupts the guest, so that is done only if the ring may have been full.
        self.may_have_overflowed |= self.read_records() > self.ring_len / 2;
        if self.may_have_overflowed {
            let counters = self.others.iter_mut().chain([self.ring.as_counter_mut()]);
            let fired: u64 = counters.filter_map(|counter| counter.read().ok()).sum();
            self.may_have_overflowed = self.read_records() > self.ring_len / 2;
            self.lost = self.lost.max(fired.saturating_sub(self.seen));
        }
        self.lost = self.lost.max(self.reported_lost);
    }

    /// Reads records, and returns their bytes. Reading stops after a ring's worth, however fast they come.
    fn read_records(&mut self) -> usize {
        let mut total = 0;
        while total < self.ring_len
            && let Some(record) = self.ring.next_record()
        {
            total += RECORD_HEADER_LEN + record.len();
            let body = record.to_contiguous();
            let word =
                |index: usize| body.as_chunks().0.get(index).copied().map_or(0, u64::from_le_bytes);
            if record.ty() == RECORD_SAMPLE {
                // The time if it was asked for, then the raw sample behind its 32-bit length.
                let (time, raw_offset) = if self.timed { (word(0), 12) } else { (0, 4) };
                self.tally.add(time, body.get(raw_offset..).unwrap_or_default());
                self.seen += 1;
            } else if record.ty() == RECORD_LOST {
                self.tally.interrupt();
                self.reported_lost += word(1);
            }
        }
        total
    }
}

/// Has the kernel kick `thread` each time that it has passed `tracepoint` so many times.
fn kick_every(period: usize, tracepoint: u64, thread: Pid) -> io::Result<Counter> {
    let thread = thread.as_raw_nonzero().get();
    let counter = Builder::new(Tracepoint::with_id(tracepoint))
        .observe_pid(thread)
        .include_kernel()
        .sample_period(period as u64)
        .enabled(true)
        .build()?;
    let fd = counter.as_raw_fd();
    let owner = [F_OWNER_TID, thread];
    // SAFETY: the first call reads an `f_owner_ex`, which is two `int`s. The others take numbers.
    let failed = unsafe {
        libc::fcntl(fd, F_SETOWN_EX, &raw const owner) != 0
            || libc::fcntl(fd, F_SETSIG, KICK) != 0
            || libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(counter) }
}
