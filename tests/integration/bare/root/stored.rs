//! Snapshots that earlier releases have written. They are never made again.
//!
//! `snapshots-1.tar.gz` has a diff of version 1 for each transport, taken on the emulated host in
//! [`HOME`]. Each guest has a disk with a layer, pmem, a share with a deleted file in its DAX window,
//! a tap, vsock, rng and the balloon. It has filled a page of each of the first three, and waits to
//! read them back.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use turnstile_bare::line::Accessed;
use turnstile_bare::pattern::checksum;
use turnstile_bare::{Step, tap};
use turnstile_lab::Process;

use crate::pick;
use crate::support::*;

const HOME: &str = "/tmp/stored";

/// The header and the JSON of a snapshot's state.
fn read_state(dir: &Path) -> (String, Value) {
    let text = fs::read_to_string(dir.join("state")).unwrap();
    let (header, json) = text.split_once('\n').unwrap();
    (header.rsplit_once(' ').unwrap().0.into(), serde_json::from_str(json).unwrap())
}

/// The emulated processor has the real one's TSC, and features that depend on QEMU's version.
fn move_to_this_processor(dir: &Path, own: &Value) {
    let (header, mut state) = read_state(dir);
    for key in ["cpuid", "tsc_khz"] {
        state["kvm"][key] = own["kvm"][key].clone();
    }
    let json = state.to_string();
    let text = format!("{header} {:08x}\n{json}", crc32fast::hash(json.as_bytes()));
    fs::write(dir.join("state"), text).unwrap();
}

#[test]
fn version_1_restores_whole() {
    let scratch = Scratch::new();
    // A guest with a window has other CPUID leaves than one without.
    let pmem = turnstile::Pmem::new(scratch.path(DISK)).read_only(true);
    let builder = turnstile::Vm::builder().kernel(scratch.path(KERNEL)).memory_mib(4).pmem(pmem);
    let vm = builder.cmdline(turnstile_bare::command_line(&[Step::Idle])).start().unwrap();
    vm.snapshot(scratch.path("own")).unwrap();
    let (_, own) = read_state(&scratch.path("own"));

    fs::create_dir_all(Path::new(HOME).join("shared")).unwrap();
    scratch.write("archive", include_bytes!("snapshots-1.tar.gz"));
    let mut tar = Command::new("tar");
    Process::run(tar.args(["-C", HOME, "-xzf"]).arg(scratch.path("archive"))).assert_code(0);
    for transport in TRANSPORTS {
        let dir = Path::new(HOME).join(transport);
        move_to_this_processor(&dir, &own);
        let restore = |_| resume(Process::spawn(scratch.turnstile().arg("--restore").arg(&dir)));
        let console = tap::with_tap(restore).unwrap();
        assert_eq!(console.completions(), [read_of(&[[1; 4096], [4; 4096]].concat())]);
        let pages = [2, 3].map(|fill| Accessed { checksum: checksum(&[fill; 4096]) });
        assert_eq!(console.all(pick!(Accessed)), pages);
    }
}
