//! The settings under /proc/sys/net that somebody has changed, as the `tuning` plug-in does.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use crate::namespace;
use crate::resolver::{HostPorts, PORT_RANGE_SYSCTL};

const ROOT: &str = "/proc/sys/net";

/// The first follows the interface's MTU. The others have equivalents in milliseconds, and the
/// kernel warns whoever reads them.
const SKIPPED: [&str; 3] = ["mtu", "base_reachable_time", "retrans_time"];

/// What stands for an interface's name in the settings that every namespace has.
const COMMON: [&str; 2] = ["all", "default"];

/// Values by their path below [`ROOT`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sysctls(BTreeMap<String, String>);

/// Finds the settings in which a namespace differs from a new one.
#[derive(Debug, Default)]
pub(crate) struct SysctlReader {
    /// The settings of a new namespace, from the first read on.
    fresh: BTreeMap<String, String>,
    /// The last result. A setting stays in it, so that a guest also follows it back to its default.
    last: Sysctls,
}

impl SysctlReader {
    /// Reads this thread's namespace, as it would be without `host_ports`.
    pub(crate) fn read(&mut self, host_ports: Option<&HostPorts>) -> io::Result<Sysctls> {
        if self.fresh.is_empty() {
            self.fresh = namespace::within_new(read_all)?;
        }
        let mut pod = read_all()?;
        if let Some(host_ports) = host_ports {
            pod.insert(PORT_RANGE_SYSCTL.into(), host_ports.original.clone());
        }
        let fresh = &self.fresh;
        let mut changed = BTreeMap::new();
        for (path, value) in &pod {
            let initial = fresh.get(path).or_else(|| fresh.get(&with_interface(path, "default")));
            let initial = initial.or_else(|| fresh.get(&with_interface(path, "lo")));
            // A write to `all` or `default` may reach this interface too, and must then be undone.
            let is_overridden = COMMON.iter().any(|name| {
                let common = with_interface(path, name);
                pod.get(&common) != fresh.get(&common)
            });
            if initial != Some(value) || is_overridden || self.last.0.contains_key(path) {
                changed.insert(path.clone(), value.clone());
            }
        }
        self.last = Sysctls(changed);
        Ok(self.last.clone())
    }
}

impl Sysctls {
    /// The settings of one interface. `None` selects those of no particular interface.
    pub(super) fn of(&self, interface: Option<&str>) -> Self {
        let mut selected = self.0.clone();
        selected
            .retain(|path, _| interface_of(path).filter(|it| !COMMON.contains(it)) == interface);
        Self(selected)
    }

    /// Writes the settings that differ from those in `old`.
    pub(super) fn apply(&self, old: &Self) -> io::Result<()> {
        for (path, value) in &self.0 {
            if old.0.get(path) == Some(value) {
                continue;
            }
            let file = Path::new(ROOT).join(path);
            if fs::read_to_string(&file).is_ok_and(|present| present == *value) {
                continue;
            }
            fs::write(file, value)
                .context(format_args!("set the sysctl net/{path} to {}", value.trim_end()))?;
        }
        Ok(())
    }
}

fn read_all() -> io::Result<BTreeMap<String, String>> {
    let mut values = BTreeMap::new();
    read_dir("", &mut values).context(format_args!("read {ROOT}"))?;
    Ok(values)
}

fn read_dir(prefix: &str, values: &mut BTreeMap<String, String>) -> io::Result<()> {
    for entry in fs::read_dir(Path::new(ROOT).join(prefix))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            read_dir(&format!("{prefix}{name}/"), values)?;
        } else if metadata.mode() & 0o600 == 0o600 && !SKIPPED.contains(&name.as_str()) {
            // A setting that has no value yet, such as `stable_secret`, cannot be read.
            if let Ok(value) = fs::read_to_string(entry.path()) {
                values.insert(format!("{prefix}{name}"), value);
            }
        }
    }
    Ok(())
}

/// `eth0`, for `ipv4/conf/eth0/rp_filter`.
fn interface_of(path: &str) -> Option<&str> {
    match path.split('/').collect::<Vec<_>>()[..] {
        [_, "conf" | "neigh", interface, _] => Some(interface),
        _ => None,
    }
}

/// The same setting of another interface. Any other path stays as it is.
fn with_interface(path: &str, interface: &str) -> String {
    let mut parts: Vec<_> = path.split('/').collect();
    if interface_of(path).is_some() {
        parts[2] = interface;
    }
    parts.join("/")
}
