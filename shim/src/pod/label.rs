//! The file beside a VM's control socket that names its pod, for the node's metrics.

use std::path::{Path, PathBuf};
use std::{fs, io};

use turnstile_api::control;

const EXTENSION: &str = "pod";

/// Dropping this removes the file.
pub struct Label(PathBuf);

impl Label {
    pub fn write(vm_id: &str, namespace: &str, pod: &str) -> io::Result<Self> {
        let path = control::directory()?.join(vm_id).with_extension(EXTENSION);
        fs::write(&path, format!("{namespace}\n{pod}\n"))?;
        Ok(Self(path))
    }
}

impl Drop for Label {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

/// Removes the sockets and the labels of VMs that were killed outright.
pub fn remove_stale() {
    control::remove_stale_sockets();
    let entries = control::directory().and_then(|it| it.read_dir()).into_iter().flatten();
    for path in entries.flatten().map(|entry| entry.path()) {
        if path.extension() == Some(EXTENSION.as_ref()) && !path.with_extension("sock").exists() {
            remove(&path);
        }
    }
}

fn remove(path: &Path) {
    // Another shim may have found it stale.
    let _ = fs::remove_file(path);
}
