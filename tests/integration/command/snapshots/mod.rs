//! Linux guests that are saved and restored.

mod balloon;
mod clones;
mod network;
mod shares;
mod soak;
mod time;
mod vsock;

use std::io::{BufRead, BufReader};

use turnstile::{Command, Disk, Process, Vm, VmBuilder};

use crate::guests::Image;

/// The server of a share is this program again. A test's `main` is not ours to write, so this runs
/// before it.
#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_CHILD: extern "C" fn() = {
    extern "C" fn entry() {
        turnstile::serve_if_child();
    }
    entry
};

/// A small guest with the agent.
fn builder(root: &Image) -> VmBuilder {
    Vm::builder().rootfs(Disk::new(root.path()).read_only(true)).memory_mib(128).agent(true)
}

fn sh(script: &str) -> Command {
    Command::new("sh").args(["-c", script])
}

/// Runs a script that must succeed, and returns its output, trimmed.
#[track_caller]
fn text(vm: &Vm, script: &str) -> String {
    let output = vm.run(&sh(script));
    let output = output.unwrap_or_else(|error| panic!("{error}\n{}", vm.console_tail()));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "`{script}` failed:\n{stdout}{stderr}{}", vm.console_tail());
    stdout.trim().into()
}

/// Starts a process, and waits for its first line of output.
#[track_caller]
fn start(vm: &Vm, command: &Command) -> Process {
    let process = vm.spawn(command).unwrap();
    BufReader::new(process.stdout.as_ref().unwrap()).lines().next().unwrap().unwrap();
    process
}
