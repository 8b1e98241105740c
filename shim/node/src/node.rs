//! What an installation changes on a node. Each function can be repeated, and so resumed.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use turnstile_vmm::Host;

use crate::containerd::Containerd;
use crate::files;

/// The programs and the kernel have this path both in the image and on a node.
pub const PREFIX: &str = "/opt/turnstile";
const SHIM: &str = "/opt/turnstile/bin/containerd-shim-turnstile-v2";
const SHIM_CONFIG: &str = "/etc/turnstile/shim.toml";
const NEW_SHIM_CONFIG: &str = "/opt/turnstile/config-map.toml";
const SHIM_CONFIG_HEADER: &str = "# turnstile-node overwrites this from the ConfigMap turnstile.\n";

/// The directories that the installation has made outside [`PREFIX`], one on each line. This file is
/// written first, so it also marks `PREFIX` as the installer's.
const MADE_DIRECTORIES: &str = "/opt/turnstile/made-directories";

/// The directories that shims make, and leave empty.
const SHIM_DIRECTORIES: [&str; 4] =
    ["/run/turnstile", "/run/turnstile-pod/files", "/run/turnstile-pod/view", "/run/turnstile-pod"];

/// Where shims keep the snapshots that pods start from.
const TEMPLATES: &str = "/var/cache/turnstile-templates";

#[derive(Debug, thiserror::Error)]
#[error("Turnstile pods still run on this node")]
pub struct InUse;

pub fn check_kvm() -> Result<()> {
    let host = Host::probe().context("this node cannot run Turnstile pods")?;
    ensure!(
        host.runs_linux(),
        "this node's KVM cannot run Linux, since its processor offers neither VT-x nor AMD-V; \
         turn on virtualization in its firmware, or nested virtualization if it is a VM"
    );
    Ok(())
}

pub fn is_installed() -> bool {
    Path::new(MADE_DIRECTORIES).exists()
}

/// Installs or upgrades Turnstile from the pod's files, which are below `pod_files`.
pub fn install(pod_files: &Path) -> Result<()> {
    let in_pod = |path: &str| pod_files.join(path.trim_start_matches('/'));
    let settings = files::read(&in_pod(SHIM_CONFIG))?.context("the ConfigMap has no shim.toml")?;
    let containerd = Containerd::find()?;
    // Whatever refuses the node does so before anything is written.
    let edit = containerd.plan_runtime(SHIM)?;
    ensure!(
        files::read(SHIM_CONFIG.as_ref())?.is_none_or(|text| text.starts_with(SHIM_CONFIG_HEADER)),
        "{SHIM_CONFIG} is of another installation of Turnstile; remove that first"
    );
    if !is_installed() {
        claim_prefix(&[SHIM_CONFIG.as_ref(), containerd.config_path()])?;
    }

    // An upgrade removes nothing, since running guests still load the modules of their kernel.
    files::copy_tree(&in_pod(PREFIX), PREFIX.as_ref())?;
    // A mistake in the ConfigMap must not break the pods of a node that works.
    files::write(NEW_SHIM_CONFIG.as_ref(), settings.as_bytes())?;
    let variable = format!("TURNSTILE_SHIM_CONFIG={NEW_SHIM_CONFIG}");
    let check = [variable.as_str(), SHIM, "--check-config"].map(AsRef::as_ref);
    files::output_of("/usr/bin/env".as_ref(), &check).context("the ConfigMap is refused")?;
    files::write(SHIM_CONFIG.as_ref(), format!("{SHIM_CONFIG_HEADER}{settings}").as_bytes())?;
    if let Some(edit) = edit {
        containerd.add_runtime(&edit, SHIM)?;
    }
    containerd.restart_if_stale()
}

/// Makes [`PREFIX`], and notes which directories of the files at `paths` are yet to be made.
fn claim_prefix(paths: &[&Path]) -> Result<()> {
    ensure!(
        fs::read_dir(PREFIX).into_iter().flatten().next().is_none(),
        "{PREFIX} has files that turnstile-node did not put there; move them away"
    );
    let mut missing = String::new();
    for directory in paths.iter().flat_map(|path| path.ancestors().skip(1)) {
        if !directory.exists() {
            missing += &format!("{}\n", directory.display());
        }
    }
    files::write(MADE_DIRECTORIES.as_ref(), missing.as_bytes())
}

/// Fails while any process runs the installed shim.
pub fn check_unused() -> Result<()> {
    for process in fs::read_dir("/proc")?.flatten() {
        // An upgrade leaves " (deleted)" after the path.
        let program = process.path().join("exe").read_link().unwrap_or_default();
        ensure!(!program.to_string_lossy().contains(SHIM), InUse);
    }
    Ok(())
}

pub fn remove() -> Result<()> {
    let Some(made_directories) = files::read(MADE_DIRECTORIES.as_ref())? else {
        log::info!("turnstile-node has installed nothing on this node");
        return Ok(());
    };
    check_unused()?;
    let containerd = Containerd::find()?;
    containerd.remove_runtime(SHIM)?;
    if files::read(SHIM_CONFIG.as_ref())?.is_some_and(|text| text.starts_with(SHIM_CONFIG_HEADER)) {
        fs::remove_file(SHIM_CONFIG).with_context(|| format!("cannot remove {SHIM_CONFIG}"))?;
    }
    for directory in made_directories.lines().chain(SHIM_DIRECTORIES) {
        if let Err(error) = fs::remove_dir(directory) {
            log::info!("not removing {directory}: {error}");
        }
    }
    if Path::new(TEMPLATES).exists() {
        fs::remove_dir_all(TEMPLATES).with_context(|| format!("cannot remove {TEMPLATES}"))?;
    }
    fs::remove_dir_all(PREFIX).with_context(|| format!("cannot remove {PREFIX}"))?;
    log::info!("Turnstile's files are removed");
    containerd.restart_for_the_last_time()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifest_agrees_with_the_program_and_the_runtime_class() {
        let manifest = include_str!("../../deploy/turnstile.yaml");
        assert!(manifest.ends_with(include_str!("../../deploy/runtime-class.yaml")));
        assert!(manifest.contains(concat!("/turnstile-node:", env!("CARGO_PKG_VERSION"), "\n")));
        assert!(manifest.contains(&format!("runtime = \"{PREFIX}/bin/crun\"")));
    }
}
