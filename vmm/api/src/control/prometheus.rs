//! The statistics in Prometheus's text format, 0.0.4. A figure that is absent has no sample.

use std::collections::BTreeMap;
use std::fmt::Display;

use turnstile_vmm::Stats;
use turnstile_vmm::stats::{Balloon, Counts, Device, Latency, Passthrough, Share, Vcpu};

/// The media type of a [`MetricsPage`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4";

/// Every scrape has these buckets: from a microsecond to a minute.
const BUCKET_BITS: std::ops::RangeInclusive<u32> = 10..=36;

/// A metric's name after `turnstile_`, and its help. A name that ends in `_total` is a counter's.
type Metric<'a> = (&'a str, &'a str);

/// The metrics of any number of VMs, with the samples of each metric together, as the format wants.
#[derive(Default)]
pub struct MetricsPage {
    /// The labels of the VM that is being added.
    vm_labels: String,
    families: BTreeMap<String, String>,
}

pub fn render(id: &str, stats: &Stats) -> String {
    let mut page = MetricsPage::default();
    page.add_vm(id, &[], stats);
    page.into_text()
}

impl MetricsPage {
    /// Adds a VM's samples. Each has `id` as its label `vm`, and then `labels`.
    pub fn add_vm(&mut self, id: &str, labels: &[(&str, &str)], stats: &Stats) {
        self.vm_labels = format!("vm=\"{}\"", escape(id));
        for (key, value) in labels {
            self.vm_labels += &label(key, value);
        }
        self.add(
            ("uptime_seconds", "The time since the VM was configured"),
            "",
            seconds(stats.elapsed_ns),
        );
        self.add(("memory_bytes", "The size of the guest's RAM"), "", stats.memory_bytes);
        self.add(
            ("host_emulated", "Whether the host is emulated, so that times are not real"),
            "",
            u8::from(stats.host.emulated),
        );
        for vcpu in &stats.vcpus {
            self.add_vcpu(vcpu);
        }
        for device in &stats.devices {
            self.add_device(device);
        }
        for share in &stats.shares {
            self.add_share(share);
        }
        for device in &stats.passthrough {
            self.add_passthrough(device);
        }
        if let Some(balloon) = &stats.balloon {
            self.add_balloon(balloon);
        }
        if let Some(pages) = stats.pages {
            let metric = ("pages", "Pages that KVM has mapped for the guest");
            for (size, count) in
                [("4k", pages.size_4k), ("2m", pages.size_2m), ("1g", pages.size_1g)]
            {
                self.add(metric, &label("size", size), count);
            }
        }
        for (name, count) in stats.kvm.iter().flatten().filter(|(name, _)| is_metric_name(name)) {
            self.add((&format!("kvm_{name}_total"), "KVM's own counter of that name"), "", count);
        }
        for thread in stats.threads.iter().flatten() {
            for (mode, time) in
                [("user", thread.user_ns), ("system", thread.system_ns), ("guest", thread.guest_ns)]
            {
                let labels = label("thread", &thread.name) + &label("mode", mode);
                self.add(
                    ("thread_cpu_seconds_total", "CPU time by thread"),
                    &labels,
                    seconds(time),
                );
            }
        }
        for stage in &stats.timeline {
            self.add(
                ("start_seconds", "When each stage of the start was done"),
                &label("stage", &stage.stage),
                seconds(stage.done_ns),
            );
        }
    }

    /// The page as it is served.
    pub fn into_text(self) -> String {
        self.families.into_values().collect()
    }

    fn add_vcpu(&mut self, vcpu: &Vcpu) {
        let labels = &label("vcpu", vcpu.id);
        let exits = &vcpu.exits;
        if let Some(total) = exits.total {
            self.add(("exits_total", "Exits from the guest"), labels, total);
        }
        if let Some(lost) = exits.lost_samples {
            let metric =
                ("lost_samples_total", "Samples of the tracepoints that the kernel dropped");
            self.add(metric, labels, lost);
        }
        let metric = ("exit_seconds_total", "The time from each exit to the next entry");
        for (reason, time) in exits.time_ns_by_reason.iter().flatten() {
            self.add(metric, &(labels.clone() + &label("reason", reason)), seconds(*time));
        }
        let mut add_each = |metric, key, counts: Option<&Counts>| {
            for (name, count) in counts.into_iter().flatten() {
                self.add(metric, &(labels.clone() + &label(key, name)), count);
            }
        };
        let metric = ("exits_by_reason_total", "Exits from the guest by reason");
        add_each(metric, "reason", exits.by_reason.as_ref());
        let metric = ("exits_to_vmm_total", "Exits that KVM passed on to Turnstile");
        add_each(metric, "reason", Some(&exits.to_vmm));
        let metric = ("ept_violations_total", "EPT violations by what lies at the address");
        add_each(metric, "region", vcpu.ept_violations.as_ref().map(|all| &all.by_region));
        // After a loss the counts by reason and by region are lower bounds, as these names say.
        if let Some(samples) = &vcpu.samples
            && samples.lost > 0
        {
            let metric = ("sampled_exits_total", "A lower bound on exits by reason");
            add_each(metric, "reason", Some(&samples.exits));
            let metric = ("sampled_ept_violations_total", "A lower bound on EPT violations");
            add_each(metric, "region", samples.ept_violations.as_ref());
        }
    }

    fn add_share(&mut self, share: &Share) {
        if let Some(data) = &share.data {
            for (metric, bytes) in [
                (("fuse_read_bytes_total", "Bytes that FUSE reads delivered"), data.bytes_read),
                (
                    ("fuse_written_bytes_total", "Bytes that FUSE writes accepted"),
                    data.bytes_written,
                ),
                (
                    ("fuse_working_set_bytes", "An estimate of the distinct bytes read"),
                    data.working_set_bytes,
                ),
            ] {
                self.add(metric, &label("share", &share.id), bytes);
            }
        }
        for (name, operation) in share.operations.iter().flatten() {
            let labels = label("share", &share.id) + &label("operation", name);
            self.add(("fuse_requests_total", "FUSE requests served"), &labels, operation.count);
            self.add(("fuse_errors_total", "FUSE requests that failed"), &labels, operation.errors);
            self.add_latency(
                ("fuse_seconds", "The time that FUSE requests take"),
                &labels,
                &operation.latency,
            );
        }
    }

    fn add_passthrough(&mut self, device: &Passthrough) {
        let labels = label("device", &device.id);
        for (space, count) in
            [("config", device.config_accesses), ("bar", device.register_accesses)]
        {
            let metric =
                ("passthrough_accesses_total", "Accesses to a real device that were exits");
            self.add(metric, &(labels.clone() + &label("space", space)), count);
        }
        for (kind, count) in device.interrupts.iter().flatten() {
            let metric = ("passthrough_interrupts_total", "Interrupts that the host has relayed");
            self.add(metric, &(labels.clone() + &label("kind", kind)), count);
        }
    }

    fn add_balloon(&mut self, balloon: &Balloon) {
        self.add(
            ("balloon_target_bytes", "The size asked of the balloon"),
            "",
            balloon.target_bytes,
        );
        self.add(("balloon_actual_bytes", "The size of the balloon"), "", balloon.actual_bytes);
        let Some(guest) = balloon.guest else { return };
        for (name, figure) in [
            ("guest_memory_total_bytes", guest.total_bytes),
            ("guest_memory_free_bytes", guest.free_bytes),
            ("guest_memory_available_bytes", guest.available_bytes),
            ("guest_memory_cache_bytes", guest.cache_bytes),
            ("guest_swapped_in_bytes_total", guest.swapped_in_bytes),
            ("guest_swapped_out_bytes_total", guest.swapped_out_bytes),
            ("guest_major_faults_total", guest.major_faults),
            ("guest_minor_faults_total", guest.minor_faults),
            ("guest_oom_kills_total", guest.oom_kills),
        ] {
            if let Some(figure) = figure {
                self.add((name, "The guest's own figure, from its balloon"), "", figure);
            }
        }
    }

    fn add_device(&mut self, device: &Device) {
        let accesses =
            ("device_register_accesses_total", "Accesses to a device's registers, doorbells apart");
        self.add(accesses, &label("device", &device.id), device.register_accesses);
        if let Some(bytes) = device.working_set_bytes {
            let metric = ("device_working_set_bytes", "An estimate of the distinct bytes read");
            self.add(metric, &label("device", &device.id), bytes);
        }
        for (index, queue) in device.queues.iter().enumerate() {
            let labels = label("device", &device.id) + &label("queue", index);
            for (metric, count) in [
                (("device_requests_total", "Requests completed"), queue.requests),
                (("device_read_bytes_total", "Bytes delivered to the guest"), queue.bytes_read),
                (
                    ("device_written_bytes_total", "Bytes accepted from the guest"),
                    queue.bytes_written,
                ),
                (("device_flushes_total", "Flushes completed"), queue.flushes),
                (("device_deferred_total", "Requests served in the background"), queue.deferred),
                (
                    ("device_throttled_total", "Requests that waited for a rate limit"),
                    queue.throttled,
                ),
                (
                    ("device_notifications_total", "Doorbell writes by the guest"),
                    queue.notifications,
                ),
                (("device_interrupts_total", "Interrupts raised"), queue.interrupts),
                (("device_errors_total", "Failed requests and broken rings"), queue.errors),
            ] {
                self.add(metric, &labels, count);
            }
            self.add_latency(
                ("device_request_seconds", "The time that requests take"),
                &labels,
                &queue.latency,
            );
            let metric = (
                "device_throttled_seconds_total",
                "The time during which a request waits for a rate limit",
            );
            self.add(metric, &labels, seconds(queue.throttled_ns));
            let metric = (
                "device_operation_seconds",
                "The time that a disk's requests take, rate limits apart",
            );
            for (name, latency) in &queue.latency_by_operation {
                self.add_latency(metric, &(labels.clone() + &label("operation", name)), latency);
            }
        }
    }

    fn add_latency(&mut self, metric: Metric, labels: &str, latency: &Latency) {
        let up_to = |bound| {
            latency.buckets.iter().filter(|it| it.below_ns <= bound).map(|it| it.count).sum::<u64>()
        };
        let mut add = |suffix, labels: &str, value: &dyn Display| {
            self.add_sample(metric, "histogram", suffix, labels, value);
        };
        for bound in BUCKET_BITS.map(|bits| 1 << bits) {
            add("_bucket", &(labels.to_owned() + &label("le", seconds(bound))), &up_to(bound));
        }
        add("_bucket", &(labels.to_owned() + &label("le", "+Inf")), &up_to(u64::MAX));
        add("_sum", labels, &seconds(latency.total_ns));
        add("_count", labels, &up_to(u64::MAX));
    }

    fn add(&mut self, metric: Metric, labels: &str, value: impl Display) {
        let kind = if metric.0.ends_with("_total") { "counter" } else { "gauge" };
        self.add_sample(metric, kind, "", labels, &value);
    }

    fn add_sample(
        &mut self,
        metric: Metric,
        kind: &str,
        suffix: &str,
        labels: &str,
        value: &dyn Display,
    ) {
        let (name, help) = metric;
        let name = format!("turnstile_{name}");
        let header = || format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
        let family = self.families.entry(name.clone()).or_insert_with(header);
        *family += &format!("{name}{suffix}{{{}{labels}}} {value}\n", self.vm_labels);
    }
}

fn label(key: &str, value: impl Display) -> String {
    format!(",{key}=\"{}\"", escape(&value.to_string()))
}

/// Statistics may come from another process, and one VM's must not spoil a page of many.
fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn is_metric_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_sample() {
        assert_eq!(label("pod", "a\"} 1\nb\\"), r#",pod="a\"} 1\nb\\""#);
    }
}
