//! One start of all the VMs.

use std::collections::BTreeMap;
use std::time::Instant;
use std::{fs, io, thread};

use serde::Serialize;

use super::Bench;
use super::guest::MARK;
use super::pool::{self, Fill};
use super::process::{Gate, Process};
use super::row::{Row, Vmm};
use super::timeline::{self, LAUNCHED};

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

/// The event with which Cloud Hypervisor says that it has started the vCPUs.
const PEER_STARTED: &str = r#""booted""#;

#[derive(Serialize)]
pub struct Trial {
    pub fill: Option<Fill>,
    pub vms: Vec<Start>,
}

#[derive(Default, Serialize)]
pub struct Start {
    /// When each stage was done, from the common start.
    pub stages_s: BTreeMap<String, f64>,
    /// The VMM's and its guest's, until the last VM had started.
    pub cpu_s: f64,
    pub is_pooled: bool,
}

pub(super) fn run(bench: &Bench<'_>, row: Row, addresses: &[String]) -> io::Result<Trial> {
    let (pool, fill) = row.pool.map(|it| pool::start(bench, it, addresses)).transpose()?.unzip();
    let (gate, runtime_dir) = (Gate::new()?, bench.scratch.path());
    let hold = |address: &String| gate.hold(&bench.command(row, address), runtime_dir);
    let mut vms = addresses.iter().map(hold).collect::<io::Result<Vec<_>>>()?;
    let starts = follow(bench, row, &mut vms, gate.open());

    // First, or it would refill.
    drop(pool);
    // Together, since each waits for a reset.
    thread::scope(|scope| {
        for vm in vms {
            let _ = fs::remove_file(timeline::socket(runtime_dir, &vm.id));
            scope.spawn(|| drop(vm));
        }
    });
    Ok(Trial { fill, vms: starts? })
}

fn follow(
    bench: &Bench<'_>,
    row: Row,
    vms: &mut [Process],
    opened: Instant,
) -> io::Result<Vec<Start>> {
    let seconds = |time: Instant| time.saturating_duration_since(opened).as_secs_f64();
    let mut starts = Vec::new();
    for vm in vms.iter_mut() {
        let mut start = Start::default();
        if let Vmm::CloudHypervisor = row.vmm {
            start.stages_s.insert(
                GUEST_STARTED.into(),
                seconds(vm.wait_for(PEER_STARTED, bench.setup.stop)?),
            );
        }
        start.stages_s.insert(BLOCK_READ.into(), seconds(vm.wait_for(MARK, bench.setup.stop)?));
        starts.push(start);
    }
    for (vm, start) in vms.iter().zip(&mut starts) {
        start.cpu_s = vm.cpu_time()?;
    }
    if let Vmm::Turnstile { .. } = row.vmm {
        for (vm, start) in vms.iter().zip(&mut starts) {
            let timeline = timeline::fetch(&timeline::socket(bench.scratch.path(), &vm.id))?;
            start.is_pooled = timeline.is_pooled;
            start.stages_s.extend(timeline.stages.into_iter().map(|(it, at)| (it, seconds(at))));
        }
    }
    Ok(starts)
}
