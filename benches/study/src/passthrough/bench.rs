//! One start of all the VMs, and what all such trials share.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::Resource;
use serde::Serialize;
use tempfile::TempDir;
use turnstile_harness::host::raise_limit;
use turnstile_harness::process::{Limits, Process};
use turnstile_harness::usage::{cpu_time, cpu_time_of_children};
use turnstile_harness::vmm::{self, Device, Machine};

use super::gate::Gate;
use super::row::{Pool, Row, Vmm};
use super::timeline::{self, BLOCK_READ, GUEST_STARTED};
use crate::root::Root;
use crate::sandbox::UNCOUNTED;

pub const MEMORY_MIB: u64 = 512;
pub const ROOT_MIB: u64 = 256;

/// Far beyond any start, so that only a hang runs into it.
const TIMEOUT: Duration = Duration::from_mins(10);

/// Reads a block of the disk `$1`, and then idles: a teardown would slow the VMs still starting.
/// Turnstile's PID 1 has waited for the disk, so only a peer's guest may have to.
const WORKLOAD: &str = "#!/bin/busybox sh
until [ -b $1 ]; do /bin/busybox sleep 0.01; done
/bin/busybox dd if=$1 of=/dev/null bs=4096 count=1 iflag=direct status=none || exit
echo the block is read
exec /bin/busybox sleep 1d
";
const WORKLOAD_DONE: &str = "the block is read";

/// The event with which Cloud Hypervisor says that it has started the vCPUs.
const PEER_STARTED: &str = r#""booted""#;

pub struct Setup<'a> {
    pub turnstile: PathBuf,
    pub kernel: PathBuf,
    pub cloud_hypervisor: Option<PathBuf>,
    /// The PCI addresses of NVMe functions.
    pub addresses: Vec<String>,
    /// Once this is readable, a trial fails as interrupted.
    pub stop: Option<BorrowedFd<'a>>,
}

pub struct Bench<'a> {
    pub setup: Setup<'a>,
    root: Root,
    scratch: TempDir,
}

#[derive(Serialize)]
pub struct Trial {
    pub fill: Option<Fill>,
    pub vms: Vec<Start>,
}

/// What it took `turnstile pool` to fill. A refill does the same work.
#[derive(Serialize)]
pub struct Fill {
    pub devices: usize,
    pub wall_s: f64,
    pub cpu_s: f64,
}

#[derive(Default, Serialize)]
pub struct Start {
    /// When each stage was done, from the common start.
    pub stages_s: BTreeMap<String, f64>,
    /// The VMM's and its guest's, until the last VM had started.
    pub cpu_s: f64,
    pub is_pooled: bool,
}

impl Trial {
    /// When each VM that has `stage` was done with it.
    pub fn times(&self, stage: &str) -> impl Iterator<Item = f64> {
        self.vms.iter().filter_map(move |vm| vm.stages_s.get(stage).copied())
    }
}

impl<'a> Bench<'a> {
    pub fn prepare(setup: Setup<'a>) -> Result<Self> {
        // Each VM takes pipes here, and pins its memory.
        raise_limit(Resource::Nofile)?;
        raise_limit(Resource::Memlock)?;
        for path in [&setup.kernel].into_iter().chain(&setup.cloud_hypervisor) {
            fs::metadata(path).with_context(|| path.display().to_string())?;
        }
        ensure!(!setup.addresses.is_empty(), "this host has no virtual functions");
        let scratch = tempfile::tempdir()?;
        let root = Root::gather(scratch.path().into(), &[])?;
        root.add_executable("read-block", WORKLOAD.as_bytes())?;
        root.pack(ROOT_MIB)?;
        // Every trial finds all of the image in the page cache.
        io::copy(&mut File::open(root.image())?, &mut io::sink())?;
        Ok(Self { setup, root, scratch })
    }

    /// Starts a VM for each of the first `count` functions.
    pub fn run(&self, row: Row, count: usize) -> Result<Trial> {
        let addresses = &self.setup.addresses[..count];
        let pool = if let Some(pool) = row.pool { Some(self.fill(pool, addresses)?) } else { None };
        let gate = Gate::new()?;
        let hold = |address: &String| self.hold(&gate, &self.command(row, address)?);
        let mut vms: Vec<_> = addresses.iter().map(hold).collect::<Result<_>>()?;
        let starts = self.follow(row, &mut vms, gate);

        // The pool ends here, before the VMs, or it would refill.
        let fill = pool.map(|(_pool, fill)| fill);
        // The VMs end together, since each waits for a reset.
        thread::scope(|scope| {
            for vm in vms {
                // A peer has no socket, nor has a VM that failed.
                let _ = fs::remove_file(timeline::socket(self.scratch.path(), vm.id()));
                scope.spawn(|| drop(vm));
            }
        });
        Ok(Trial { fill, vms: starts? })
    }

    fn hold(&self, gate: &Gate, command: &Command) -> Result<Process<'a>> {
        gate.hold(command, self.scratch.path(), Limits { timeout: TIMEOUT, stop: self.setup.stop })
    }

    /// Starts `turnstile pool`, and returns once it is full.
    fn fill(&self, pool: Pool, addresses: &[String]) -> Result<(Process<'a>, Fill)> {
        let devices = (addresses.len() * pool.ready_percent).div_ceil(100);
        let mut command = Command::new(&self.setup.turnstile);
        command.args(["pool", &format!("--ready={devices}"), "--socket"]).arg(self.pool_socket());
        if pool.has_memory {
            command.arg(format!("--memory={MEMORY_MIB}M"));
        }
        let gate = Gate::new()?;
        let mut process = self.hold(&gate, command.args(addresses))?;
        let start = gate.open();
        for _ in 0..devices {
            process.wait_for(" ready in ").context("the pool did not fill")?;
        }
        let wall_s = start.elapsed().as_secs_f64();
        // The pool's children pin the memory.
        let cpu_s = (cpu_time(process.id())? + cpu_time_of_children(process.id())?).as_secs_f64();
        Ok((process, Fill { devices, wall_s, cpu_s }))
    }

    /// Opens the gate, and times each VM on a thread of its own.
    fn follow(&self, row: Row, vms: &mut [Process<'_>], gate: Gate) -> Result<Vec<Start>> {
        let watch = |vm: &mut Process<'_>| {
            let mut stages = Vec::new();
            if let Vmm::CloudHypervisor = row.vmm {
                vm.wait_for(PEER_STARTED).context("a VM did not start")?;
                stages.push((GUEST_STARTED.to_owned(), Instant::now()));
            }
            vm.wait_for(WORKLOAD_DONE).context("a VM did not read its block")?;
            stages.push((BLOCK_READ.to_owned(), Instant::now()));
            anyhow::Ok(stages)
        };
        let (opened, watched) = thread::scope(|scope| {
            let threads: Vec<_> = vms.iter_mut().map(|vm| scope.spawn(|| watch(vm))).collect();
            let opened = gate.open();
            let ends = threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)));
            (opened, ends.collect::<Result<Vec<_>>>())
        });
        let watched = watched?;
        let cpu_times: Vec<_> = vms.iter().map(|vm| cpu_time(vm.id())).collect::<Result<_>>()?;

        let mut starts = Vec::new();
        for ((vm, mut stages), cpu) in vms.iter().zip(watched).zip(cpu_times) {
            let mut start = Start { cpu_s: cpu.as_secs_f64(), ..Start::default() };
            if let Vmm::Turnstile { .. } = row.vmm {
                let timeline = timeline::fetch(&timeline::socket(self.scratch.path(), vm.id()))?;
                start.is_pooled = timeline.is_pooled;
                stages.extend(timeline.stages);
            }
            for (stage, done) in stages {
                start.stages_s.insert(stage, done.saturating_duration_since(opened).as_secs_f64());
            }
            starts.push(start);
        }
        Ok(starts)
    }

    fn pool_socket(&self) -> PathBuf {
        self.scratch.path().join("pool.sock")
    }

    /// The command of the VM that has the function at `address`, if the row has devices.
    fn command(&self, row: Row, address: &str) -> Result<Command> {
        let mut machine = Machine {
            kernel: self.setup.kernel.clone(),
            cpus: 1,
            memory_mib: MEMORY_MIB,
            devices: vec![Device::Pmem { image: self.root.image(), read_only: true }],
            ..Machine::default()
        };
        if row.has_device {
            machine.devices.push(Device::Vfio { address: address.into(), ip: None });
        }
        // A guest without a device reads its root, so that it runs the same programs.
        let disk = if row.has_device { "/dev/nvme0n1" } else { "/dev/pmem0" };
        let dir = self.scratch.path();
        let Vmm::Turnstile { fast_start, dma_map } = row.vmm else {
            let own = format!("root=/dev/pmem0 rootflags=dax ro init=/bin/read-block -- {disk}");
            machine.cmdline = format!("{} {own}", turnstile_vmm::default_cmdline());
            let program =
                self.setup.cloud_hypervisor.as_ref().context("no Cloud Hypervisor was given")?;
            let mut command = vmm::Vmm::CLOUD_HYPERVISOR.command(program, dir, &machine)?;
            command.args(["--event-monitor", "fd=2"]);
            return Ok(command);
        };
        let mut command =
            vmm::Vmm::turnstile(&UNCOUNTED).command(&self.setup.turnstile, dir, &machine)?;
        if row.has_device {
            command.args(["--fast-start", fast_start, "--dma-map", dma_map]);
        }
        if row.pool.is_some() {
            command.arg("--pool").arg(self.pool_socket());
        }
        command.args(["--", "/bin/read-block", disk]);
        Ok(command)
    }
}
