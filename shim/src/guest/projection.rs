//! Keeps a copy of a ConfigMap or a Secret in the guest's memory, where its changes raise inotify
//! events. The steps are the kubelet's, since programs watch for exactly those.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use super::protocol::CURRENT_VERSION;

/// Makes `version`, a directory in `source`, the contents of `target`.
pub fn update(source: &Path, version: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    copy_owner_and_mode(source, target)?;
    copy_tree(&source.join(version), &target.join(version))?;
    let draft = target.join("..data_tmp");
    symlink(version, &draft)?;
    fs::rename(draft, target.join(CURRENT_VERSION))?;

    for entry in fs::read_dir(target.join(version))? {
        let name = entry?.file_name();
        if !target.join(&name).is_symlink() {
            symlink(Path::new(CURRENT_VERSION).join(&name), target.join(&name))?;
        }
    }
    for entry in fs::read_dir(target)? {
        let entry = entry?;
        let path = entry.path();
        // Any other name is the mount point of a volume inside this one.
        let is_version = entry.file_name().as_encoded_bytes().starts_with(b"..");
        if !path.exists() {
            fs::remove_file(path)?;
        } else if is_version && !path.is_symlink() && !path.ends_with(version) {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

fn copy_tree(source: &Path, target: &Path) -> io::Result<()> {
    if source.symlink_metadata()?.is_dir() {
        fs::create_dir_all(target)?;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            copy_tree(&source.join(&name), &target.join(&name))?;
        }
    } else if source.is_symlink() {
        return symlink(source.read_link()?, target);
    } else {
        fs::copy(source, target)?;
    }
    copy_owner_and_mode(source, target)
}

fn copy_owner_and_mode(source: &Path, target: &Path) -> io::Result<()> {
    let metadata = source.metadata()?;
    lchown(target, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(target, metadata.permissions())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_version_replaces_the_keys_of_the_old_one_and_leaves_mount_points() {
        let dir = tempfile::tempdir().unwrap();
        let [source, target] = ["source", "target"].map(|name| dir.path().join(name));
        for (version, key) in [("..1", "old"), ("..2", "new")] {
            fs::create_dir_all(source.join(version).join("sub")).unwrap();
            for name in [key, "sub/both"] {
                fs::write(source.join(version).join(name), version).unwrap();
            }
            update(&source, version.as_ref(), &target).unwrap();
            assert_eq!(fs::read_to_string(target.join("sub/both")).unwrap(), version);
            if key == "old" {
                fs::create_dir(target.join("mounted-dir")).unwrap();
                fs::write(target.join("mounted-file"), "").unwrap();
            }
        }
        let mut names: Vec<_> =
            target.read_dir().unwrap().map(|it| it.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, ["..2", "..data", "mounted-dir", "mounted-file", "new", "sub"]);
    }
}
