//! Recognises an `emptyDir` in memory, which the guest makes anew in its own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};

use crate::guest::protocol::MemoryVolume;

/// Where the kubelet keeps a pod's volumes of this kind.
const PLUGIN_DIRECTORY: &str = "kubernetes.io~empty-dir";

/// The volume, if `source` is one or the mount of a `subPath` of one.
pub fn find(source: &Path) -> Result<Option<MemoryVolume>> {
    let usage = statfs(source)?;
    if usage.f_type != libc::TMPFS_MAGIC {
        return Ok(None);
    }
    let mount = statx(CWD, source, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
    let table = fs::read("/proc/self/mountinfo")?;
    let table = String::from_utf8_lossy(&table);
    let Some((top, sub_path)) = locate(&table, mount) else { return Ok(None) };
    let top = fs::metadata(top)?;
    let bytes = usage.f_blocks.saturating_mul(usage.f_bsize.unsigned_abs());
    let options =
        format!("size={bytes},mode={:o},uid={},gid={}", top.mode() & 0o7777, top.uid(), top.gid());
    Ok(Some(MemoryVolume { id: top.dev(), options, sub_path: sub_path.into() }))
}

/// Where the volume is whose file system `mount` shows, and the part that it shows. A line of the table
/// has a mount's ID, its parent's, its device, its root and its mount point (proc_pid_mountinfo(5)).
fn locate(table: &str, mount: u64) -> Option<(String, String)> {
    let mounts =
        || table.lines().map(|line| line.split(' ').collect::<Vec<_>>()).filter(|it| it.len() > 4);
    let own = mounts().find(|fields| fields[0] == mount.to_string())?;
    let is_volume =
        |place: &str| Path::new(place).parent().is_some_and(|it| it.ends_with(PLUGIN_DIRECTORY));
    let whole = mounts().find(|it| it[2] == own[2] && it[3] == "/" && is_volume(it[4]))?;
    let unescape = |field: &str| field.replace("\\040", " ");
    Some((unescape(whole[4]), unescape(own[3].trim_start_matches('/'))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sub_path_leads_to_its_volume_and_another_tmpfs_to_none() {
        let table = "7 1 0:40 / /k/kubernetes.io~empty-dir/cache rw\n\
                     8 1 0:40 /a\\040b/c /k/volume-subpaths/0 rw\n\
                     9 1 0:41 / /k/kubernetes.io~secret/key rw";
        let volume = || "/k/kubernetes.io~empty-dir/cache".to_owned();
        assert_eq!(locate(table, 7), Some((volume(), String::new())));
        assert_eq!(locate(table, 8), Some((volume(), "a b/c".into())));
        assert_eq!(locate(table, 9), None);
    }
}
