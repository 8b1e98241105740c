//! Lists a container's processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::protocol::ProcessEntry;

/// As much as `ps` shows in any terminal.
const MAX_COMMAND_CHARS: usize = 512;

/// The members of `cgroup` and of those below it. One that ends meanwhile is left out.
pub fn list(cgroup: &Path) -> Vec<ProcessEntry> {
    let mut processes = Vec::new();
    let mut cgroups = vec![cgroup.to_owned()];
    while let Some(cgroup) = cgroups.pop() {
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        processes.extend(members.lines().filter_map(describe));
        let entries = cgroup.read_dir().into_iter().flatten().flatten();
        cgroups.extend(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
    }
    processes
}

fn describe(pid: &str) -> Option<ProcessEntry> {
    let dir = Path::new("/proc").join(pid);
    let words = String::from_utf8_lossy(&fs::read(dir.join("cmdline")).ok()?).replace('\0', " ");
    let command = format!("{:.MAX_COMMAND_CHARS$}", words.trim_end());
    Some(ProcessEntry { pid: pid.parse().ok()?, uid: dir.metadata().ok()?.uid(), command })
}
