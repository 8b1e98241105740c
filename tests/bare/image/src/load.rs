//! Keeps requests of any device in flight, and times them.

use turnstile_bare_common::PHASE_PORT;
use turnstile_bare_common::histogram::Histogram;
use turnstile_bare_common::line::{Line, Measured};
use turnstile_bare_common::pattern;
use turnstile_bare_common::step::{Check, Load};

use crate::console::print;
use crate::cpu::{now, spin};
use crate::memory::Heap;
use crate::register::Register;
use crate::virtio::Queue;

const MAX_LANES: usize = 64;

/// A set of lanes, a bit each.
type Lanes = u64;

/// The requests of a load. A lane carries one at a time.
pub trait Requests {
    /// A lane's memory, and what it must remember of its request.
    type Lane;

    /// Lane `n` has this many descriptors to itself, from `n` times as many on.
    const DESCRIPTORS: u16;

    fn new_lane(&self, index: u16, heap: &mut Heap) -> Self::Lane;

    /// Offers the lane's next request, without publishing it.
    fn submit(&mut self, queue: &mut Queue, lane: &mut Self::Lane);

    /// Panics unless the lane's request, which has come back, did what it should.
    fn check(&self, lane: &mut Self::Lane);
}

/// The lanes below `load.depth` are timed. The rest, up to `lane_count`, run beside them.
pub fn run<R: Requests>(
    queue: &mut Queue,
    heap: &mut Heap,
    requests: R,
    load: Load,
    lane_count: u16,
) {
    assert!(load.count != 0 || load.millis != 0, "a load needs `count` or `millis`");
    let max_lanes = MAX_LANES.min((queue.size() / R::DESCRIPTORS).into());
    let fits = load.depth != 0 && usize::from(lane_count) <= max_lanes;
    assert!(fits, "the queue holds 1 to {max_lanes} requests");
    let first = |count: u16| Lanes::MAX >> (Lanes::BITS - u32::from(count));
    let mut lanes = [const { None }; MAX_LANES];
    for index in 0..lane_count {
        lanes[usize::from(index)] = Some(requests.new_lane(index, heap));
    }
    let mut driver = Driver {
        queue,
        requests,
        lanes,
        load,
        submitted_at: [0; MAX_LANES],
        timed: first(load.depth),
        beside: first(lane_count) & !first(load.depth),
        busy: 0,
    };
    if load.warm_up_millis != 0 {
        driver.drive(0, load.warm_up_millis);
        driver.drain();
    }
    let measured = announced(&load, || driver.drive(load.count, load.millis));
    driver.drain();
    print(Line::Measured(measured));
}

/// Puts the lines, pauses and phase marks that `load` asks for around its timed part.
pub fn announced(load: &Load, timed_part: impl FnOnce() -> Measured) -> Measured {
    let mark_phase = |value| {
        if load.phase {
            Register::Port(PHASE_PORT).write8(value);
        }
    };
    print(Line::Timing);
    spin(load.settle_millis * load.tsc_khz);
    mark_phase(1);
    let measured = timed_part();
    mark_phase(0);
    print(Line::Timed);
    spin(load.settle_millis * load.tsc_khz);
    measured
}

struct Driver<'a, R: Requests> {
    queue: &'a mut Queue,
    requests: R,
    lanes: [Option<R::Lane>; MAX_LANES],
    load: Load,
    submitted_at: [u64; MAX_LANES],
    timed: Lanes,
    beside: Lanes,
    busy: Lanes,
}

impl<R: Requests> Driver<'_, R> {
    /// Runs until a limit that is not 0 is reached and the timed requests have all come back.
    fn drive(&mut self, count: u64, millis: u64) -> Measured {
        let mut latencies = Histogram::default();
        let mut beside_requests = 0;
        self.queue.take_kicks();
        let interval = (self.load.tsc_khz * 1000).checked_div(self.load.per_second).unwrap_or(0);
        let mut unsent = if count == 0 { u64::MAX } else { count };
        let start = now();
        let deadline = if millis == 0 { u64::MAX } else { start + millis * self.load.tsc_khz };
        let mut due = start;
        let mut time = start;

        while self.busy & self.timed != 0 || (unsent != 0 && time < deadline) {
            if unsent != 0 && time < deadline {
                for lane in members(self.beside & !self.busy) {
                    self.submit(lane);
                }
                for lane in members(self.timed & !self.busy) {
                    if unsent == 0 || time < due {
                        break;
                    }
                    self.submitted_at[usize::from(lane)] = time;
                    self.submit(lane);
                    unsent -= 1;
                    // A late request does not earn a burst.
                    due = (due + interval).max(time);
                }
                self.queue.publish();
            }
            while let Some(lane) = self.reap() {
                if self.timed & 1 << lane != 0 {
                    latencies.record(now() - self.submitted_at[usize::from(lane)]);
                } else {
                    beside_requests += 1;
                }
            }
            time = now();
        }
        let kicks = self.queue.take_kicks();
        Measured {
            kicks: kicks.count,
            kick_cycles: kicks.cycles,
            beside_requests,
            ..latencies.summary(time - start)
        }
    }

    fn drain(&mut self) {
        while self.busy != 0 {
            self.reap();
        }
    }

    fn submit(&mut self, lane: u16) {
        let state = self.lanes[usize::from(lane)].as_mut().expect("no such lane");
        self.requests.submit(self.queue, state);
        self.busy |= 1 << lane;
    }

    /// Checks a finished request, if there is one, and frees its lane.
    fn reap(&mut self) -> Option<u16> {
        let head = self.queue.pop()?.head;
        let lane = head / R::DESCRIPTORS;
        let in_flight = head % R::DESCRIPTORS == 0 && self.busy.unbounded_shr(lane.into()) & 1 != 0;
        assert!(in_flight, "the device used descriptor {head}, which heads no request");
        self.busy &= !(1 << lane);
        self.requests.check(self.lanes[usize::from(lane)].as_mut().expect("no such lane"));
        Some(lane)
    }
}

/// Panics unless `data` is what the pattern has at `sector`, as far as `check` looks.
pub fn check_read(check: Check, data: &[u8], sector: u64) {
    let intact = match check {
        Check::Nothing => true,
        Check::Ends => pattern::ends_match(data, sector),
        Check::All => pattern::all_match(data, sector),
    };
    assert!(intact, "wrong data in the read at sector {sector}");
}

fn members(mut lanes: Lanes) -> impl Iterator<Item = u16> {
    core::iter::from_fn(move || {
        let lowest = lanes.trailing_zeros();
        lanes &= lanes.checked_sub(1)?;
        lowest.try_into().ok()
    })
}
