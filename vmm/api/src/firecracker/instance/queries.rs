//! The answers to `GET` requests.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use turnstile_devices::virtio::balloon::{PAGE_BYTES, Status};
use turnstile_vmm::Vm;

use super::{Instance, NOT_STARTED};
use crate::firecracker::VERSION;
use crate::firecracker::action::Query;
use crate::firecracker::config::{Config, HugePages, Machine};
use crate::firecracker::translate::MIB;

impl Instance {
    pub(super) fn answer(&self, query: Query) -> Result<Value> {
        let config = &self.config;
        Ok(match query {
            Query::Instance => {
                let state = match &self.running {
                    None => "Not started",
                    Some(running) if running.is_paused => "Paused",
                    Some(_) => "Running",
                };
                json!({ "id": self.id, "state": state, "vmm_version": VERSION, "app_name": "Turnstile" })
            }
            Query::Version => json!({ "firecracker_version": VERSION }),
            Query::Machine => json!(self.machine()),
            Query::Config => serde_json::to_value(Config {
                machine_config: Some(self.machine()),
                ..config.without_outputs()
            })?,
            Query::Metadata => self.metadata.get(),
            Query::Balloon => json!(config.balloon()?),
            Query::BalloonStatistics => {
                let vm = self.started()?;
                let has_statistics = config.balloon()?.stats_polling_interval_s > 0;
                ensure!(has_statistics, "the balloon has no stats_polling_interval_s");
                balloon_statistics(vm.balloon_status()?)
            }
            Query::Hinting => {
                let vm = self.started()?;
                config.check_hinting()?;
                let hinting = vm.balloon_status()?.hinting.unwrap_or_default();
                json!({ "host_cmd": hinting.host_cmd, "guest_cmd": hinting.guest_cmd })
            }
            Query::Memory => {
                let vm = self.started()?;
                let mut answer = json!(config.memory()?);
                let status = vm.memory_status()?;
                answer["plugged_size_mib"] = json!(status.plugged_bytes / MIB);
                answer["requested_size_mib"] = json!(status.requested_bytes / MIB);
                answer
            }
            Query::Stats => json!(self.started()?.stats()),
        })
    }

    /// Clients of Firecracker 1.16 need `huge_pages`, and know only `None` as its default.
    fn machine(&self) -> Machine {
        let machine = self.config.machine();
        Machine { huge_pages: machine.huge_pages.or(Some(HugePages::None)), ..machine }
    }

    fn started(&self) -> Result<&Vm> {
        Ok(self.vm().context(NOT_STARTED)?)
    }
}

/// A figure that the guest has not given is left out.
fn balloon_statistics(Status { size, guest, .. }: Status) -> Value {
    let mib = |pages: u32| u64::from(pages) * PAGE_BYTES / MIB;
    let mut answer = json!({
        "target_pages": size.target_pages,
        "actual_pages": size.actual_pages,
        "target_mib": mib(size.target_pages),
        "actual_mib": mib(size.actual_pages),
    });
    let guest = guest.unwrap_or_default();
    let figures = [
        ("swap_in", guest.swapped_in_bytes),
        ("swap_out", guest.swapped_out_bytes),
        ("major_faults", guest.major_faults),
        ("minor_faults", guest.minor_faults),
        ("free_memory", guest.free_bytes),
        ("total_memory", guest.total_bytes),
        ("available_memory", guest.available_bytes),
        ("disk_caches", guest.cache_bytes),
        ("hugetlb_allocations", guest.hugetlb_allocations),
        ("hugetlb_failures", guest.hugetlb_failures),
        ("oom_kill", guest.oom_kills),
        ("alloc_stall", guest.allocation_stalls),
        ("async_scan", guest.async_scanned_bytes),
        ("direct_scan", guest.direct_scanned_bytes),
        ("async_reclaim", guest.async_reclaimed_bytes),
        ("direct_reclaim", guest.direct_reclaimed_bytes),
    ];
    for (key, figure) in figures {
        if let Some(figure) = figure {
            answer[key] = figure.into();
        }
    }
    answer
}
