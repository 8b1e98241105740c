//! The disks that Turnstile adds for its PID 1. They come last, so that the user's keep their names.

use turnstile_initramfs::{Modules, empty_layer, modules_image};

use super::devices::check_capacity;
use crate::DiskCache;
use crate::config::{Disk, DiskPurpose, VmConfig};
use crate::error::{Context, Error};

/// `kernel` is the release of a Linux kernel, and its modules.
pub(super) fn add(config: &mut VmConfig, kernel: Option<(&String, &Modules)>) -> Result<(), Error> {
    // With an initrd of Turnstile's, the process that packed it has added the disks too.
    if config.initrd.is_some() || !config.agent {
        return Ok(());
    }
    if config.image.is_some() {
        let empty = empty_layer().context("make the layer for --image")?;
        let mut layer = Disk::new(empty).ephemeral(true).cache(DiskCache::Unsafe).serial("layer");
        layer.purpose = DiskPurpose::Layer;
        config.virtio.disks.push(layer);
    }
    if let Some((release, modules)) = kernel
        && config.kernel_modules
        && check_capacity(config, 1).is_ok()
    {
        match modules_image(modules) {
            Ok(image) => {
                let mut disk = Disk::new(image).read_only(true).queues(1).serial("modules");
                disk.purpose = DiskPurpose::Modules(release.clone());
                config.virtio.disks.push(disk);
            }
            Err(error) => log::info!("the guest gets only the modules of its devices: {error}"),
        }
    }
    Ok(())
}
