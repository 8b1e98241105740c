//! Linux under Firecracker's API, with each device that only that API has.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use turnstile_initramfs::{Archive, Modules};
use turnstile_lab::{Process, enter_network_namespace, eventually};

use crate::client::{Client, load, serve_in};
use crate::guests::{cached, kernel};
use crate::network::add_tap;

const DRIVERS: [&str; 7] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "virtio_mem",
    "virtio_pmem",
    "nd_pmem",
];

const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=1 i8042.noaux i8042.nomux \
                         i8042.dumbkbd memhp_default_state=online_movable";

/// The guest runs each line of its console, and lets the kernel reboot at Ctrl-Alt-Del.
const STAGE_2: &str = "#!/bin/busybox sh
    /bin/busybox --install -s /bin; stty -echo
    echo 1 > /proc/sys/kernel/ctrl-alt-del
    ip link set eth0 up; ip address add 10.0.0.2/24 dev eth0; ip route add 169.254.169.254 dev eth0
    echo '<ready>'
    while read -r line; do echo '<begin>'; sh -c \"$line\" < /dev/null; echo \"<end>$?.\"; done";

const TOKEN: &str = "printf 'PUT /latest/api/token HTTP/1.0\\r\\nX-metadata-token-ttl-seconds: 9999\\r\\n\\r\\n' \
                     | nc 169.254.169.254 80 | tail -n 1 > /token";
const READ_NAME: &str =
    "wget -q -O - --header \"X-metadata-token: $(cat /token)\" http://169.254.169.254/name";

fn serve(dir: &Path, flag: &str) -> (Process, Client) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
    command.arg(flag);
    serve_in(dir, command)
}

/// Runs a line of shell that must succeed, and returns what it printed.
#[track_caller]
fn run(vm: &mut Process, line: &str) -> String {
    vm.send(format!("{line}\n"));
    vm.wait_for("<begin>");
    let output = vm.wait_for("<end>");
    assert_eq!(vm.wait_for("."), "0", "`{line}` failed:\n{output}");
    output.trim().replace('\r', "")
}

fn await_value(client: &mut Client, path: &str, key: &str, value: u64) {
    eventually(&format!("{key} is {value}"), || (client.get(path)[key] == value).then_some(()));
}

fn boot(dir: &Path, flag: &str) -> (Process, Client) {
    let modules = Modules::find(&kernel::vmlinux(), &kernel::release());
    let mut initrd = Archive::with_init(modules.as_ref(), &DRIVERS).unwrap();
    initrd.file("/bin/busybox", 0o755, &fs::read(cached("root/tree/bin/busybox")).unwrap());
    initrd.file("/stage2", 0o755, STAGE_2.as_bytes());
    fs::write(dir.join("initrd"), initrd.finish()).unwrap();

    let (mut vm, mut client) = serve(dir, flag);
    let kernel = kernel::vmlinux();
    let balloon = json!({
        "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1, "free_page_hinting": true,
    });
    for (path, body) in [
        (
            "/boot-source",
            json!({ "kernel_image_path": kernel, "initrd_path": "initrd", "boot_args": BOOT_ARGS }),
        ),
        (
            "/machine-config",
            json!({ "vcpu_count": 2, "mem_size_mib": 192, "smt": true, "track_dirty_pages": true }),
        ),
        ("/network-interfaces/eth0", json!({ "iface_id": "eth0", "host_dev_name": "tap0" })),
        ("/mmds/config", json!({ "version": "V2", "network_interfaces": ["eth0"] })),
        ("/mmds", json!({ "name": "first" })),
        ("/balloon", balloon),
        ("/hotplug/memory", json!({ "total_size_mib": 256 })),
    ] {
        client.tell("PUT", path, body);
    }
    client.act("InstanceStart");
    vm.wait_for("<ready>");
    (vm, client)
}

fn use_balloon(client: &mut Client) {
    for mib in [16, 0] {
        client.tell("PATCH", "/balloon", json!({ "amount_mib": mib }));
        await_value(client, "/balloon/statistics", "actual_mib", mib);
    }
    assert!(client.get("/balloon/statistics")["free_memory"].as_u64() > Some(0));
    client.tell("PATCH", "/balloon/hinting/start", json!({}));
    await_value(client, "/balloon/hinting/status", "host_cmd", 1);
}

fn plug_memory(client: &mut Client, mib: u64) {
    client.tell("PATCH", "/hotplug/memory", json!({ "requested_size_mib": mib }));
    await_value(client, "/hotplug/memory", "plugged_size_mib", mib);
}

/// The guest uses its devices, is saved and restored, and ends at Ctrl-Alt-Del. `added` has the
/// routes and bodies of devices for it to find, and `look` prints what they hold.
fn go_through_a_life(flag: &str, added: &[(&str, Value)], look: &str, expected: &str) {
    enter_network_namespace();
    add_tap("tap0", "", &["10.0.0.1/24"]);
    add_tap("tap1", "", &[]);
    let dir = tempfile::tempdir().unwrap();
    let (mut vm, mut client) = boot(dir.path(), flag);
    let siblings = "cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list";
    assert_eq!(run(&mut vm, siblings), "0-1");
    run(&mut vm, TOKEN);
    assert_eq!(run(&mut vm, READ_NAME), "first");
    use_balloon(&mut client);
    client.snapshot("Full", "memory");
    client.set_state("Resumed");

    // The guest takes movable pages, such as those of this file, from the memory that it has plugged.
    plug_memory(&mut client, 160);
    run(&mut vm, "mkdir /ram; mount -t tmpfs none /ram; yes | head -c 4m > /ram/file");
    let chemd5sum = run(&mut vm, "md5sum /ram/file");
    for (path, body) in added {
        let name = path.rsplit('/').next().unwrap();
        let mut image = name.as_bytes().to_vec();
        image.resize(16 << 20, 0);
        fs::write(dir.path().join(name), image).unwrap();
        client.tell("PUT", path, body.clone());
        run(&mut vm, "echo 1 > /sys/bus/pci/rescan");
    }
    assert_eq!(run(&mut vm, look), expected);
    client.snapshot("Diff", "memory");

    let (mut clone, mut client) = serve(dir.path(), flag);
    let mut body = load("File", "memory");
    body["network_overrides"] = json!([{ "iface_id": "eth0", "host_dev_name": "tap1" }]);
    client.tell("PUT", "/mmds", json!({ "name": "second" }));
    client.tell("PUT", "/snapshot/load", body);
    assert!(run(&mut clone, &format!("! {READ_NAME} 2>&1")).contains("401"));
    run(&mut clone, TOKEN);
    assert_eq!(run(&mut clone, READ_NAME), "second");
    assert_eq!(run(&mut clone, look), expected);
    plug_memory(&mut client, 0);
    assert_eq!(run(&mut clone, "md5sum /ram/file"), chemd5sum);
    client.act("SendCtrlAltDel");
    clone.finish().assert_code(0);
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn every_device_works_and_is_restored_over_mmio() {
    go_through_a_life("--show-level", &[], "ls /sys/bus/virtio/devices | wc -l", "3");
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn every_device_works_and_is_restored_over_pci_with_those_that_were_added() {
    let added = [
        (
            "/drives/disk",
            json!({ "drive_id": "disk", "path_on_host": "disk", "is_root_device": false }),
        ),
        ("/pmem/pmem", json!({ "id": "pmem", "path_on_host": "pmem" })),
        ("/network-interfaces/net", json!({ "iface_id": "net", "host_dev_name": "new%d" })),
    ];
    let look = "until [ -e /dev/pmem0 ]; do sleep 1; done; \
                head -qc 4 /dev/vda /dev/pmem0; ls -d /sys/bus/pci/devices/0000:*/virtio*/net/* | wc -l";
    go_through_a_life("--enable-pci", &added, look, "diskpmem2");
}
