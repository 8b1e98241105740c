//! Learns from the kernel's log whom the out-of-memory killer has chosen.
//!
//! `/proc/vmstat` counts the kills too, but does not name the victims.

use std::iter;

use crate::kernel_log::KernelLog;

/// The IDs of the processes whose killing is among the new records of `log`.
pub fn victims(log: &KernelLog) -> Vec<i32> {
    iter::from_fn(|| log.next_record()).filter_map(|record| victim(&record)).collect()
}

/// Parses the line of `__oom_kill_process`. No program can write one with the kernel's priority of
/// 3.
fn victim(record: &str) -> Option<i32> {
    let (_, rest) = record.strip_prefix("3,")?.split_once(": Killed process ")?;
    rest.split_once(' ')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_own_line_names_a_victim() {
        let line = "412,5,-;Memory cgroup out of memory: Killed process 71 (dd) total-vm:9kB\n";
        assert_eq!(victim(&format!("3,{line}")), Some(71));
        assert_eq!(victim(&format!("11,{line}")), None);
        assert_eq!(victim("3,413,6,-;EXT4-fs error\n"), None);
    }
}
