//! Decides whether a Linux guest that has shut down got its data to the host.
//!
//! Turnstile's PID 1 reports a last sync that fails. A write to a disk that failed on the host counts
//! as lost in any case: `umount` and other inits drop that error without telling anybody. So does
//! a failed write to a share, if another init has shut the guest down and nothing is reported.

use std::sync::{Arc, Mutex};

use turnstile_devices::bus::BusDevice;
use turnstile_devices::counters::DeviceCounters;
use turnstile_sys as sys;

use crate::agent::printable;
use crate::end::End;
use crate::stats::Share;

const MAX_REPORT_BYTES: usize = 1024;

/// The FUSE requests whose failure can lose data that a program has already written.
const WRITE_REQUESTS: [&str; 3] = ["write", "fsync", "syncfs"];

/// The register that takes PID 1's report, and the devices whose writes may fail.
pub(crate) struct LastSync {
    report: Mutex<Report>,
    devices: Vec<(String, Arc<DeviceCounters>)>,
}

#[derive(Default)]
struct Report {
    /// What failed, in the guest's words.
    text: Vec<u8>,
    is_complete: bool,
}

impl LastSync {
    pub(crate) fn new(devices: Vec<(String, Arc<DeviceCounters>)>) -> Self {
        Self { report: Mutex::default(), devices }
    }

    /// Turns an orderly end into a failure if data was lost.
    pub(crate) fn check_end(&self, end: End, shares: impl FnOnce() -> Vec<Share>) -> End {
        if !matches!(end, End::PowerOff | End::Reboot) {
            return end;
        }
        let report = sys::lock(&self.report);
        let mut causes = Vec::new();
        if report.is_complete && !report.text.is_empty() {
            causes.push(printable(&String::from_utf8_lossy(&report.text)));
        }
        for (id, counters) in &self.devices {
            if let Some(error) = counters.queues.iter().find_map(|it| it.last_write_error()) {
                causes.push(format!("a write to {id} failed on the host: {error}"));
            }
        }
        if !report.is_complete {
            for share in shares().iter().filter(|share| has_failed_write(share)) {
                causes.push(format!("a write to the share {} failed on the host", share.tag));
            }
        }
        if causes.is_empty() {
            return end;
        }
        End::failed(format!("the guest could not write all its data: {}", causes.join("; ")))
    }
}

fn has_failed_write(share: &Share) -> bool {
    let Some(operations) = &share.operations else { return false };
    WRITE_REQUESTS.iter().any(|name| operations.get(*name).is_some_and(|it| it.errors > 0))
}

impl BusDevice for LastSync {
    fn read(&self, _offset: u64, _data: &mut [u8]) {}

    fn write(&self, _offset: u64, data: &[u8]) {
        let mut report = sys::lock(&self.report);
        match *data {
            [0] => report.is_complete = true,
            [byte] if report.text.len() < MAX_REPORT_BYTES => report.text.push(byte),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use turnstile_devices::counters::{Counter, QueueCounters};

    use super::*;

    /// The end of a guest that sends `report` and powers off, after a write has failed.
    fn end_after(report: &[u8]) -> String {
        let queue = Arc::new(QueueCounters::default());
        queue.record_write_error(&"full");
        let counters =
            DeviceCounters { register_accesses: Counter::default(), queues: vec![queue] };
        let last_sync = LastSync::new(vec![("disk0".into(), Arc::new(counters))]);
        for byte in report {
            last_sync.write(0, &[*byte]);
        }
        assert_eq!(last_sync.check_end(End::Panic, Vec::new), End::Panic);
        last_sync.check_end(End::PowerOff, Vec::new).to_string()
    }

    #[test]
    fn a_failed_write_is_a_loss_whatever_pid_1_reports() {
        assert_eq!(end_after(b"\0"), end_after(b""));
        assert!(end_after(b"").ends_with("data: a write to disk0 failed on the host: full"));
        assert!(end_after(b"no sync\0").contains("data: no sync; a write to disk0"));
    }

    #[test]
    fn a_hostile_report_gets_neither_memory_nor_the_terminal() {
        let end = end_after(&[&[0x1b; 100_000][..], b"\0"].concat());
        assert!(!end.contains('\x1b') && end.len() < 4 * MAX_REPORT_BYTES);
    }
}
