//! A network of one's own, on the emulated host.

use std::sync::Once;

use rustix::thread::{UnshareFlags, unshare_unsafe};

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
    MODULES.call_once(|| turnstile_emulator::load_pod_network_modules().expect("load modules"));
}

/// Loads modules of the emulated host's kernel, which cannot find them by itself.
pub fn load_modules(names: &[&str]) {
    turnstile_emulator::load_modules(names).expect("load modules");
}
