//! Many snapshots in a row of a guest that is never idle.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use turnstile::{Disk, Net, Share, SnapshotOptions, Vm};
use turnstile_lab::{enter_network_namespace, eventually};

use super::{sh, text};
use crate::guests::Image;
use crate::network::add_tap;

const ROUNDS: u32 = 500;

/// A diff holds on to all its ancestors, so one snapshot in this many is full.
const ROUNDS_PER_FULL_SNAPSHOT: u32 = 10;

/// Runs until `/tmp/stop` is there. A load that has ended well then leaves `/tmp/NAME.ok`.
const LOADS: &str = "
    (until [ -e /tmp/stop ]; do
         fio --name=disk --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=16 --thread \
             --rw=randwrite --bsrange=4k-64k --verify=crc32c --verify_fatal=1 --randrepeat=0 \
             --verify_backlog=64 --loops=10 > /tmp/fio.log 2>&1 || exit
     done; touch /tmp/fio.ok) &
    (exec 3> /mnt/share/lines; line=0
     until [ -e /tmp/stop ]; do echo $line >&3 || exit; line=$((line + 1)); sleep 0.05; done
     touch /tmp/share.ok) &
    socat TCP:10.0.0.1:5000 EXEC:cat";

fn disk_requests(vm: &Vm) -> u64 {
    vm.stats().devices.iter().find(|device| device.id == "disk0").unwrap().total.requests
}

#[test]
#[ignore = "it takes very long on the emulated host; `scripts/test --long` runs it"]
fn fio_a_tcp_stream_and_an_open_file_survive_many_rounds_of_save_and_restore() {
    enter_network_namespace();
    add_tap("tap0", "", &["10.0.0.1/24"]);
    let listener = TcpListener::bind("10.0.0.1:5000").unwrap();
    let disk = Image::blank(4 << 20);
    let dir = tempfile::tempdir().unwrap();
    let shared = tempfile::tempdir().unwrap();
    let mut vm = Vm::builder()
        .root_share(Share::directory("root", "/"))
        .ephemeral(true)
        .agent(true)
        .memory_mib(256)
        .disk(Disk::new(disk.path()))
        .share(Share::directory("share", shared.path()).at("/mnt/share"))
        .net(Net::tap("tap0").address([10, 0, 0, 2], 24))
        .start()
        .unwrap();
    let _loads = vm.spawn(&sh(LOADS)).unwrap();
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
    let lines = || fs::read_to_string(shared.path().join("lines")).unwrap_or_default();

    let snapshot = dir.path().join("snapshot");
    for round in 0..ROUNDS {
        let started = Instant::now();
        let len = lines().len();
        eventually("the loads have gone on", || {
            if disk_requests(&vm) > 64 && lines().len() > len { Some(()) } else { None }
        });
        // These bytes are on their way through the guest when it is saved.
        let sent: Vec<u8> =
            (0..8 << 10).flat_map(|word: u32| (word ^ round).to_le_bytes()).collect();
        stream.write_all(&sent).unwrap();
        let is_diff = round % ROUNDS_PER_FULL_SNAPSHOT != 0;
        vm.snapshot_with(&snapshot, SnapshotOptions::default().diff(is_diff).stop(true)).unwrap();
        vm.wait();
        drop(vm);

        vm = Vm::restore(&snapshot).unwrap().start().unwrap();
        let mut echoed = vec![0; sent.len()];
        stream.read_exact(&mut echoed).unwrap();
        assert!(echoed == sent, "round {round}");
        println!("round {round} took {:.1?}", started.elapsed());
    }

    text(&vm, "touch /tmp/stop");
    eventually("both loads have ended well", || {
        (text(&vm, "ls /tmp/*.ok | wc -l") == "2").then_some(())
    });
    assert!(lines().lines().zip(0_u64..).all(|(line, number)| line == number.to_string()));
    text(&vm, "! dmesg | grep -iE 'soft lockup|I/O error'");
    assert!(vm.stats().devices.iter().all(|device| device.total.errors == 0));
}
