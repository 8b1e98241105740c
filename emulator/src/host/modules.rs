//! Loads modules of the emulated host's kernel, which cannot find them by itself.

use std::io;
use std::path::Path;
use std::process::Command;

use crate::{find_kernel, find_program};

/// On the emulated host, loads the modules `names` and all that they depend on.
pub fn load_modules(names: &[&str]) -> io::Result<()> {
    // A kernel that cannot load modules has built in all that it offers.
    if !Path::new("/proc/modules").exists() {
        return Ok(());
    }
    let kernel = find_kernel().map_err(io::Error::other)?;
    let Some(prefix) = kernel.modules().dir().ancestors().nth(3) else {
        return Err(io::Error::other("the kernel's modules are not in PREFIX/lib/modules/RELEASE"));
    };
    let modprobe = find_program("modprobe", &["/usr/sbin", "/sbin"])
        .ok_or_else(|| io::Error::other("modprobe is missing; it is in the package kmod"))?;
    let output = Command::new(modprobe).arg("-ad").arg(prefix).args(names).output()?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("cannot load {}: {stderr}", names.join(", "))));
    }
    Ok(())
}

/// Loads what a pod's network takes: the stock CNI plug-ins' interfaces, and tc's redirection.
pub fn load_pod_network_modules() -> io::Result<()> {
    load_modules(&["tun", "veth", "bridge", "dummy", "sch_ingress", "cls_u32", "act_mirred"])
}
