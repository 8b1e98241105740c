//! Puts a VM's process where its container's would have been, so that the pod's limits hold for it.

use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};

const ROOT: &str = "/sys/fs/cgroup";

/// The hierarchies of cgroup v1 in which Kubernetes limits a pod.
const V1_HIERARCHIES: [&str; 3] = ["cpu", "memory", "pids"];

/// How long a VM's processes may take to end. containerd gives its `delete` command five seconds.
const VM_EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Dropping the cgroup waits for the processes in it to end, and removes it.
pub struct Cgroup(Vec<PathBuf>);

impl Cgroup {
    /// `path` is in cgroupfs's form or in systemd's.
    pub fn named(path: &str) -> Result<Self> {
        let path = expand(path);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_plain && path.parent().is_some(),
            "linux.cgroupsPath: {} is no place for a VM",
            path.display()
        );
        let root = Path::new(ROOT);
        let hierarchies =
            if root.join("cgroup.controllers").exists() { &[""][..] } else { &V1_HIERARCHIES };
        Ok(Self(hierarchies.iter().map(|hierarchy| root.join(hierarchy).join(&path)).collect()))
    }

    pub fn add_process(&self, pid: u32) -> Result<()> {
        for dir in &self.0 {
            fs::create_dir_all(dir)
                .and_then(|()| fs::write(dir.join("cgroup.procs"), pid.to_string()))
                .with_context(|| format!("cannot put the VM in {}", dir.display()))?;
        }
        Ok(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // Only the removal tells: `cgroup.procs` reads empty while the last threads still exit.
        let deadline = Instant::now() + VM_EXIT_TIMEOUT;
        for dir in &self.0 {
            repeat_while_busy(deadline, || fs::remove_dir(dir));
            if dir.exists() {
                log::warn!("cannot remove the cgroup {}", dir.display());
            }
        }
    }
}

fn repeat_while_busy(deadline: Instant, mut attempt: impl FnMut() -> io::Result<()>) {
    let is_busy = |error: io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    while attempt().is_err_and(is_busy) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
}

/// The path below a hierarchy. In `a-b.slice:prefix:name`, each dash of the slice is a level
/// (systemd.slice(5)).
fn expand(path: &str) -> PathBuf {
    let [slice, prefix, name] = path.split(':').collect::<Vec<_>>()[..] else {
        return path.trim_start_matches('/').into();
    };
    let slice = if slice.is_empty() { "system" } else { slice.trim_end_matches(".slice") };
    let mut path = PathBuf::new();
    if slice != "-" {
        for (end, _) in slice.match_indices('-') {
            path.push(format!("{}.slice", &slice[..end]));
        }
        path.push(format!("{slice}.slice"));
    }
    path.join(format!("{prefix}-{name}.scope"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_is_repeated_only_while_the_cgroup_is_busy_and_time_is_left() {
        let attempts = |timeout, errors: &[i32]| {
            let mut count = 0;
            repeat_while_busy(Instant::now() + timeout, || {
                count += 1;
                errors.get(count - 1).map_or(Ok(()), |&it| Err(io::Error::from_raw_os_error(it)))
            });
            count
        };
        let busy = rustix::io::Errno::BUSY.raw_os_error();
        let absent = rustix::io::Errno::NOENT.raw_os_error();
        assert_eq!(attempts(Duration::from_hours(1), &[busy, busy]), 3);
        assert_eq!(attempts(Duration::from_hours(1), &[absent]), 1);
        assert_eq!(attempts(Duration::ZERO, &[busy, busy]), 1);
    }

    #[test]
    fn both_forms_of_a_path_are_understood_and_none_leads_outside() {
        assert_eq!(expand("/default/id"), Path::new("default/id"));
        assert_eq!(
            expand("k8s-pod1.slice:cri:id"),
            Path::new("k8s.slice/k8s-pod1.slice/cri-id.scope")
        );
        assert_eq!(expand("-.slice:cri:id"), Path::new("cri-id.scope"));
        assert!(["/", "/a/../../etc"].iter().all(|path| Cgroup::named(path).is_err()));
    }
}
