//! A container's OCI configuration: what it asks of the host.
//!
//! The configuration is kept as JSON, and not in the types of `oci-spec`, so that a setting
//! unknown here still reaches the runtime.

mod demand;
mod devices;
mod process;
mod translate;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
pub use demand::Demand;
pub use devices::{BlockDevice, Node};
pub use process::{CRI_APPARMOR_PROFILE, ProcessDefaults, check_process};
use serde_json::Value;
pub use translate::{Bind, Place, resources_in_guest};

use crate::config::Limits;

const CRI: &str = "io.kubernetes.cri.";

/// What only the host could apply, and would not confine a process in a guest.
const HOST_ONLY: [&str; 4] = [
    "/hooks/createContainer",
    "/linux/intelRdt",
    "/linux/netDevices",
    "/linux/seccomp/listenerPath",
];

pub struct Spec {
    json: Value,
    bundle: PathBuf,
}

impl Spec {
    pub fn load(bundle: &Path) -> Result<Self> {
        let path = bundle.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(&path)?)?);
        let json = read().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            json["linux"].is_object() && json["root"].is_object(),
            "the bundle is not a Linux container"
        );
        Ok(Self { json, bundle: bundle.into() })
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        serde_json::from_value(self.json["annotations"].clone()).unwrap_or_default()
    }

    /// The ID of the pod's sandbox, which may be this container.
    pub fn sandbox_id(&self) -> Option<&str> {
        self.cri("sandbox-id")
    }

    pub fn pod_name(&self) -> Option<&str> {
        self.cri("sandbox-name")
    }

    pub fn pod_namespace(&self) -> Option<&str> {
        self.cri("sandbox-namespace")
    }

    pub fn bundle(&self) -> &Path {
        &self.bundle
    }

    pub fn hooks(&self) -> &Value {
        &self.json["hooks"]
    }

    pub fn has_hooks(&self) -> bool {
        is_set(self.hooks())
    }

    /// The pod's limits if the container is a sandbox, or else its own.
    pub fn limits(&self) -> Limits {
        let limit = |annotation, pointer: &str| {
            let number = match self.sandbox_id() {
                Some(_) => self.cri(annotation)?.parse().ok(),
                None => self.json["linux"]["resources"].pointer(pointer)?.as_u64(),
            };
            number.filter(|number| *number > 0)
        };
        let period = limit("sandbox-cpu-period", "/cpu/period").unwrap_or(100_000);
        Limits {
            cpus: limit("sandbox-cpu-quota", "/cpu/quota").map(|quota| quota.div_ceil(period)),
            // The kubelet asks for 1,024 shares for each processor that the pod requests.
            requested_cpus: self
                .cri("sandbox-cpu-shares")
                .and_then(|it| it.parse().ok())
                .map_or(0, |shares: u64| shares.div_ceil(1024)),
            memory_bytes: limit("sandbox-memory", "/memory/limit"),
        }
    }

    pub fn root(&self) -> PathBuf {
        self.bundle.join(self.json["root"]["path"].as_str().unwrap_or("rootfs"))
    }

    pub fn is_root_read_only(&self) -> bool {
        self.json["root"]["readonly"] == true
    }

    pub fn may_administer_network(&self) -> bool {
        self.has_capability("CAP_NET_ADMIN")
    }

    fn has_capability(&self, name: &str) -> bool {
        let bounding = self.json["process"]["capabilities"]["bounding"].as_array();
        bounding.is_some_and(|all| all.iter().any(|it| it == name))
    }

    pub fn cgroup(&self) -> Option<&str> {
        self.json["linux"]["cgroupsPath"].as_str().filter(|path| !path.is_empty())
    }

    /// The host's network namespace that the container is to join.
    pub fn network_namespace(&self) -> Option<&Path> {
        path_of(self.list("namespaces").find(|namespace| namespace["type"] == "network")?)
            .map(Path::new)
    }

    /// Refuses, by name, what cannot be had in a guest.
    pub fn check(&self) -> Result<()> {
        if let Some(pointer) = HOST_ONLY.iter().find(|it| self.json.pointer(it).is_some_and(is_set))
        {
            bail!("{} cannot be applied in a VM", pointer[1..].replace('/', "."));
        }
        check_process(&self.json["process"])?;
        for mount in self.json["mounts"].as_array().into_iter().flatten() {
            let destination = &mount["destination"];
            for option in mount_options(mount) {
                match option {
                    "shared" | "rshared" => {
                        bail!("mounts: {destination} cannot propagate out of a VM ({option})")
                    }
                    "slave" | "rslave" => {
                        bail!(
                            "mounts: {destination} cannot get the host's later mounts in a VM ({option})"
                        )
                    }
                    _ => {}
                }
            }
        }
        let has_network = self.list("namespaces").any(|namespace| namespace["type"] == "network");
        ensure!(has_network, "linux.namespaces: a VM cannot share the host's network");
        self.check_devices()
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.json["linux"][key].as_array().into_iter().flatten()
    }

    fn cri(&self, name: &str) -> Option<&str> {
        self.json["annotations"][format!("{CRI}{name}")].as_str()
    }
}

fn mount_options(mount: &Value) -> impl DoubleEndedIterator<Item = &str> {
    mount["options"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn path_of(entry: &Value) -> Option<&str> {
    entry["path"].as_str().filter(|path| !path.is_empty())
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(|field| field.is_object() || is_set(field)),
        _ => true,
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn spec(change: impl FnOnce(&mut Value)) -> Spec {
        let mut json =
            json!({ "root": {}, "hooks": {}, "linux": { "namespaces": [{ "type": "network" }] } });
        change(&mut json);
        Spec { json, bundle: "/bundle".into() }
    }

    #[test]
    fn what_a_guest_cannot_apply_is_refused_by_name() {
        spec(|_| {}).check().unwrap();
        spec(|it| it["process"]["apparmorProfile"] = "docker-default".into()).check().unwrap();
        type Change = fn(&mut Value);
        let changes: [(Change, &str); 7] = [
            (|it| it["mounts"] = json!([{ "destination": "/m", "options": ["rshared"] }]), "/m"),
            (|it| it["mounts"] = json!([{ "options": ["rbind", "rslave"] }]), "rslave"),
            (|it| it["process"]["apparmorProfile"] = "strict".into(), "process.apparmorProfile"),
            (|it| it["process"]["selinuxLabel"] = "u:r:strict_t:s0".into(), "strict_t"),
            (|it| it["hooks"]["createContainer"] = json!([{ "path": "/x" }]), "hooks"),
            (|it| it["linux"]["namespaces"] = json!([]), "host's network"),
            (
                |it| {
                    it["linux"]["devices"] =
                        json!([{ "path": "/dev/sda", "type": "b", "major": 1 }])
                },
                "/dev/sda",
            ),
        ];
        for (change, name) in changes {
            assert!(spec(change).check().unwrap_err().to_string().contains(name), "{name}");
        }
    }
}
