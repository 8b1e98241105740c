//! Chooses the modules that a guest needs.

use std::collections::BTreeSet;

use turnstile_init::setup::Setup;
use turnstile_init::{FileSystem, layout};

use crate::{Archive, Error, Modules, index};

/// What a guest has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs<'a> {
    /// The first [`FileSystem::HEAD_LEN`] bytes of each image that PID 1 is to mount.
    pub heads: &'a [&'a [u8]],
    /// The drivers of the guest's devices, in the order of loading. A name may repeat.
    pub modules: &'a [&'a str],
    /// The modalias of each device that is passed through.
    pub passthrough: &'a [&'a str],
}

/// The initramfs that boots a Linux kernel into its root.
pub fn for_guest(
    modules: Option<&Modules>,
    needs: Needs<'_>,
    setup: &Setup,
) -> Result<Vec<u8>, Error> {
    let kinds = needs.heads.iter().flat_map(|head| possible_file_systems(head));
    let file_systems: BTreeSet<_> = kinds.map(|kind| [kind.name()]).collect();
    // First, so that a panic in any later module is reported as one.
    let mut boot = vec!["pvpanic_mmio"];
    // The agent is told to shut down, and needs no button.
    if !setup.agent {
        boot.extend(["button", "evdev"]);
    }
    boot.extend(needs.modules);
    if setup.ephemeral {
        boot.push("overlay");
    }
    if setup.layer_disk.is_some() || setup.modules.is_some() {
        boot.push("ext4");
    }

    let mut lists: Vec<(&str, &[&str])> =
        vec![(layout::BOOT_LIST, &boot), ("pci", &["virtio_pci"]), ("mmio", &["virtio_mmio"])];
    lists.extend(file_systems.iter().map(|module| (module[0], module.as_slice())));
    let drivers = match modules {
        Some(modules) if !needs.passthrough.is_empty() => {
            index::drivers(modules.dir(), needs.passthrough)?
        }
        _ => Vec::new(),
    };
    let drivers: Vec<_> = drivers.iter().map(String::as_str).collect();
    lists.push((layout::PASSTHROUGH_LIST, &drivers));
    let mut archive = Archive::with_lists(modules, &lists)?;
    archive.file(layout::SETUP, 0o600, &turnstile_frame::encode(setup).map_err(Error::Setup)?);
    Ok(archive.finish())
}

/// Partition tables are left to the guest's kernel. PID 1 then loads the one module that it needs.
fn possible_file_systems(head: &[u8]) -> Vec<FileSystem> {
    // A GPT disk has this too, in its protective MBR.
    let has_mbr_signature = head.get(510..512) == Some(&[0x55, 0xaa]);
    if has_mbr_signature {
        FileSystem::ALL.into()
    } else {
        FileSystem::identify(head).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::{modules_dir, unpack};

    /// The modules packed for a root image that starts with `head`.
    fn packed_for(head: &[u8]) -> Vec<String> {
        let dir = modules_dir("ext4.ko:\nerofs.ko:\nsquashfs.ko:\nvirtio_blk.ko:\nunused.ko:\n");
        let unpacked = unpack(
            &for_guest(
                Some(&Modules::at(dir.path())),
                Needs { heads: &[head], modules: &["virtio_blk"], ..Needs::default() },
                &Setup::default(),
            )
            .unwrap(),
        );
        let mut names: Vec<_> = fs::read_dir(unpacked.path().join("modules"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter_map(|name| name.strip_suffix(".ko").map(str::to_owned))
            .collect();
        names.sort();
        names
    }

    #[test]
    fn a_whole_disk_file_system_brings_only_its_own_module() {
        assert_eq!(packed_for(b"hsqs"), ["squashfs", "virtio_blk"]);
        assert_eq!(packed_for(&[0; 8192]), ["virtio_blk"]);
    }

    #[test]
    fn a_partitioned_disk_brings_every_file_system() {
        let mut head = [0; 512];
        head[510..].copy_from_slice(&[0x55, 0xaa]);
        assert_eq!(packed_for(&head), ["erofs", "ext4", "squashfs", "virtio_blk"]);
    }
}
