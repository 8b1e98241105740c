//! Snapshots that earlier releases have written. They are never made again.
//!
//! `snapshots-1.tar.gz` has a diff of version 1 for each transport, taken on the emulated host in
//! [`HOME`]. Each guest has a disk with a layer, pmem, a share with a deleted file in its DAX window,
//! a tap, vsock, rng and the balloon. It has filled a page of each of the first three, and waits to
//! read them back.
//!
//! `vmstate-1.tar.gz` is a snapshot of version 1 from Firecracker's API, with its images. Its guest has
//! each device of that API, and has filled a sector of its drive and a page of its pmem.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use turnstile_bare::line::Accessed;
use turnstile_bare::pattern::checksum;
use turnstile_bare::{Step, tap};
use turnstile_lab::Process;

use crate::client::{load, serve_in};
use crate::pick;
use crate::support::*;

const HOME: &str = "/tmp/stored";

/// A state's header without the checksum, and the rest.
fn split_header(text: &str) -> (&str, &str) {
    let (header, rest) = text.split_once('\n').unwrap();
    (header.rsplit_once(' ').unwrap().0, rest)
}

fn with_checksum(header: &str, rest: &str) -> String {
    format!("{header} {:08x}\n{rest}", crc32fast::hash(rest.as_bytes()))
}

/// The emulated processor has the real one's TSC, and features that depend on QEMU's version.
fn move_to_this_processor(text: &str, own: &Value) -> String {
    let (header, json) = split_header(text);
    let mut state: Value = serde_json::from_str(json).unwrap();
    for key in ["cpuid", "tsc_khz"] {
        state["kvm"][key] = own["kvm"][key].clone();
    }
    with_checksum(header, &state.to_string())
}

/// The state of a guest on this host. It has a window, since one without has other CPUID leaves.
fn own_state(scratch: &Scratch) -> Value {
    let pmem = turnstile::Pmem::new(scratch.path(DISK)).read_only(true);
    let builder = turnstile::Vm::builder().kernel(scratch.path(KERNEL)).memory_mib(4).pmem(pmem);
    let vm = builder.cmdline(turnstile_bare::command_line(&[Step::Idle])).start().unwrap();
    vm.snapshot(scratch.path("own")).unwrap();
    let text = fs::read_to_string(scratch.path("own/state")).unwrap();
    serde_json::from_str(split_header(&text).1).unwrap()
}

fn unpack(scratch: &Scratch, archive: &[u8], dir: &Path) {
    scratch.write("archive", archive);
    let mut tar = Command::new("tar");
    Process::run(tar.arg("-C").arg(dir).arg("-xzf").arg(scratch.path("archive"))).assert_code(0);
}

#[test]
fn version_1_of_firecrackers_api_restores_whole() {
    turnstile_lab::enter_network_namespace();
    let scratch = Scratch::new();
    let own = own_state(&scratch);
    unpack(&scratch, include_bytes!("vmstate-1.tar.gz"), scratch.dir());
    let text = fs::read_to_string(scratch.path("state")).unwrap();
    let (header, rest) = split_header(&text);
    let (config, machine) = rest.split_once('\n').unwrap();
    let rest = format!("{config}\n{}", move_to_this_processor(machine, &own));
    scratch.write("state", with_checksum(header, &rest));

    let (vm, mut client) = serve_in(scratch.dir(), scratch.turnstile());
    client.tell("PUT", "/snapshot/load", load("File", "memory"));
    assert_eq!(client.get("/hotplug/memory")["total_size_mib"], 128);
    assert_eq!(client.get("/vm/config")["mmds-config"]["version"], "V2");
    let console = resume(vm);
    assert_eq!(console.completions(), [read_of(&[3; 512])]);
    assert_eq!(console.all(pick!(Accessed)), [Accessed { checksum: checksum(&[4; 4096]) }]);
}

#[test]
fn version_1_restores_whole() {
    let scratch = Scratch::new();
    let own = own_state(&scratch);
    fs::create_dir_all(Path::new(HOME).join("shared")).unwrap();
    unpack(&scratch, include_bytes!("snapshots-1.tar.gz"), Path::new(HOME));
    for transport in TRANSPORTS {
        let dir = Path::new(HOME).join(transport);
        let state = fs::read_to_string(dir.join("state")).unwrap();
        fs::write(dir.join("state"), move_to_this_processor(&state, &own)).unwrap();
        let restore = |_| resume(Process::spawn(scratch.turnstile().arg("--restore").arg(&dir)));
        let console = tap::with_tap(restore).unwrap();
        assert_eq!(console.completions(), [read_of(&[[1; 4096], [4; 4096]].concat())]);
        let pages = [2, 3].map(|fill| Accessed { checksum: checksum(&[fill; 4096]) });
        assert_eq!(console.all(pick!(Accessed)), pages);
    }
}
