//! The flags of passthrough.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use turnstile::{FastStart, PciDevice, VmBuilder};

use super::fields;
use super::net::parse_address;
use super::size::parse_interval;

const FORMS: &[&str] = &["ip=ADDRESS/PREFIX", "gateway=ADDRESS", "timeout=TIME", "reset=optional"];

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Passthrough")]
pub struct PassthroughArgs {
    /// A PCI function that is bound to vfio-pci, with the options below. May be repeated
    #[arg(long = "device", value_name = "ADDRESS[,OPTION...]", value_parser = parse)]
    devices: Vec<PciDevice>,

    /// Borrow the devices, and zeroed memory, from the `turnstile pool` at this socket
    #[arg(long, value_name = "SOCKET")]
    pool: Option<PathBuf>,

    /// Allow --device beside DAX or pmem, and say what it can reach. Other DMA is lost
    #[arg(long, value_name = "WHAT")]
    dma_map: Option<DmaMap>,

    /// What is done beside the guest's boot: all, none, or some of open,memory,probe
    #[arg(long, value_name = "LIST", default_value = "all", value_parser = parse_fast_start)]
    fast_start: FastStart,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DmaMap {
    Ram,
    #[value(name = "ram+pmem")]
    RamAndPmem,
}

impl PassthroughArgs {
    pub fn has_devices(&self) -> bool {
        !self.devices.is_empty()
    }

    pub(super) fn add_to(&self, mut builder: VmBuilder) -> VmBuilder {
        for device in &self.devices {
            builder = builder.device(device.clone());
        }
        if let Some(socket) = &self.pool {
            builder = builder.pool(socket);
        }
        match self.dma_map {
            Some(DmaMap::Ram) => builder = builder.dma_map(turnstile::DmaMap::Ram),
            Some(DmaMap::RamAndPmem) => builder = builder.dma_map(turnstile::DmaMap::RamAndPmem),
            None => {}
        }
        builder.fast_start(self.fast_start)
    }
}

fn parse(text: &str) -> Result<PciDevice, String> {
    let mut parts = text.split(',');
    fields::apply_all(PciDevice::new(parts.next().unwrap_or_default()), parts, FORMS, apply)
}

fn apply(device: PciDevice, key: &str, value: Option<&str>) -> Option<PciDevice> {
    Some(match (key, value?) {
        ("ip", value) => {
            parse_address(value).map(|(address, prefix)| device.address(address, prefix))?
        }
        ("gateway", value) => device.gateway(value.parse::<IpAddr>().ok()?),
        ("timeout", "0" | "0s") => device.timeout(Duration::ZERO),
        ("timeout", value) => device.timeout(parse_interval(value).ok()?),
        ("reset", "optional") => device.needs_reset(false),
        _ => return None,
    })
}

fn parse_fast_start(text: &str) -> Result<FastStart, &'static str> {
    text.split(',').try_fold(FastStart::none(), |so_far, word| match word {
        "all" => Ok(FastStart::default()),
        "none" => Ok(so_far),
        "open" => Ok(so_far.open(true)),
        "memory" => Ok(so_far.memory(true)),
        "probe" => Ok(so_far.probe(true)),
        _ => Err("expected all, none, or some of open,memory,probe"),
    })
}
