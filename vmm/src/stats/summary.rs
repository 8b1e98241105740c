//! Works out the totals and ratios from what each vCPU and queue counted.

use super::{
    Counts, Device, EptViolations, Exits, Operation, Samples, Share, Stats, Traffic, key, sum,
};

impl Stats {
    pub(crate) fn summarized(mut self) -> Self {
        for vcpu in &mut self.vcpus {
            let to_vmm = std::mem::take(&mut vcpu.exits.to_vmm);
            (vcpu.exits, vcpu.ept_violations) =
                exits(vcpu.samples.as_ref(), vcpu.kvm.as_ref(), to_vmm);
        }
        let samples = self.vcpus.iter().map(|vcpu| vcpu.samples.clone());
        let samples = samples.reduce(|all, more| sum(all, &more)).flatten();
        let to_vmm = self.vcpus.iter().map(|vcpu| &vcpu.exits.to_vmm).fold(Counts::new(), sum);
        (self.exits, self.ept_violations) = exits(samples.as_ref(), self.kvm.as_ref(), to_vmm);
        for device in &mut self.devices {
            device.summarize();
        }
        if self.shares.iter().any(|share| share.operations.is_none()) {
            for key in ["shares[].operations", "shares[].data"] {
                self.unavailable
                    .insert(key.into(), "only Turnstile's own server reports them".into());
            }
        }
        if self.passthrough.iter().any(|device| device.interrupts.is_none()) {
            let reason = "the host's kernel does not give them in /sys/kernel/irq";
            self.unavailable.insert("passthrough[].interrupts".into(), reason.into());
        }
        self.name_sources();
        self
    }

    fn name_sources(&mut self) {
        let exits = &self.exits;
        let total_source = if exits.lost_samples == Some(0) { "tracepoints" } else { "kvm_stats" };
        self.sources.clear();
        for (key, source, is_present) in [
            (key::EXIT_TOTAL, total_source, exits.total.is_some()),
            (key::EXIT_REASONS, "tracepoints", exits.by_reason.is_some()),
            (key::EXIT_TIME, "tracepoints", exits.time_ns_by_reason.is_some()),
            (key::LOST, "tracepoints", exits.lost_samples.is_some()),
            (key::EPT_VIOLATIONS, "tracepoints", self.ept_violations.is_some()),
            ("exits.to_vmm", "vmm", true),
            ("pages", "kvm_stats", self.pages.is_some()),
            ("kvm", "kvm_stats", self.kvm.is_some()),
            ("devices", "vmm", true),
            ("shares", "server", true),
            ("passthrough", "vmm", true),
            ("threads", "procfs", self.threads.is_some()),
            ("timeline", "vmm", true),
        ] {
            if is_present {
                self.sources.insert(key.into(), source.into());
                self.unavailable.remove(key);
            } else {
                self.unavailable
                    .entry(key.into())
                    .or_insert_with(|| "it has no source here".into());
            }
        }
    }
}

fn exits(
    samples: Option<&Samples>,
    kvm: Option<&Counts>,
    to_vmm: Counts,
) -> (Exits, Option<EptViolations>) {
    let exact = samples.filter(|samples| samples.lost == 0);
    let occurred =
        |counts: &Counts| counts.clone().into_iter().filter(|(_, count)| *count > 0).collect();
    let exits = Exits {
        total: exact.map(|exact| exact.exits.values().sum()).or_else(|| kvm?.get("exits").copied()),
        by_reason: samples.map(|samples| occurred(&samples.exits)),
        time_ns_by_reason: samples.and_then(|samples| samples.time_ns.as_ref().map(occurred)),
        to_vmm,
        lost_samples: samples.map(|samples| samples.lost),
    };
    let by_region = samples.and_then(|samples| samples.ept_violations.clone());
    (exits, by_region.map(|by_region| EptViolations { total: by_region.values().sum(), by_region }))
}

impl Share {
    /// All the share's operations together.
    pub fn total(&self) -> Option<Operation> {
        Some(self.operations.as_ref()?.values().fold(Operation::default(), sum))
    }
}

impl Device {
    fn summarize(&mut self) {
        let per_request = |traffic: &Traffic, more_exits: u64| {
            let exits = traffic.notifications.saturating_add(more_exits);
            if traffic.requests == 0 { None } else { Some(exits as f64 / traffic.requests as f64) }
        };
        self.total = self.queues.iter().fold(Traffic::default(), sum);
        self.total.exits_per_request = per_request(&self.total, self.register_accesses);
        for queue in &mut self.queues {
            queue.exits_per_request = per_request(queue, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_sample_leaves_the_figures_and_an_exact_total() {
        let counts = |name: &str, count| Counts::from([(name.into(), count)]);
        let samples = Samples {
            lost: 1,
            exits: counts("ept_violation", 99),
            ept_violations: Some(counts("ram", 99)),
            time_ns: Some(counts("ept_violation", 5000)),
        };
        let (exits, violations) = exits(Some(&samples), Some(&counts("exits", 100)), Counts::new());
        assert_eq!((exits.total, exits.lost_samples), (Some(100), Some(1)));
        assert_eq!(exits.by_reason, Some(samples.exits));
        assert_eq!(exits.time_ns_by_reason, samples.time_ns);
        assert_eq!(violations.map(|violations| violations.total), Some(99));
    }
}
