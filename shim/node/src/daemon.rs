//! The life of the DaemonSet's pod: install, serve, and clean up if Turnstile is being removed.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chroot;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use turnstile_init::signals::SignalFd;

use crate::cluster::Cluster;
use crate::{metrics, node};

/// Where the pod mounts the node's root.
const NODE_ROOT: &str = "/node";
const MIN_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub fn run() -> Result<()> {
    let name = env::var("NODE_NAME").context("NODE_NAME, which turnstile.yaml sets for its pod")?;
    let stop = catch_stop_signals()?;
    // From here on every path is the node's, and the pod's own files are behind this descriptor.
    let pod_root = File::open("/")?;
    chroot(NODE_ROOT).with_context(|| format!("cannot enter the node's root at {NODE_ROOT}"))?;
    env::set_current_dir("/")?;
    let pod_files = PathBuf::from(format!("/proc/self/fd/{}", pod_root.as_raw_fd()));
    let cluster = Cluster::new(name, &pod_files)?;

    if install_unless_stopped(&cluster, &pod_files, &stop) {
        metrics::start()?;
        stop.recv()?;
    }
    if !cluster.is_removing_turnstile().context("Turnstile stays on the node")? {
        log::info!("only this pod ends, so Turnstile stays on the node");
        return Ok(());
    }
    let removed = remove(&cluster);
    if let Err(error) = &removed {
        cluster.warn("TurnstileNotRemoved", &format!("{error:#}"));
    }
    removed
}

fn catch_stop_signals() -> Result<Receiver<()>> {
    let signals = SignalFd::catch(&[libc::SIGTERM, libc::SIGINT])?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || while signals.next().is_ok() && sender.send(()).is_ok() {});
    Ok(receiver)
}

/// Returns whether Turnstile is installed. A failure does not end the pod, since a pod that is not
/// running could not clean up.
fn install_unless_stopped(cluster: &Cluster, pod_files: &Path, stop: &Receiver<()>) -> bool {
    let mut delay = MIN_RETRY_DELAY;
    let mut reported = String::new();
    while let Err(error) = install(cluster, pod_files) {
        let message = format!("{error:#}");
        if message != reported {
            cluster.warn("TurnstileNotInstalled", &message);
            reported = message;
        }
        if stop.recv_timeout(delay).is_ok() {
            return false;
        }
        delay = MAX_RETRY_DELAY.min(delay * 2);
    }
    log::info!("the node can run Turnstile pods");
    true
}

fn install(cluster: &Cluster, pod_files: &Path) -> Result<()> {
    cluster.keep_rights_for_removal()?;
    if let Err(error) = node::check_kvm() {
        // The node may have had KVM when it last booted.
        cluster.set_label(false)?;
        return Err(error);
    }
    node::install(pod_files)?;
    cluster.set_label(true)
}

fn remove(cluster: &Cluster) -> Result<()> {
    // A node that Turnstile was installed on by hand keeps its label too.
    if !node::is_installed() {
        return Ok(());
    }
    if let Err(error) = cluster.set_label(false) {
        cluster.warn("TurnstileNotRemoved", &format!("{error:#}"));
    }
    if let Err(error) = node::check_unused() {
        let message = format!(
            "{error}. The removal waits for them. If this pod's grace period ends first, \
             run `{}/bin/turnstile-node remove` on the node later",
            node::PREFIX
        );
        cluster.warn("TurnstileInUse", &message);
    }
    loop {
        // containerd runs the shim once more after a pod's own has ended.
        match node::remove() {
            Err(error) if error.is::<node::InUse>() => thread::sleep(MIN_RETRY_DELAY),
            outcome => return outcome,
        }
    }
}
