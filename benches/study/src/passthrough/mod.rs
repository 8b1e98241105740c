//! Starts many VMs at once, and times what passthrough adds. The benchmark of that name and the
//! study `startup` share this.

#![expect(missing_docs, reason = "docs/benchmarks-passthrough.md describes the rows and stages")]

mod guest;
mod pool;
mod process;
mod row;
mod timeline;
mod trial;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::{fs, io};

use guest::WORKLOAD;
pub use guest::{MEMORY_MIB, ROOT_MIB};
pub use pool::Fill;
pub use row::{ROWS, Row, Vmm};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;
pub use timeline::LAUNCHED;
pub use trial::{BLOCK_READ, GUEST_STARTED, STAGES, Start, Trial};

use crate::root::Root;

pub struct Setup<'a> {
    pub turnstile: PathBuf,
    pub kernel: PathBuf,
    pub cloud_hypervisor: Option<PathBuf>,
    /// Of NVMe functions.
    pub addresses: Vec<String>,
    /// Once it is readable, a trial fails as interrupted.
    pub stop: Option<BorrowedFd<'a>>,
}

/// What all the trials share.
pub struct Bench<'a> {
    pub setup: Setup<'a>,
    root: Root,
    scratch: TempDir,
}

impl<'a> Bench<'a> {
    pub fn prepare(setup: Setup<'a>) -> io::Result<Self> {
        // Each VM takes a pipe here, and pins its memory.
        for resource in [Resource::Nofile, Resource::Memlock] {
            let maximum = getrlimit(resource).maximum;
            setrlimit(resource, Rlimit { current: maximum, maximum })?;
        }
        for path in [&setup.kernel].into_iter().chain(&setup.cloud_hypervisor) {
            let name_it = |error| io::Error::other(format!("{}: {error}", path.display()));
            fs::metadata(path).map_err(name_it)?;
        }
        if setup.addresses.is_empty() {
            return Err(io::Error::other("this host has no virtual functions"));
        }
        let scratch = tempfile::tempdir()?;
        let root =
            guest::make_root(scratch.path()).map_err(|it| io::Error::other(format!("{it:#}")))?;
        Ok(Self { setup, root, scratch })
    }

    /// Starts a VM for each of the first `count` functions.
    pub fn run(&self, row: Row, count: usize) -> io::Result<Trial> {
        trial::run(self, row, &self.setup.addresses[..count])
    }

    fn pool_socket(&self) -> PathBuf {
        self.scratch.path().join("pool.sock")
    }

    /// The command line of the VM that has the device at `address`, if the row has devices.
    fn command(&self, row: Row, address: &str) -> Vec<String> {
        let (root, disk) = (self.root.image().display().to_string(), guest::disk(row.has_device));
        let mut words = Vec::new();
        let mut add = |more: &[&str]| words.extend(more.iter().map(ToString::to_string));
        let kernel = ["--kernel", &self.setup.kernel.to_string_lossy()];
        match row.vmm {
            Vmm::Turnstile { fast_start, dma_map } => {
                add(&[
                    &self.setup.turnstile.to_string_lossy(),
                    "--emulate",
                    "never",
                    "--counters",
                    "basic",
                ]);
                add(&kernel);
                add(&["--memory", &format!("{MEMORY_MIB}M"), "--pmem", &format!("{root},ro")]);
                if row.has_device {
                    // The guests may share one processor.
                    add(&["--device", &format!("{address},timeout=10m")]);
                    add(&["--fast-start", fast_start, "--dma-map", dma_map]);
                }
                if row.pool.is_some() {
                    add(&["--pool", &self.pool_socket().to_string_lossy()]);
                }
                add(&["--", WORKLOAD, disk]);
            }
            Vmm::CloudHypervisor => {
                let program = self.setup.cloud_hypervisor.clone().unwrap_or_default();
                add(&[&program.to_string_lossy(), "--event-monitor", "fd=2"]);
                add(&kernel);
                add(&["--memory", &format!("size={MEMORY_MIB}M"), "--cpus", "boot=1"]);
                add(&["--pmem", &format!("file={root},discard_writes=on")]);
                add(&["--serial", "tty", "--console", "off"]);
                let own = format!("root=/dev/pmem0 rootflags=dax ro init={WORKLOAD} -- {disk}");
                add(&["--cmdline", &format!("{} {own}", turnstile_vmm::usual_cmdline())]);
                if row.has_device {
                    add(&["--device", &format!("path=/sys/bus/pci/devices/{address}")]);
                    // As on Turnstile, BARs are not mapped for DMA. They may lie beyond the IOMMU.
                    add(&["--platform", "vfio_p2p_dma=off"]);
                }
            }
        }
        words
    }
}
