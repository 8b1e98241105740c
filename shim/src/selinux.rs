//! Confines a VM's process and its file server with the SELinux label of their container.
//!
//! The names of the types are those of container-selinux.

use std::path::Path;
use std::{fs, io};

use rustix::fs::{XattrFlags, setxattr};

/// The type that the policy has for a container that is a VM.
const VM_TYPE: &str = "container_kvm_t";

/// These only protect the host from a container, so they serve as well on the VM's process.
const DEFAULT_TYPES: [&str; 4] = ["container_t", "container_init_t", "svirt_lxc_net_t", VM_TYPE];

/// The type of a privileged container.
const UNCONFINED_TYPE: &str = "spc_t";

/// What every container may read, and none change.
const READ_ONLY_FILE: &str = "system_u:object_r:container_ro_file_t:s0";

/// A label is `user:role:type:level`, and its level may have further colons.
fn type_of(label: &str) -> &str {
    label.split(':').nth(2).unwrap_or_default()
}

/// Whether the label means the same on the VM's process as on the container's own.
pub fn is_default(label: &str) -> bool {
    DEFAULT_TYPES.contains(&type_of(label)) || type_of(label) == UNCONFINED_TYPE
}

/// Gives the programs that this thread starts the level of `label`, and the policy's type for VMs
/// if it has one.
pub fn label_children(label: &str) -> io::Result<()> {
    let set = |label: &str| fs::write("/proc/thread-self/attr/exec", label);
    let own_type = type_of(label);
    if own_type != UNCONFINED_TYPE
        && set(&label.replacen(&format!(":{own_type}"), &format!(":{VM_TYPE}"), 1)).is_ok()
    {
        return Ok(());
    }
    set(label)
}

/// Lets every container read what is made in `dir` from now on.
pub fn share_read_only(dir: &Path) -> io::Result<()> {
    Ok(setxattr(dir, "security.selinux", READ_ONLY_FILE.as_bytes(), XattrFlags::empty())?)
}
