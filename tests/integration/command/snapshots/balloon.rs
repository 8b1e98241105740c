//! A page that a restored guest gives back reads as zeroes, and not as its snapshot has it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use turnstile::{Disk, Vm};
use turnstile_lab::{Process, eventually};

use crate::guests::Tree;
use crate::socket::Socket;

const PAGE: usize = 4096;
const MARKED_PAGES: usize = (64 << 20) / PAGE;

/// Fills a file of 64 MiB with a line whose length divides a page's.
const MARK: &str = "
    mount -t tmpfs -o size=100M tmpfs /tmp; cd /tmp
    yes balloon | head -c 1048576 > piece
    for n in $(seq 64); do echo piece; done | xargs cat > marked";

fn turnstile() -> Command {
    Command::new(env!("CARGO_BIN_EXE_turnstile"))
}

fn restore(snapshot: &Path, script: &str) -> Process {
    let script = format!("echo restored; read _; {script}");
    let mut vm = Process::spawn(
        turnstile().arg("--restore").arg(snapshot).args(["--", "sh", "-c", &script]),
    );
    vm.wait_for("restored");
    vm
}

/// Counts the pages of the guest's RAM that start as [`MARK`] left them.
fn marked_pages(vm: &Process) -> usize {
    let memory = File::open(format!("/proc/{}/mem", vm.id())).unwrap();
    let mut mapping = 0..0;
    let mut count = 0;
    for line in fs::read_to_string(format!("/proc/{}/smaps", vm.id())).unwrap().lines() {
        let first_word = line.split(' ').next().unwrap();
        if let Some((start, end)) = first_word.split_once('-') {
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            mapping = start..end;
        }
        // Only RAM is kept from both a fork and a core dump.
        if first_word == "VmFlags:" && [" dc", " dd"].iter().all(|flag| line.contains(flag)) {
            for address in mapping.clone().step_by(PAGE) {
                let mut start = [0; 16];
                let is_read = memory.read_exact_at(&mut start, address).is_ok();
                count += usize::from(is_read && start == *b"balloon\nballoon\n");
            }
        }
    }
    count
}

fn assert_pages_stay_gone(shared_memory: bool) {
    let root = Tree::new().ext4();
    let folder = tempfile::tempdir().unwrap();
    let [first, later] = ["first", "later"].map(|name| folder.path().join(name));
    let builder = Vm::builder().rootfs(Disk::new(root.path()).read_only(true)).memory_mib(192);
    let original = builder.agent(true).balloon(true).shared_memory(shared_memory).start().unwrap();
    let marking = original.run(&turnstile::Command::new("sh").args(["-ec", MARK])).unwrap();
    assert!(marking.status.success(), "{marking:?}");
    original.snapshot(&first).unwrap();
    drop(original);

    let mut vm = restore(&first, "rm /tmp/marked; echo freed; read _");
    assert!(marked_pages(&vm) >= MARKED_PAGES);
    vm.send("\n");
    vm.wait_for("freed");
    let socket = Socket::of(&vm);
    eventually("the guest has reported its free pages, and sent new figures", || {
        let stats = socket.stats();
        let queues = &stats.devices.iter().find(|device| device.id == "balloon")?.queues;
        (queues[3].bytes_written > 48 << 20 && queues[2].requests > 1).then_some(())
    });
    eventually("the pages read as zeroes", || (marked_pages(&vm) < MARKED_PAGES / 4).then_some(()));

    let id = vm.id().to_string();
    Process::run(turnstile().args(["snapshot", &id]).arg(&later).args(["--diff", "--stop"]))
        .assert_code(0);
    vm.finish().assert_code(0);
    assert!(marked_pages(&restore(&later, "")) < MARKED_PAGES / 4);
}

#[test]
#[ignore = "it reads all of three guests' memory; `scripts/test --long` runs it"]
fn pages_of_a_mapped_snapshot_stay_gone() {
    assert_pages_stay_gone(false);
}

#[test]
#[ignore = "it reads all of three guests' memory; `scripts/test --long` runs it"]
fn pages_of_shared_memory_stay_gone() {
    assert_pages_stay_gone(true);
}
