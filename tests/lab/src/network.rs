//! A network of one's own, on the emulated host.

use std::process::Command;
use std::sync::Once;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use turnstile_emulator::{find_kernel, find_program};

use crate::Process;

/// Moves this thread, and all that it starts, to a new network namespace, which can have taps.
pub fn enter_network_namespace() {
    static MODULES: Once = Once::new();
    MODULES.call_once(|| load_modules(&["tun", "veth", "macvtap", "sch_tbf"]));
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("make a network namespace");
}

/// Loads what a pod's network takes: the stock CNI plug-ins' interfaces, and tc's redirection.
pub fn load_pod_network_modules() {
    static MODULES: Once = Once::new();
    MODULES.call_once(|| {
        load_modules(&["tun", "veth", "bridge", "dummy", "sch_ingress", "cls_u32", "act_mirred"]);
    });
}

/// Loads modules of the emulated host's kernel, which cannot find them by itself.
pub fn load_modules(names: &[&str]) {
    let kernel = find_kernel().expect("find the emulated host's kernel");
    let prefix = kernel.modules().dir().ancestors().nth(3).expect("PREFIX/lib/modules/RELEASE");
    let modprobe = find_program("modprobe", &["/usr/sbin", "/sbin"]).expect("find modprobe");
    Process::run(Command::new(modprobe).arg("-ad").arg(prefix).args(names)).assert_code(0);
}
