//! Devices that change, come and go under a running guest.

use turnstile_bare::line::Accessed;
use turnstile_bare::pattern::checksum;
use turnstile_bare::step::{Access, Open};
use turnstile_lab::eventually;

use super::client::load;
use super::*;

/// No device that the guest boots with has its registers here.
const FREE_PCI_ADDRESS: u32 = 0xd000_0000;

fn drive(id: &str, path: &str) -> Value {
    json!({ "drive_id": id, "path_on_host": path, "is_root_device": false })
}

/// The files that the process's io_urings have, or `None` if the host gives it none.
fn files_in_rings(vm: &Process) -> Option<String> {
    let entries = fs::read_dir(format!("/proc/{}/fdinfo", vm.id())).unwrap();
    let infos = entries.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
    infos.filter(|info| info.contains("UserFiles")).reduce(|all, info| all + &info)
}

#[test]
fn a_placeholder_gets_an_image_from_anywhere_and_keeps_its_engine() {
    let scratch = Scratch::new();
    let elsewhere = Scratch::new();
    scratch.write("empty", "");
    elsewhere.write(DISK, vec![9; DISK_BYTES]);
    let open = Step::Open(Open::default());
    let steps =
        [read(0, 512), Step::Wait, open, read(0, 512), Step::Wait, read(0, 512), Step::Wait];
    let command = configured(&scratch, &steps, json!({ "drives": [drive("a", "empty")] }));
    let (mut vm, mut client) = serve_until_waiting(&scratch, command);
    let had_rings = files_in_rings(&vm).is_some();
    let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
    assert!(status.contains("Seccomp:\t2"), "{status}");

    for place in [&elsewhere, &scratch] {
        place.evict_disk();
        let path = place.path(DISK);
        client.tell("PATCH", "/drives/a", json!({ "drive_id": "a", "path_on_host": path }));
        advance(&mut vm);
        let has_image = files_in_rings(&vm).is_some_and(|it| it.contains(path.to_str().unwrap()));
        assert_eq!(has_image, had_rings);
    }
    client.tell("PATCH", "/drives/a", json!({ "drive_id": "a", "path_on_host": "empty" }));
    let console = resume(vm);
    assert_eq!(
        console.all(pick!(Disk)).iter().map(|it| it.sectors).collect::<Vec<_>>(),
        [0, DISK_SECTORS]
    );
    let reads = console.completions();
    assert_ne!(reads[0].status, Completed::OK);
    assert_eq!(reads[1..], [read_of(&[9; 512]), read_of(&scratch.read(DISK)[..512])]);
}

#[test]
fn a_request_that_waits_for_a_limit_goes_once_that_is_lifted() {
    let scratch = Scratch::new();
    let mut limited = drive("a", DISK);
    limited["rate_limiter"] = json!({ "ops": { "size": 1, "refill_time": 36_000_000 } });
    let steps = [read(0, 512), read(0, 512), Step::Wait];
    let (mut vm, mut client) =
        serve(&scratch, configured(&scratch, &steps, json!({ "drives": [limited] })));
    eventually("a request waits", || {
        (client.get("/stats")["devices"][0]["throttled"] == 1).then_some(())
    });
    let lifted = json!({ "ops": { "size": 0, "refill_time": 0 } });
    client.tell("PATCH", "/drives/a", json!({ "drive_id": "a", "rate_limiter": lifted }));
    vm.wait_for("waiting\n");
}

#[test]
fn devices_come_and_go_and_a_snapshot_has_them_where_the_guest_found_them() {
    let scratch = Scratch::new();
    for (name, fill) in [("a.img", 1), ("b.img", 2), ("p.img", 3), ("q.img", 4)] {
        scratch.write(name, vec![fill; 2 << 20]);
    }
    let pmem = |id: &str| json!({ "id": id, "path_on_host": format!("{id}.img") });
    let open = Step::Open(Open { disk: 1, spare_bar: FREE_PCI_ADDRESS, ..Open::default() });
    let look = [read(0, 512), Step::Pmem(Access::read(0, 512)), Step::Wait];
    let steps = [&[Step::Wait, open][..], &look, &look].concat();
    let mut command = configured(&scratch, &steps, json!({ "pmem": [pmem("p"), pmem("q")] }));
    command.arg("--enable-pci");
    let (mut vm, mut client) = serve_until_waiting(&scratch, command);

    client.tell("PUT", "/drives/a", drive("a", "a.img"));
    client.tell("PUT", "/drives/b", drive("b", "b.img"));
    client.refused("PUT", "/drives/b", drive("b", "a.img"), "has the drive b already");
    client.refused("PUT", "/drives/c", drive("c", "a.img"), "in use");
    client.refused("PUT", "/drives/c", drive("c", "missing"), "No such file");
    client.refused("DELETE", "/drives/root", "", "root device");
    for path in ["/drives/a", "/pmem/p"] {
        assert_eq!(client.ask("DELETE", path, "").0, 204);
        client.refused("DELETE", path, "", "no such device");
    }
    // The images of the devices that have gone are free, and so is the place of that pmem.
    for id in ["a", "p"] {
        client.tell("PUT", &format!("/pmem/{id}"), pmem(id));
        assert_eq!(client.ask("DELETE", &format!("/pmem/{id}"), "").0, 204);
    }
    advance(&mut vm);
    client.snapshot("Full", "memory");

    let (mut clone, mut client) = serve(&scratch, scratch.turnstile());
    client.tell("PUT", "/snapshot/load", load("File", "memory"));
    advance(&mut clone);
    assert_eq!(client.ask("DELETE", "/drives/b", "").0, 204);
    let console = resume(clone);
    assert_eq!(console.completions(), [read_of(&[2; 512])]);
    assert_eq!(console.all(pick!(Accessed)), [Accessed { checksum: checksum(&[4; 512]) }]);
}

#[test]
fn a_drive_is_served_by_a_vhost_user_back_end_and_cannot_be_saved() {
    let scratch = Scratch::new();
    let mut daemon = Command::new("qemu-storage-daemon");
    daemon.current_dir(scratch.dir()).args(["--pidfile", "ready"]);
    daemon.args(["--blockdev", &format!("file,node-name=disk,filename={DISK}"), "--export"]);
    daemon.arg("vhost-user-blk,id=disk,node-name=disk,writable=on,addr.type=unix,addr.path=vhost");
    let _daemon = Process::spawn(&mut daemon);
    eventually("the back end listens", || scratch.path("ready").exists().then_some(()));

    let steps = [write(0, 512, 5), Step::Wait, read(0, 512)];
    let drives =
        json!({ "drives": [{ "drive_id": "v", "socket": "vhost", "is_root_device": true }] });
    let (vm, mut client) = serve_until_waiting(&scratch, configured(&scratch, &steps, drives));
    client.tell("PATCH", "/drives/v", json!({ "drive_id": "v" }));
    client.refused(
        "PATCH",
        "/drives/v",
        json!({ "drive_id": "v", "path_on_host": DISK }),
        "socket",
    );
    client.set_state("Paused");
    let create = json!({ "snapshot_path": "state", "mem_file_path": "memory" });
    client.refused("PUT", "/snapshot/create", create, "vhost-user");
    client.set_state("Resumed");
    assert_eq!(resume(vm).completions()[1].checksum, read_of(&[5; 512]).checksum);
    assert_eq!(scratch.read(DISK)[..512], [5; 512]);
}
