//! The flags.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Parser, value_parser};
use turnstile_initramfs::cache_dir;
use turnstile_study::passthrough::{ROWS, Row, Setup, Vmm};

/// Starts many VMs at once, and times what passthrough adds to their start.
#[derive(Parser)]
pub struct Options {
    /// NVMe virtual functions that are bound to vfio-pci, one a VM [default: an emulated host's]
    #[arg(value_name = "ADDRESS")]
    pub addresses: Vec<String>,

    /// How many virtual functions the emulated host has
    #[arg(long, value_name = "N", default_value_t = 16, conflicts_with = "addresses")]
    #[arg(value_parser = value_parser!(u8).range(1..))]
    pub vms: u8,

    /// Trials of each row
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    pub rounds: u16,

    /// Have the emulated host's clock count instructions, so that times repeat
    #[arg(long, conflicts_with = "addresses")]
    pub instruction_clock: bool,

    /// Have the emulated host boot the kernel of `resources/kernels/build --host`, which has iommufd
    #[arg(long, conflicts_with = "addresses")]
    pub iommufd: bool,

    /// Start no trial after so many minutes
    #[arg(long, value_name = "N")]
    pub minutes: Option<u16>,

    /// Run only these rows
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(ROWS.map(|row| row.name)))]
    rows: Vec<String>,

    /// Turnstile's binary, to measure another build than this one
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_turnstile"))]
    turnstile: PathBuf,

    /// Cloud Hypervisor's binary. Without it, its rows are left out
    #[arg(long, value_name = "FILE")]
    pub cloud_hypervisor: Option<PathBuf>,

    /// A vmlinux with virtio-pmem, vsock, ext4 and NVMe built in, as resources/kernels/build makes
    #[arg(long, value_name = "FILE", default_value_os_t = cache_dir().unwrap_or_default().join("small/vmlinux"))]
    pub kernel: PathBuf,

    /// Also write every VM's times to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Cargo passes this flag.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    pub fn setup(&self) -> Setup<'static> {
        let given = Some(self.addresses.clone()).filter(|it| !it.is_empty());
        Setup {
            turnstile: self.turnstile.clone(),
            kernel: self.kernel.clone(),
            cloud_hypervisor: self.cloud_hypervisor.clone(),
            addresses: given.unwrap_or_else(turnstile_emulator::virtual_functions),
            stop: None,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let is_chosen = |row: &Row| self.rows.is_empty() || self.rows.contains(&row.name.into());
        let can_run =
            |row: &Row| self.cloud_hypervisor.is_some() || !matches!(row.vmm, Vmm::CloudHypervisor);
        ROWS.into_iter().filter(is_chosen).filter(can_run)
    }
}
