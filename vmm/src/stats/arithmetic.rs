//! Sums and differences of counts.

use std::collections::BTreeMap;

use super::{Bucket, Latency, Operation, Samples, ShareData, Stats, Thread, Traffic};

type Operator = fn(u64, u64) -> u64;

/// Holds counts that combine one by one with those of another.
pub(crate) trait Combine {
    fn combine(&mut self, other: &Self, operator: Operator);
}

pub(crate) fn sum<T: Combine>(mut sum: T, more: &T) -> T {
    sum.combine(more, u64::saturating_add);
    sum
}

impl Stats {
    /// What happened between `earlier`, a snapshot of the same VM, and this one.
    ///
    /// What is not a count, such as `pages`, is this snapshot's. `phases` has those that ended in
    /// between, and `timeline` the stages that did.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let minus: Operator = u64::saturating_sub;
        let mut span = self.clone();
        span.elapsed_ns.combine(&earlier.elapsed_ns, minus);
        span.kvm.combine(&earlier.kvm, minus);
        for (vcpu, earlier) in span.vcpus.iter_mut().zip(&earlier.vcpus) {
            vcpu.exits.to_vmm.combine(&earlier.exits.to_vmm, minus);
            vcpu.kvm.combine(&earlier.kvm, minus);
            vcpu.samples.combine(&earlier.samples, minus);
        }
        for device in &mut span.devices {
            let Some(earlier) = earlier.devices.iter().find(|it| it.id == device.id) else {
                continue;
            };
            device.register_accesses.combine(&earlier.register_accesses, minus);
            for (queue, earlier) in device.queues.iter_mut().zip(&earlier.queues) {
                queue.combine(earlier, minus);
            }
        }
        for (share, earlier) in span.shares.iter_mut().zip(&earlier.shares) {
            share.register_accesses.combine(&earlier.register_accesses, minus);
            share.operations.combine(&earlier.operations, minus);
            share.data.combine(&earlier.data, minus);
        }
        for device in &mut span.passthrough {
            let Some(earlier) = earlier.passthrough.iter().find(|it| it.id == device.id) else {
                continue;
            };
            device.config_accesses.combine(&earlier.config_accesses, minus);
            device.register_accesses.combine(&earlier.register_accesses, minus);
            device.interrupts.combine(&earlier.interrupts, minus);
        }
        for thread in span.threads.iter_mut().flatten() {
            if let Some(earlier) =
                earlier.threads.iter().flatten().find(|it| it.name == thread.name)
            {
                thread.combine(earlier, minus);
            }
        }
        span.timeline.retain(|stage| !earlier.timeline.contains(stage));
        let last_before = earlier.phases.last().map(|phase| phase.number);
        span.phases.retain(|phase| Some(phase.number) > last_before);
        span.summarized()
    }
}

impl Combine for u64 {
    fn combine(&mut self, other: &Self, operator: Operator) {
        *self = operator(*self, *other);
    }
}

impl<T: Combine + Default> Combine for BTreeMap<String, T> {
    fn combine(&mut self, other: &Self, operator: Operator) {
        for (name, count) in other {
            self.entry(name.clone()).or_default().combine(count, operator);
        }
    }
}

/// What is absent from either is absent from the result.
impl<T: Combine> Combine for Option<T> {
    fn combine(&mut self, other: &Self, operator: Operator) {
        match (self.as_mut(), other) {
            (Some(this), Some(other)) => this.combine(other, operator),
            _ => *self = None,
        }
    }
}

impl Combine for Latency {
    fn combine(&mut self, other: &Self, operator: Operator) {
        self.total_ns.combine(&other.total_ns, operator);
        for &Bucket { below_ns, count } in &other.buckets {
            match self.buckets.binary_search_by_key(&below_ns, |bucket| bucket.below_ns) {
                Ok(index) => self.buckets[index].count.combine(&count, operator),
                Err(index) => {
                    self.buckets.insert(index, Bucket { below_ns, count: operator(0, count) })
                }
            }
        }
        self.buckets.retain(|bucket| bucket.count > 0);
    }
}

/// Every field must be named, so that a new one cannot be forgotten.
macro_rules! combine_fields {
    ($type:ident { $($field:ident),* } $(except $($other:ident),*)?) => {
        impl Combine for $type {
            fn combine(&mut self, other: &Self, operator: Operator) {
                let Self { $($field,)* $($($other: _),*)? } = other;
                $(self.$field.combine($field, operator);)*
            }
        }
    };
}

combine_fields!(Operation { count, errors, latency });
combine_fields!(Samples { lost, exits, ept_violations, time_ns });
combine_fields!(ShareData { bytes_read, bytes_written } except cache, working_set_bytes);
combine_fields!(Thread { total_ns, user_ns, system_ns, guest_ns } except name);
combine_fields!(Traffic {
    requests, bytes_read, bytes_written, flushes, deferred, throttled, throttled_ns, notifications,
    interrupts, errors, latency, latency_by_operation
} except exits_per_request);
