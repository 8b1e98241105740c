//! What one container needs of its VM.
//!
//! A memory request is only inferred, so the shim cannot follow a resize of one, nor see that of a
//! `system-node-critical` pod.

use serde_json::Value;

use super::Spec;

const DEFAULT_PERIOD: u64 = 100_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    pub cpu_quota: Option<u64>,
    pub cpu_period: Option<u64>,
    /// The kubelet asks for 1,024 for each processor that a container requests.
    pub cpu_shares: Option<u64>,
    pub memory_limit: Option<u64>,
    /// In bytes, and 0 outside Kubernetes.
    pub memory_request: u64,
}

impl Spec {
    pub fn demand(&self) -> Demand {
        let mut demand = Demand::default().updated(&self.json["linux"]["resources"]);
        if self.sandbox_id().is_some() {
            // SAFETY: the call has no preconditions.
            let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
            let host_bytes = pages.unsigned_abs() * rustix::param::page_size() as u64;
            demand.memory_request =
                request_behind(self.process_defaults().oom_score_adj, host_bytes);
        }
        demand
    }
}

impl Demand {
    /// In OCI `resources`, a missing value or 0 changes nothing, and -1 lifts a limit.
    pub fn updated(self, resources: &Value) -> Self {
        let value = |pointer: &str, old| match resources.pointer(pointer).and_then(Value::as_i64) {
            None | Some(0) => old,
            Some(new) => u64::try_from(new).ok(),
        };
        Self {
            cpu_quota: value("/cpu/quota", self.cpu_quota),
            cpu_period: value("/cpu/period", self.cpu_period),
            cpu_shares: value("/cpu/shares", self.cpu_shares),
            memory_limit: value("/memory/limit", self.memory_limit),
            ..self
        }
    }

    /// The CPU limit in thousandths of a processor, or 0 without one.
    pub fn millicpus(&self) -> u64 {
        self.cpu_quota.unwrap_or(0).saturating_mul(1000) / self.cpu_period.unwrap_or(DEFAULT_PERIOD)
    }
}

/// The CRI does not carry a memory request. But the kubelet gives a burstable container the score
/// 1000 - 1000 * request / capacity, within 2 and 999, which bounds the request from above.
fn request_behind(oom_score_adj: i64, host_bytes: u64) -> u64 {
    match u64::try_from(oom_score_adj) {
        Ok(score @ 2..=999) => host_bytes / 1000 * (1001 - score),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_update_changes_only_what_it_names() {
        let first =
            json!({ "cpu": { "quota": 75_000, "period": 50_000 }, "memory": { "limit": 9 } });
        let demand = Demand::default().updated(&first);
        assert_eq!((demand.millicpus(), demand.memory_limit), (1500, Some(9)));
        assert_eq!(demand.updated(&json!({ "cpu": { "quota": 0 }, "memory": {} })), demand);
        let lifted = demand.updated(&json!({ "memory": { "limit": -1 } }));
        assert_eq!(lifted, Demand { memory_limit: None, ..demand });
    }

    #[test]
    fn a_request_is_never_taken_for_less_than_it_was() {
        let host: u64 = 64_000 << 20;
        for request in [1 << 20, 100 << 20, 4 << 30, 60 << 30] {
            let score = (1000 - 1000 * request / host).min(999);
            let found = request_behind(score.cast_signed(), host);
            assert!((request..=request + host / 500).contains(&found), "{request}: {found}");
        }
        assert_eq!([-997, 0, 1000].map(|score| request_behind(score, host)), [0; 3]);
    }
}
