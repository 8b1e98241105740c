//! What it takes to sample tracepoints on this host.

use std::fs;

/// The highest level that Linux itself knows. Debian and Ubuntu add higher ones, at which
/// `perf_event_open` takes CAP_SYS_ADMIN, and CAP_PERFMON counts for nothing.
const MAX_UPSTREAM_PARANOIA: i32 = 2;

/// All that a user must do, in words.
pub(super) fn remedy() -> String {
    remedy_at(&fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default())
}

fn remedy_at(paranoia: &str) -> String {
    let usual = "run as root, or with CAP_PERFMON";
    if paranoia.trim().parse().is_ok_and(|level: i32| level > MAX_UPSTREAM_PARANOIA) {
        format!("{usual} and `sysctl kernel.perf_event_paranoid={MAX_UPSTREAM_PARANOIA}`")
    } else {
        usual.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sysctl_is_named_only_where_it_overrides_the_capability() {
        let levels = ["-1\n", "2\n", "", "3\n", "4\n"];
        let is_named = levels.map(|level| remedy_at(level).contains("perf_event_paranoid=2"));
        assert_eq!(is_named, [false, false, false, true, true]);
    }
}
