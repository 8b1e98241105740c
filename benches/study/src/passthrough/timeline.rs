//! Reads the stages of a VM's start from its control socket, and puts them on this process's clock.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use turnstile_harness::host;
use turnstile_vmm::Stats;

/// When Turnstile began to prepare the VM, from which it counts its stages.
pub const LAUNCHED: &str = "launched";
/// Turnstile's last stage before the guest's first instruction.
pub const GUEST_STARTED: &str = "counters";
pub const BLOCK_READ: &str = "workload";

pub const STAGES: [&str; 9] = [
    LAUNCHED,
    "files",
    "devices",
    "device_open",
    "dma_mapped",
    GUEST_STARTED,
    "device_usable",
    "agent",
    BLOCK_READ,
];

pub struct Timeline {
    pub stages: Vec<(String, Instant)>,
    pub is_pooled: bool,
}

pub fn socket(runtime_dir: &Path, process_id: u32) -> PathBuf {
    let dir = if host::is_root() { Path::new("/run") } else { runtime_dir };
    dir.join(format!("turnstile/{process_id}.sock"))
}

/// The stages are as exact as the answer is quick, so the host should be idle.
pub fn fetch(socket: &Path) -> Result<Timeline> {
    let mut vm = UnixStream::connect(socket)?;
    vm.set_read_timeout(Some(Duration::from_mins(1)))?;
    let mut response = String::new();
    let asked = Instant::now();
    vm.write_all(b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    vm.read_to_string(&mut response)?;
    let answered = asked + asked.elapsed() / 2;

    let stats: Stats = serde_json::from_str(response.split_once("\r\n\r\n").unwrap_or_default().1)?;
    let origin = answered - Duration::from_nanos(stats.elapsed_ns);
    let stages =
        stats.timeline.into_iter().map(|it| (it.stage, origin + Duration::from_nanos(it.done_ns)));
    Ok(Timeline {
        stages: [(LAUNCHED.into(), origin)].into_iter().chain(stages).collect(),
        is_pooled: stats.passthrough.iter().any(|device| device.pooled),
    })
}
