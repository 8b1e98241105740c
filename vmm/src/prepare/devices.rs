//! Opens what is behind each device: images, directories, servers, taps and sockets.

use turnstile_devices::virtio::block::Image;

use crate::config::Root;
use crate::config::disk::OpenDisk;
use crate::config::net::OpenNet;
use crate::config::share::OpenShare;
use crate::config::vsock::OpenVsock;
use crate::passthrough::Claim;
use crate::{Disk, Error, Pmem, Share, VmConfig, Vsock, arch};

/// Each kind in the guest's order, with the root first.
#[derive(Debug, Default)]
pub(crate) struct Devices {
    pub(crate) disks: Vec<OpenDisk>,
    pub(crate) pmem: Vec<Image>,
    pub(crate) shares: Vec<OpenShare>,
    pub(crate) nets: Vec<OpenNet>,
    pub(crate) vsock: Option<OpenVsock>,
    pub(crate) rng: bool,
    /// Claimed last, since it depends on the others.
    pub(crate) passthrough: Claim,
}

impl Devices {
    pub(super) fn open(
        config: &VmConfig,
        cpus: u8,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let mut disks: Vec<_> = config.virtio.disks.iter().map(|disk| ("--disk", disk)).collect();
        let mut shares: Vec<_> =
            config.virtio.shares.iter().map(|share| (share.setting(), share)).collect();
        match config.root {
            Some(Root::FirstDisk) => disks[0].0 = "--rootfs",
            Some(Root::FirstShare) => shares[0].0 = "--rootfs",
            None => {}
        }
        let singles = usize::from(config.agent || config.virtio.vsock.is_some())
            + usize::from(config.virtio.rng.is_some());
        let count = disks.len()
            + config.virtio.pmem.len()
            + shares.len()
            + config.virtio.nets.len()
            + singles
            + config.passthrough.devices.len();
        let capacity = match config.transport {
            crate::Transport::Pci => turnstile_devices::pci::PciRoot::CAPACITY,
            crate::Transport::Mmio => arch::MmioSlot::all().count(),
        };
        if count > capacity {
            let problem = format!(
                "{count} disks and other devices are given, and this --transport takes {capacity}"
            );
            return Err(Error::setting("--disk", problem));
        }
        check_tags(&shares)?;

        let disks = disks
            .into_iter()
            .enumerate()
            .map(|(index, (setting, disk))| open_disk(setting, disk, index, cpus, warnings));
        let nets = config.virtio.nets.iter().enumerate();
        let nets = nets.map(|(index, net)| net.open(&config.virtio.nets[..index], cpus));
        let vsock = config.virtio.vsock.as_ref().map(Vsock::open).transpose()?;
        Ok(Self {
            disks: disks.collect::<Result<_, _>>()?,
            pmem: config.virtio.pmem.iter().map(Pmem::open).collect::<Result<_, _>>()?,
            shares: shares
                .iter()
                .map(|(setting, share)| share.open(setting, cpus))
                .collect::<Result<_, _>>()?,
            nets: nets.collect::<Result<_, _>>()?,
            vsock: vsock.or_else(|| config.agent.then(OpenVsock::for_the_agent)),
            rng: config.virtio.rng.is_some(),
            passthrough: Claim::default(),
        })
    }

    /// Of virtio devices.
    pub(super) fn count(&self) -> usize {
        let singles = usize::from(self.vsock.is_some()) + usize::from(self.rng);
        self.disks.len() + self.pmem.len() + self.shares.len() + self.nets.len() + singles
    }
}

fn check_tags(shares: &[(&'static str, &Share)]) -> Result<(), Error> {
    for (index, (setting, share)) in shares.iter().enumerate() {
        if shares[..index].iter().any(|(_, earlier)| earlier.tag() == share.tag()) {
            return Err(Error::file(
                setting,
                share.path(),
                format!("the tag `{}` is used twice", share.tag()),
            ));
        }
    }
    Ok(())
}

fn open_disk(
    setting: &'static str,
    disk: &Disk,
    index: usize,
    cpus: u8,
    warnings: &mut Vec<String>,
) -> Result<OpenDisk, Error> {
    let opened = disk.open(setting, index, cpus, None)?;
    let suspect = setting == "--rootfs" && !disk.open_options().known_raw;
    if suspect && arch::is_kernel(opened.image.file()) {
        let problem = "is a kernel or a program, not a disk image; add `,format=raw` if it is one";
        return Err(Error::file(setting, disk.path(), problem));
    }
    if let tail @ 1.. = opened.image.unused_tail() {
        warnings.push(format!(
            "{setting} {}: its size is not a multiple of 512, so the guest does not see the last \
             {tail} bytes",
            disk.path().display()
        ));
    }
    Ok(opened)
}
