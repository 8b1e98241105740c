//! Firecracker, started from a configuration file, which is its quickest way.

use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};
use turnstile_bare::step::Link;
use turnstile_bare::stream::GUEST_MAC;
use turnstile_bare::tap::{TAP, mac};

use super::{Device, DiskMode, Engine, GUEST_CID, Machine, Transport, VSOCK_SOCKET, unsupported};

const CONFIG_FILE: &str = "firecracker.json";

pub fn configure(
    command: &mut Command,
    machine: &Machine<'_>,
    engine: Engine,
    transport: Transport,
) -> io::Result<()> {
    // Without any it uses its own.
    let boot_args = Some(&machine.command_line).filter(|text| !text.is_empty());
    let mut config = json!({
        "boot-source": {
            "kernel_image_path": machine.kernel,
            "initrd_path": machine.initrd,
            "boot_args": boot_args,
        },
        "machine-config": { "vcpu_count": 1, "mem_size_mib": machine.memory_mib },
        "drives": [],
    });
    let (key, device) = match machine.device {
        Device::Disk { image, mode } => ("drives", drives(image, false, mode, engine)),
        Device::Root { image } => ("drives", drives(image, true, DiskMode::Plain, engine)),
        Device::Stream { over: Link::Net } => (
            "network-interfaces",
            json!([{ "iface_id": "net", "host_dev_name": TAP, "guest_mac": mac(GUEST_MAC) }]),
        ),
        Device::Stream { over: Link::Vsock } => {
            ("vsock", json!({ "guest_cid": GUEST_CID, "uds_path": VSOCK_SOCKET }))
        }
        Device::Share { .. } | Device::Socket { .. } => return Err(unsupported()),
    };
    config[key] = device;
    // Another of a crowd may be reading the last one.
    let new = machine.directory.join(CONFIG_FILE).with_extension("new");
    fs::write(&new, config.to_string())?;
    fs::rename(new, machine.directory.join(CONFIG_FILE))?;
    // Its log shares standard output with the console.
    command.args(["--no-api", "--level", "Error", "--config-file", CONFIG_FILE]);
    if transport == Transport::Pci {
        command.arg("--enable-pci");
    }
    Ok(())
}

fn drives(image: &str, is_root: bool, mode: DiskMode, engine: Engine) -> Value {
    json!([{
        "drive_id": "disk",
        "path_on_host": image,
        "is_root_device": is_root,
        "is_read_only": mode == DiskMode::ReadOnly,
        // Its default ignores flushes.
        "cache_type": "Writeback",
        "io_engine": match engine { Engine::Sync => "Sync", Engine::Async => "Async" },
    }])
}
