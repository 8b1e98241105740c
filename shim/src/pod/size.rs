//! Grows and shrinks a VM with the limits and requests of its containers.
//!
//! - The vCPUs are the sum of the containers' limits and of the requests of those without one, up
//!   to `spare-cpus` beyond the first size.
//! - The memory is `overhead-mib`, the containers' limits, and the requests of those without one.
//!
//! An update that the VM cannot follow fails. A new container starts all the same, and containerd's
//! log says what it lacks.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use turnstile_sys::lock;
use turnstile_vmm::{PluggableMemory, VmBuilder};

use super::client::GuestClient;
use crate::config::{Config, PREFIX};
use crate::guest::protocol::PodRequest;
use crate::spec::{Demand, Spec};
use crate::vm::VmRequest;

const BLOCK_MIB: u64 = 2;
const SLOT_MIB: u64 = 128;

/// Linux then uses plugged memory at once, and keeps most of it free of what it cannot move away.
const ONLINE_MEMORY: &str = "memhp_default_state=online memory_hotplug.online_policy=auto-movable";

#[derive(Clone, Copy, Debug, PartialEq)]
struct Size {
    cpus: u64,
    memory_mib: u64,
}

pub struct Sizer {
    boot: Size,
    most: Size,
    /// Whether an annotation has settled the number of vCPUs, and the memory.
    has_fixed_cpus: bool,
    has_fixed_memory: bool,
    /// Outside a pod, CPU shares are only a weight.
    is_pod: bool,
    /// Whether the pod's cgroup has a memory limit, which ends a VM that outgrows it.
    has_memory_cgroup: bool,
    overhead_mib: u64,
    /// The vCPUs of a VM that has a container without a limit, at least.
    unlimited_cpus: u64,
    /// What the containers without a limit have between them, at least.
    unlimited_mib: u64,
    state: Mutex<State>,
}

struct State {
    size: Size,
    demands: HashMap<String, Demand>,
}

impl Sizer {
    /// `pod` is what [`Config::for_pod`] has made of `host`. Memory that a device may pin cannot
    /// come and go.
    pub fn new(host: &Config, pod: &Config, spec: &Spec, may_get_functions: bool) -> Self {
        let annotations = spec.annotations();
        let is_pod = spec.sandbox_id().is_some();
        let is_annotated = |name| annotations.contains_key(&format!("{PREFIX}{name}"));
        let has_fixed_cpus = is_annotated("cpus");
        let has_fixed_memory = is_annotated("memory-mib");
        let boot = Size { cpus: pod.cpus.into(), memory_mib: pod.memory_mib };
        let mut most = boot;
        if !has_fixed_cpus {
            most.cpus =
                pod.cpus.saturating_add(pod.spare_cpus).max(host.cpus).min(pod.max_cpus).into();
        }
        if !has_fixed_memory && !may_get_functions {
            most.memory_mib += (pod.max_memory_mib - pod.memory_mib) / SLOT_MIB * SLOT_MIB;
        }
        Self {
            boot,
            most,
            has_fixed_cpus,
            has_fixed_memory,
            is_pod,
            has_memory_cgroup: is_pod && spec.limits().memory_bytes.is_some(),
            overhead_mib: host.overhead_mib,
            unlimited_cpus: host.cpus.into(),
            unlimited_mib: host.memory_mib.saturating_sub(host.overhead_mib),
            state: Mutex::new(State { size: boot, demands: HashMap::new() }),
        }
    }

    /// Gives the VM its size at boot, and its room to grow.
    pub fn configure(&self, mut vm: VmBuilder, cmdline: &str) -> Result<VmBuilder> {
        let total_mib = self.most.memory_mib - self.boot.memory_mib;
        if total_mib > 0 {
            let memory = PluggableMemory { total_mib, block_mib: BLOCK_MIB, slot_mib: SLOT_MIB };
            vm = vm.pluggable_memory(memory);
        }
        let cmdline = format!("maxcpus={} {ONLINE_MEMORY} {cmdline}", self.boot.cpus);
        Ok(vm.cpus(self.most.cpus.try_into()?).memory_mib(self.boot.memory_mib).cmdline(&cmdline))
    }

    pub fn demand_of(&self, container: &str) -> Demand {
        lock(&self.state).demands.get(container).copied().unwrap_or_default()
    }

    /// Sizes the VM for this container and the others. If it cannot be that large, it gets as large
    /// as it can, and the error says what is missing.
    pub fn set(&self, client: &GuestClient, container: &str, demand: Demand) -> Result<()> {
        let mut state = lock(&self.state);
        state.demands.insert(container.into(), demand);
        let wanted = self.wanted(&state.demands);
        let cpus = wanted.cpus.min(self.most.cpus);
        if cpus != state.size.cpus {
            client.request(&PodRequest::SetOnlineCpus(cpus.try_into()?))?;
            state.size.cpus = cpus;
        }
        let memory_mib = wanted.memory_mib.min(self.most.memory_mib);
        if memory_mib != state.size.memory_mib {
            let plugged = (memory_mib - self.boot.memory_mib).next_multiple_of(BLOCK_MIB);
            let plugged = plugged.min(self.most.memory_mib - self.boot.memory_mib);
            state.size.memory_mib = 0;
            client.vm.request::<()>(&VmRequest::PlugMemory(plugged))?;
            state.size.memory_mib = memory_mib;
        }
        ensure!(
            cpus == wanted.cpus,
            "the VM needs {} vCPUs, and can have {cpus}; see spare-cpus and max-cpus in shim.toml",
            wanted.cpus
        );
        ensure!(
            memory_mib == wanted.memory_mib,
            "the VM needs {} MiB, and can have {memory_mib}, because of max-memory-mib or of passthrough",
            wanted.memory_mib
        );
        Ok(())
    }

    /// The VM keeps its size until the next container comes, which is often this one's successor.
    pub fn forget(&self, container: &str) {
        lock(&self.state).demands.remove(container);
    }

    fn wanted(&self, demands: &HashMap<String, Demand>) -> Size {
        let mut millicpus: u64 = 0;
        let mut limits: u64 = 0;
        let mut requests = None;
        let mut least_cpus = 0;
        for demand in demands.values() {
            millicpus = millicpus.saturating_add(demand.millicpus());
            if demand.cpu_quota.is_none() && self.is_pod {
                let shares = demand.cpu_shares.unwrap_or(0);
                millicpus = millicpus.saturating_add(shares.saturating_mul(1000) / 1024);
                least_cpus = self.unlimited_cpus;
            }
            match demand.memory_limit {
                Some(bytes) => limits = limits.saturating_add(bytes),
                None => *requests.get_or_insert(0) += demand.memory_request,
            }
        }
        let mib = |bytes: u64| bytes.div_ceil(1 << 20);
        let unlimited = requests.map_or(0, |bytes| mib(bytes).max(self.unlimited_mib));
        let mut size = self.boot;
        if !self.has_fixed_cpus {
            size.cpus = size.cpus.max(millicpus.div_ceil(1000)).max(least_cpus);
        }
        if !self.has_fixed_memory {
            let mut usable = mib(limits) + unlimited;
            // A guest spends 1/64 of its memory on its record of the pages. A quarter of the overhead
            // is there for that.
            let records = (usable / 64).saturating_sub(self.overhead_mib / 4);
            if !self.has_memory_cgroup {
                usable += records;
            } else if records > 0 {
                log::warn!(
                    "the pod gets up to {records} MiB less than its limit; raise overhead-mib in \
                     shim.toml, and the RuntimeClass's overhead by as much"
                );
            }
            size.memory_mib = size.memory_mib.max(self.overhead_mib + usable);
        }
        size
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spec::tests::spec;

    const LIMITED: Demand = Demand {
        cpu_quota: Some(60_000),
        cpu_period: None,
        cpu_shares: Some(8192),
        memory_limit: Some(64 << 20),
        memory_request: 0,
    };

    /// The vCPUs and MiB for `demands`, in a pod whose sandbox has these limits, or outside any.
    fn wanted(host: &Config, pod: Option<(&str, &str)>, demands: &[Demand]) -> (u64, u64) {
        let spec = spec(|it| {
            if let Some((quota, memory)) = pod {
                it["annotations"] = json!({
                    "io.kubernetes.cri.sandbox-id": "pod",
                    "io.kubernetes.cri.sandbox-cpu-quota": quota,
                    "io.kubernetes.cri.sandbox-memory": memory,
                });
            }
        });
        let pod = host.clone().for_pod(spec.limits(), &spec.annotations()).unwrap();
        let sizer = Sizer::new(host, &pod, &spec, false);
        let demands = demands.iter().enumerate().map(|(index, it)| (index.to_string(), *it));
        let size = sizer.wanted(&demands.collect());
        assert!(size.cpus <= sizer.most.cpus);
        (size.cpus, size.memory_mib)
    }

    #[test]
    fn limits_add_up_and_containers_without_one_get_their_requests_or_the_default() {
        let mut host = Config::default();
        let pod = Some(("60000", "67108864"));
        let requesting =
            Demand { cpu_shares: Some(1536), memory_request: 1 << 30, ..Demand::default() };
        assert_eq!(wanted(&host, pod, &[LIMITED]), (1, 160 + 64));
        assert_eq!(wanted(&host, pod, &[LIMITED, LIMITED]), (2, 160 + 128));
        assert_eq!(wanted(&host, pod, &[LIMITED, Demand::default()]), (1, 512 + 64));
        assert_eq!(wanted(&host, pod, &[requesting, requesting]), (3, 160 + 2048));
        assert_eq!(wanted(&host, None, &[requesting]).0, 1);
        host.cpus = 8;
        assert_eq!(wanted(&host, pod, &[LIMITED, Demand::default()]).0, 8);
    }

    #[test]
    fn a_large_guest_gets_room_for_its_page_records_unless_its_cgroup_has_none() {
        let large = [Demand { memory_limit: Some(16 << 30), ..LIMITED }];
        let host = Config::default();
        assert_eq!(wanted(&host, None, &large).1, 160 + 16384 + 216);
        assert_eq!(wanted(&host, Some(("0", "67108864")), &large).1, 160 + 16384);
    }
}
