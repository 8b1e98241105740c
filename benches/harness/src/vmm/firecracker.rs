//! Firecracker, started from a configuration file, which is its quickest way.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use serde_json::json;

use super::machine::{Device, DiskMode, GUEST_CID, Machine, mac_text};

pub fn configure(
    command: &mut Command,
    machine: &Machine,
    dir: &Path,
    io_uring: bool,
    pci: bool,
) -> Result<()> {
    let mut config = json!({
        "boot-source": { "kernel_image_path": machine.kernel, "initrd_path": machine.initrd },
        "machine-config": { "vcpu_count": machine.cpus, "mem_size_mib": machine.memory_mib },
    });
    if !machine.cmdline.is_empty() {
        config["boot-source"]["boot_args"] = json!(machine.cmdline);
    }
    if let Some(socket) = machine.api_socket {
        config["machine-config"]["track_dirty_pages"] = json!(true);
        command.args(["--api-sock", socket]);
    } else {
        command.arg("--no-api");
    }
    let mut drives = Vec::new();
    for device in &machine.devices {
        match device {
            Device::Disk { image, mode, is_root } => drives.push(json!({
                "drive_id": format!("disk{}", drives.len()),
                "path_on_host": image,
                "is_root_device": is_root,
                "is_read_only": *mode == DiskMode::ReadOnly,
                // The default ignores flushes, as no other VMM's does.
                "cache_type": "Writeback",
                "io_engine": if io_uring { "Async" } else { "Sync" },
            })),
            Device::Net { tap, mac, .. } => {
                config["network-interfaces"] = json!([{ "iface_id": "net0", "host_dev_name": tap, "guest_mac": mac_text(mac) }]);
            }
            Device::Vsock(socket) => {
                config["vsock"] = json!({ "guest_cid": GUEST_CID, "uds_path": socket });
            }
            Device::Balloon => {
                config["balloon"] =
                    json!({ "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true });
            }
            _ => bail!("Firecracker cannot be given {device:?}"),
        }
    }
    config["drives"] = json!(drives);

    // Named after its text, so that no file changes while another VM of a crowd reads it.
    let text = config.to_string();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&text);
    let file = format!("firecracker-{hash:x}.json");
    if !dir.join(&file).exists() {
        fs::write(dir.join(&file), text)?;
    }
    if pci {
        command.arg("--enable-pci");
    }
    // The log shares standard output with the console.
    command.args(["--level", "Error", "--config-file", &file]);
    Ok(())
}
