//! What a container's configuration becomes in the guest.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Node, Spec, devices, mount_options, path_of};
use crate::mount_flags::Restrictions;

/// A bind mount's source on the host.
pub struct Bind {
    pub source: PathBuf,
    pub is_recursive: bool,
    pub is_read_only: bool,
    /// Whether the mounts below are read-only too, as with `rro`. With `ro` they stay as they are.
    pub is_read_only_below: bool,
}

/// Where a container is in its guest.
pub struct Place {
    pub root: PathBuf,
    pub cgroup: String,
    /// The guest's ID of the first process of each of the pod's containers, by its PID on the host.
    pub guest_pids: BTreeMap<u32, i32>,
    pub nodes: Vec<Node>,
}

impl Spec {
    /// Returns the guest's version of the configuration, and the network's sysctls, which the
    /// runtime would refuse to set outside a namespace of the container's own.
    ///
    /// `export` takes each bind mount's destination and source. It returns the source in the guest,
    /// and what that inherits from the host's mount.
    pub fn for_guest(
        &self,
        place: &Place,
        mut export: impl FnMut(&str, Bind) -> Result<(PathBuf, Restrictions)>,
    ) -> Result<(Value, BTreeMap<String, String>)> {
        let mut json = self.json.clone();
        // Debian 12's crun refuses containerd 2's 1.2, which only adds to 1.0.
        json["ociVersion"] = json!("1.0.2");
        json["root"]["path"] = json!(place.root);
        self.process_defaults().apply(&mut json["process"]);
        // The other hooks are programs of the host's, which the shim runs.
        if let Some(Value::Object(hooks)) = json.get_mut("hooks") {
            hooks.retain(|stage, _| stage == "startContainer");
        }
        let mut mounted_devices = Vec::new();
        if let Some(mounts) = json["mounts"].as_array_mut() {
            mounts.retain(|mount| {
                let device = self.mounted_device(mount);
                mounted_devices.extend(device.clone());
                device.is_none()
            });
        }
        for mount in json["mounts"].as_array_mut().into_iter().flatten() {
            if let Some(bind) = self.bind(mount) {
                let what =
                    format!("cannot mount {} at {}", bind.source.display(), mount["destination"]);
                // A pod's shared memory must be memory, and the guest has one of its own.
                let is_pods_memory =
                    self.sandbox_id().is_some_and(|id| bind.source.ends_with(format!("{id}/shm")));
                if is_pods_memory {
                    mount["source"] = json!("/dev/shm");
                    continue;
                }
                let destination = mount["destination"].as_str().unwrap_or_default();
                let (source, inherited) = export(destination, bind).context(what.clone())?;
                // The runtime sets a mount's flags anew. Of two options, it heeds the later.
                let mut options: Vec<_> = inherited.options().collect();
                options.extend(mount_options(mount));
                // crun takes this for an option of the file system's, which a bind mount ignores.
                ensure!(
                    !options.iter().any(|option| option.ends_with("nosymfollow")),
                    "{what}: nosymfollow cannot be applied in a VM"
                );
                mount["options"] = json!(options);
                mount["source"] = json!(source);
            }
        }
        let linux = &mut json["linux"];
        if let Value::Object(settings) = linux {
            settings.remove("mountLabel");
        }
        linux["cgroupsPath"] = json!(place.cgroup);
        self.devices_in_guest(linux, &place.nodes, mounted_devices);
        // The guest's own network stands for the namespace that the host has for the container.
        let is_own = |it: &&Value| it["type"] != "network";
        let namespaces =
            self.list("namespaces").filter(is_own).map(|it| namespace_in_guest(it, place));
        linux["namespaces"] = namespaces.collect::<Result<_>>()?;
        if let Some(resources) = linux.get_mut("resources") {
            resources_in_guest(resources);
        }

        let mut network_settings = BTreeMap::new();
        if let Some(Value::Object(settings)) = linux.get_mut("sysctl") {
            for (key, value) in &*settings {
                if key.starts_with("net.")
                    && let Some(value) = value.as_str()
                {
                    network_settings.insert(key.clone(), value.into());
                }
            }
            settings.retain(|key, _| !network_settings.contains_key(key));
        }
        Ok((json, network_settings))
    }

    /// A device elsewhere than in `/dev` would be made in the container's root on the host.
    fn mounted_device(&self, mount: &Value) -> Option<Value> {
        let destination = mount["destination"].as_str().filter(|it| it.starts_with("/dev/"))?;
        devices::in_place_of_mount(&self.bind(mount)?.source, destination)
    }

    fn bind(&self, mount: &Value) -> Option<Bind> {
        let options = || mount_options(mount);
        let is_recursive = options().any(|option| option == "rbind");
        let is_bind =
            mount["type"] == "bind" || is_recursive || options().any(|option| option == "bind");
        if !is_bind {
            return None;
        }
        let is_read_only =
            matches!(options().rfind(|it| ["ro", "rro", "rw"].contains(it)), Some("ro" | "rro"));
        let source = self.bundle.join(mount["source"].as_str()?);
        let is_read_only_below = is_read_only && options().any(|option| option == "rro");
        Some(Bind { source, is_recursive, is_read_only, is_read_only_below })
    }
}

/// The host's processors and memory nodes are not the guest's.
pub fn resources_in_guest(resources: &mut Value) {
    if let Some(Value::Object(cpu)) = resources.get_mut("cpu") {
        cpu.retain(|key, _| key != "cpus" && key != "mems");
    }
}

/// A container may join the namespaces of another in its pod, which it names by that one's PID.
fn namespace_in_guest(namespace: &Value, place: &Place) -> Result<Value> {
    let kind = namespace["type"].as_str().unwrap_or_default();
    let Some(path) = path_of(namespace) else { return Ok(namespace.clone()) };
    let file = |pid: &dyn Display| format!("/proc/{pid}/ns/{kind}");
    match place.guest_pids.iter().find(|(host_pid, _)| path == file(host_pid)) {
        Some((_, pid)) if ["ipc", "uts", "pid", "user"].contains(&kind) => {
            Ok(json!({ "type": kind, "path": file(pid) }))
        }
        _ if place.guest_pids.is_empty() => {
            bail!("linux.namespaces: a VM cannot join the {kind} namespace {path}")
        }
        _ => bail!("linux.namespaces: the {kind} namespace {path} is not its sandbox's"),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::spec::CRI;
    use crate::spec::tests::spec;

    #[test]
    fn the_guests_own_devices_stand_for_mounted_ones_and_reach_a_privileged_container() {
        let devices = |masked: &[&str]| {
            let spec = spec(|it| {
                it["process"]["capabilities"]["bounding"] = json!(["CAP_SYS_ADMIN"]);
                it["linux"]["maskedPaths"] = json!(masked);
                it["mounts"] =
                    json!([{ "destination": "/dev/sink", "type": "bind", "source": "/dev/null" }]);
            });
            let place = Place {
                root: "/root".into(),
                cgroup: "/1".into(),
                guest_pids: BTreeMap::new(),
                nodes: Vec::new(),
            };
            let (guest, _) = spec.for_guest(&place, |_, _| bail!("it is exported")).unwrap();
            assert_eq!(guest["mounts"], json!([]));
            let devices = guest["linux"]["devices"].as_array().unwrap();
            json!(devices.iter().map(|it| [&it["path"], &it["minor"]]).collect::<Vec<_>>())
        };
        assert_eq!(devices(&["/proc/kcore"]), json!([["/dev/sink", 3]]));
        let all = json!([["/dev/sink", 3], ["/dev/net/tun", 200], ["/dev/fuse", 229]]);
        assert_eq!(devices(&[]), all);
    }

    #[test]
    fn a_pods_container_joins_its_sandbox_and_keeps_what_is_unknown_here() {
        let spec = spec(|it| {
            it["annotations"][format!("{CRI}sandbox-id")] = "pod".into();
            it["linux"]["namespaces"] = json!([
                { "type": "network", "path": "/proc/900/ns/net" },
                { "type": "ipc", "path": "/proc/900/ns/ipc" },
                { "type": "pid", "path": "/proc/901/ns/pid" },
                { "type": "mount" },
            ]);
            it["linux"]["sysctl"] = json!({ "net.core.somaxconn": "9", "kernel.shmmax": "1" });
            it["linux"]["future"] = true.into();
            it["mounts"] = json!([
                { "destination": "/a", "source": "data", "options": ["rbind", "rw", "ro"] },
                { "destination": "/dev/shm", "type": "bind", "source": "/run/sandboxes/pod/shm" },
                { "destination": "/tmp", "type": "tmpfs", "source": "tmpfs" },
            ]);
        });
        let place = Place {
            root: "/1/root".into(),
            cgroup: "/1".into(),
            guest_pids: [(900, 7), (901, 8)].into(),
            nodes: Vec::new(),
        };
        let export = |_: &str, bind: Bind| {
            assert!(
                bind.source == Path::new("/bundle/data") && bind.is_recursive && bind.is_read_only
            );
            let mut inherited = Restrictions::default();
            inherited.add_option("noexec");
            Ok(("/volume".into(), inherited))
        };
        let (guest, network) = spec.for_guest(&place, export).unwrap();
        let namespaces = json!([{ "type": "ipc", "path": "/proc/7/ns/ipc" }, { "type": "pid", "path": "/proc/8/ns/pid" }, { "type": "mount" }]);
        assert_eq!(
            (&guest["linux"]["namespaces"], &guest["linux"]["future"]),
            (&namespaces, &json!(true))
        );
        assert_eq!(guest["linux"]["sysctl"], json!({ "kernel.shmmax": "1" }));
        assert_eq!(network, [("net.core.somaxconn".into(), "9".into())].into());
        let sources = [0, 1, 2].map(|index| guest["mounts"][index]["source"].clone());
        assert_eq!(sources, ["/volume", "/dev/shm", "tmpfs"]);
        assert_eq!(guest["mounts"][0]["options"], json!(["noexec", "rbind", "rw", "ro"]));
    }
}
