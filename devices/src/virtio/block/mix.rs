//! Judges from a queue's counters whether its requests suit a vCPU.
//!
//! A request that has to wait would cost an exit to user space on top of the wake-up of the queue's
//! thread. A large one would keep the guest from running for longer than that wake-up takes.

use crate::counters::QueueCounters;

/// The number of requests from which the mix is judged.
const SAMPLE: u64 = 128;

/// The most that a vCPU is given, as a share of requests that wait and as a mean size.
const MAX_WAITING_PERCENT: u64 = 25;
const MAX_MEAN_BYTES: u64 = 64 << 10;

/// The counters at the last judgement, and its result.
pub(super) struct RequestMix {
    requests: u64,
    waited: u64,
    bytes: u64,
    suits_vcpu: bool,
}

impl RequestMix {
    pub(super) fn new(counters: &QueueCounters) -> Self {
        Self {
            requests: counters.requests.get(),
            waited: counters.deferred.get() + counters.throttled.get(),
            bytes: counters.bytes_read.get() + counters.bytes_written.get(),
            suits_vcpu: false,
        }
    }

    pub(super) fn suits_vcpu(&mut self, counters: &QueueCounters) -> bool {
        let mut next = Self::new(counters);
        let requests = next.requests - self.requests;
        if requests >= SAMPLE {
            // A change of thread takes milliseconds, so it needs a mix well within the limits.
            let margin = if self.suits_vcpu { 1 } else { 2 };
            let waiting_percent = 100 * (next.waited - self.waited) / requests;
            let mean_bytes = (next.bytes - self.bytes) / requests;
            next.suits_vcpu = margin * waiting_percent <= MAX_WAITING_PERCENT
                && margin * mean_bytes <= MAX_MEAN_BYTES;
            *self = next;
        }
        self.suits_vcpu
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mix_between_the_limits_stays_where_it_is() {
        let counters = QueueCounters::default();
        let mut mix = RequestMix::new(&counters);
        let mut judge = |waited, kib: u64| {
            counters.requests.add(200);
            counters.deferred.add(waited);
            counters.bytes_read.add(200 * (kib << 10));
            mix.suits_vcpu(&counters)
        };
        assert_eq!([judge(40, 4), judge(0, 48), judge(2, 4)], [false, false, true]);
        assert_eq!([judge(40, 4), judge(0, 48), judge(0, 128)], [true, true, false]);
        assert_eq!([judge(0, 4), judge(60, 4)], [true, false]);
    }
}
