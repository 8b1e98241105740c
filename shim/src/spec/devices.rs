//! The host's devices that a container is granted, and the nodes that stand for them in the guest.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Result, bail};
use rustix::fs::{major, minor};
use serde_json::{Value, json};

use super::{Spec, path_of};

const MISC_MAJOR: u64 = 10;
const TUN_MINOR: u64 = 200;
const FUSE_MINOR: u64 = 229;

/// A block device of the host's, such as a raw block volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockDevice {
    pub major: u32,
    pub minor: u32,
    pub is_read_only: bool,
}

/// A block device that the guest has made of a granted device.
pub struct Node {
    /// Where the container gets it.
    pub path: String,
    pub major: u32,
    pub minor: u32,
    /// The granted device's path in the configuration.
    pub granted: String,
}

impl Spec {
    /// The devices that the container is granted. A privileged one lists all of the host's, with a
    /// rule that allows any, and gets only those that a rule names.
    fn devices(&self) -> impl Iterator<Item = &Value> {
        let lists_all = self.lists_all_devices();
        let is_named = |device| self.device_rules().any(|rule| names(rule, device));
        self.list("devices").filter(move |device| !lists_all || is_named(device))
    }

    fn lists_all_devices(&self) -> bool {
        let allows_any =
            |rule: &Value| rule["allow"] == true && (rule["type"].is_null() || rule["type"] == "a");
        self.device_rules().any(allows_any)
    }

    fn device_rules(&self) -> impl DoubleEndedIterator<Item = &Value> {
        self.json["linux"]["resources"]["devices"].as_array().into_iter().flatten()
    }

    /// The names below `/dev/vfio` that the container is granted: groups' numbers, and devices'
    /// own files such as `devices/vfio0`.
    pub fn vfio_nodes(&self) -> impl Iterator<Item = &str> {
        self.devices().filter_map(|it| path_of(it)?.strip_prefix("/dev/vfio/"))
    }

    /// Each with its path in the container.
    pub fn block_devices(&self) -> impl Iterator<Item = (&str, BlockDevice)> {
        self.devices().filter_map(|it| Some((path_of(it)?, self.block_device(it)?)))
    }

    pub(super) fn check_devices(&self) -> Result<()> {
        if self.devices().count() < self.list("devices").count() {
            log::warn!("a privileged container gets its guest's devices, and not the host's");
        }
        let can_pass = |it| is_vfio(it) || is_universal(it) || self.block_device(it).is_some();
        match self.devices().find(|device| !can_pass(device)) {
            Some(device) => bail!("linux.devices: {} cannot be passed to a VM", device["path"]),
            None => Ok(()),
        }
    }

    fn block_device(&self, device: &Value) -> Option<BlockDevice> {
        let rule = self.device_rules().rfind(|rule| names(rule, device))?;
        let access = rule["access"].as_str()?;
        if device["type"] != "b" || rule["allow"] != true || !access.contains('r') {
            return None;
        }
        let number = |key| device[key].as_u64()?.try_into().ok();
        Some(BlockDevice {
            major: number("major")?,
            minor: number("minor")?,
            is_read_only: !access.contains('w'),
        })
    }

    /// Nothing in the guest is out of reach for a container with this capability and an open `/proc`.
    fn is_privileged(&self) -> bool {
        self.has_capability("CAP_SYS_ADMIN")
            && self.list("maskedPaths").chain(self.list("readonlyPaths")).next().is_none()
    }

    /// Each node takes the place of its granted device, with that one's owner and mode.
    pub(super) fn devices_in_guest(&self, linux: &mut Value, nodes: &[Node], mounted: Vec<Value>) {
        let (mut devices, granted): (Vec<_>, Vec<_>) =
            self.devices().cloned().chain(mounted).partition(is_universal);
        let mut rules = linux["resources"]["devices"].as_array().cloned().unwrap_or_default();
        // In the guest, those numbers are some other device's.
        rules.retain(|rule| !granted.iter().any(|device| names(rule, device)));
        for Node { path, major, minor, granted: original } in nodes {
            let original = granted.iter().find(|it| it["path"] == **original);
            let mut device = original.cloned().unwrap_or_default();
            device["path"] = json!(path);
            device["type"] = json!("b");
            device["major"] = json!(major);
            device["minor"] = json!(minor);
            devices.push(device);
            rules.push(json!({ "allow": true, "type": "b", "major": major, "minor": minor, "access": "rwm" }));
        }
        if self.is_privileged() {
            for (path, minor) in [("/dev/net/tun", TUN_MINOR), ("/dev/fuse", FUSE_MINOR)] {
                if !devices.iter().any(|device| device["path"] == path) {
                    devices.push(character_device(path, MISC_MAJOR, minor));
                }
            }
            rules.push(json!({ "allow": true, "access": "rwm" }));
        }
        linux["devices"] = devices.into();
        if !granted.is_empty() || self.is_privileged() {
            linux["resources"]["devices"] = rules.into();
        }
    }
}

/// The guest's own device in place of a bind mount of the host's at `source`, such as that of a
/// `hostPath` volume for tun.
pub(super) fn in_place_of_mount(source: &Path, destination: &str) -> Option<Value> {
    let node = source.metadata().ok().filter(|node| node.file_type().is_char_device())?;
    let [major, minor] = [major, minor].map(|part| part(node.rdev()).into());
    Some(character_device(destination, major, minor)).filter(is_universal)
}

fn character_device(path: &str, major: u64, minor: u64) -> Value {
    json!({ "path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666 })
}

fn names(rule: &Value, device: &Value) -> bool {
    ["type", "major", "minor"].iter().all(|key| rule[key] == device[key])
}

/// Character devices whose numbers mean the same in every kernel: memory, terminals, tun and FUSE.
fn is_universal(device: &Value) -> bool {
    let numbers = (device["major"].as_u64(), device["minor"].as_u64());
    device["type"] == "c"
        && matches!(numbers, (Some(1 | 5), _) | (Some(MISC_MAJOR), Some(TUN_MINOR | FUSE_MINOR)))
}

fn is_vfio(device: &Value) -> bool {
    path_of(device).is_some_and(|path| path.starts_with("/dev/vfio/") || path == "/dev/iommu")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::tests::spec;

    #[test]
    fn a_block_device_is_passed_only_as_far_as_a_rule_of_its_own_allows() {
        let granted = |rule: Value| {
            let spec = spec(|it| {
                it["linux"]["devices"] =
                    json!([{ "path": "/dev/data", "type": "b", "major": 7, "minor": 1 }]);
                it["linux"]["resources"]["devices"] = json!([rule]);
            });
            spec.check().ok()?;
            spec.block_devices().map(|(_, device)| device.is_read_only).next()
        };
        let rule = |allow, access| json!({ "allow": allow, "type": "b", "major": 7, "minor": 1, "access": access });
        assert_eq!(granted(rule(true, "rwm")), Some(false));
        assert_eq!(granted(rule(true, "r")), Some(true));
        assert_eq!(granted(rule(false, "rwm")), None);
        assert_eq!(granted(json!({ "allow": true, "access": "rwm" })), None);
    }
}
