//! The settings of one process: what a guest cannot apply, and what it must be told.

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::{Spec, is_set};
use crate::selinux;

pub const CRI_APPARMOR_PROFILE: &str = "cri-containerd.apparmor.d";

/// These only protect the host from a container, so they serve as well on the VM's process.
const DEFAULT_APPARMOR_PROFILES: [&str; 3] =
    ["docker-default", "nerdctl-default", CRI_APPARMOR_PROFILE];

/// A guest's `fs.nr_open`.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// What each process of a container gets unless it has a setting of its own.
#[derive(Clone, Copy)]
pub struct ProcessDefaults {
    pub oom_score_adj: i64,
}

impl Spec {
    /// The default profile that the container asks for, if any.
    pub fn apparmor_profile(&self) -> Option<&str> {
        let profile = self.json["process"]["apparmorProfile"].as_str();
        profile.filter(|profile| DEFAULT_APPARMOR_PROFILES.contains(profile))
    }

    pub fn selinux_label(&self) -> Option<&str> {
        self.json["process"]["selinuxLabel"].as_str().filter(|label| selinux::is_default(label))
    }

    /// The label for the files that are made for the container.
    pub fn mount_label(&self) -> Option<&str> {
        self.json["linux"]["mountLabel"].as_str().filter(|label| !label.is_empty())
    }

    pub fn process_defaults(&self) -> ProcessDefaults {
        let adjustment = self.json["process"]["oomScoreAdj"].as_i64().unwrap_or(0);
        ProcessDefaults { oom_score_adj: adjustment }
    }
}

impl ProcessDefaults {
    /// Makes an OCI process the guest's version of it.
    pub fn apply(self, process: &mut Value) {
        let Value::Object(fields) = process else { return };
        fields.remove("apparmorProfile");
        fields.remove("selinuxLabel");
        fields.entry("oomScoreAdj").or_insert(self.oom_score_adj.into());
        let mut limits = process["rlimits"].as_array().cloned().unwrap_or_default();
        // Under runc, the process would inherit containerd's limit.
        if !limits.iter().any(|limit| limit["type"] == "RLIMIT_NOFILE") {
            let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS);
            limits.push(json!({ "type": "RLIMIT_NOFILE", "soft": most, "hard": most }));
        }
        process["rlimits"] = limits.into();
    }
}

pub fn check_process(process: &Value) -> Result<()> {
    let is_confining = |label: &Value| is_set(label) && label != "unconfined";
    let profile = &process["apparmorProfile"];
    ensure!(
        !is_confining(profile) || DEFAULT_APPARMOR_PROFILES.iter().any(|name| profile == name),
        "process.apparmorProfile {profile} cannot be applied in a VM; only a default profile can"
    );
    let label = &process["selinuxLabel"];
    ensure!(
        !is_confining(label) || label.as_str().is_some_and(selinux::is_default),
        "process.selinuxLabel {label} cannot be applied in a VM; only a default type can"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_keeps_its_own_limit_and_score_and_gets_those_that_it_lacks() {
        let defaults = ProcessDefaults { oom_score_adj: 7 };
        let limits = json!([{ "type": "RLIMIT_NOFILE", "soft": 1, "hard": 2 }]);
        let own = json!({ "oomScoreAdj": 9, "rlimits": limits });
        let mut process = own.clone();
        defaults.apply(&mut process);
        assert_eq!(process, own);

        let mut process = json!({ "apparmorProfile": "docker-default" });
        defaults.apply(&mut process);
        assert_eq!(process["rlimits"][0]["type"], "RLIMIT_NOFILE");
        assert_eq!((&process["oomScoreAdj"], process.get("apparmorProfile")), (&json!(7), None));
    }
}
