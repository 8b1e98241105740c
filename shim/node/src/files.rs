//! Files and programs of the node, with errors that name them.

use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A file's text, or `None` if it is missing.
pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces a file's contents durably and in one step. Its owner, its mode and a link to it stay.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    replace(&target, contents, target.metadata().ok(), true)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Copies the files that differ. A program that is running keeps its old file.
pub fn copy_tree(source: &Path, target: &Path) -> Result<()> {
    let copy = || {
        if copy_changed(source, target)? {
            rustix::fs::syncfs(fs::File::open(target)?)?;
        }
        io::Result::Ok(())
    };
    copy().with_context(|| format!("cannot copy the image's files to {}", target.display()))
}

/// Returns whether anything was copied.
fn copy_changed(source: &Path, target: &Path) -> io::Result<bool> {
    let metadata = source.metadata()?;
    if metadata.is_dir() {
        let mut has_copied = false;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            has_copied |= copy_changed(&source.join(&name), &target.join(&name))?;
        }
        return Ok(has_copied);
    }
    let contents = fs::read(source)?;
    if fs::read(target).is_ok_and(|present| present == contents) {
        return Ok(false);
    }
    replace(target, &contents, Some(metadata), false)?;
    Ok(true)
}

/// The new file gets the owner and the mode in `like`.
fn replace(path: &Path, contents: &[u8], like: Option<Metadata>, syncs: bool) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(directory)?;
    let mut new = NamedTempFile::new_in(directory)?;
    new.write_all(contents)?;
    if let Some(like) = &like {
        fchown(&new, Some(like.uid()), Some(like.gid()))?;
    }
    let mode = like.map_or(0o644, |like| like.mode());
    new.as_file().set_permissions(Permissions::from_mode(mode))?;
    if syncs {
        new.as_file().sync_all()?;
    }
    new.persist(path)?;
    Ok(())
}

/// What a program that must succeed prints.
pub fn output_of(program: &Path, arguments: &[&OsStr]) -> Result<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments).output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn writing_keeps_a_link_and_the_mode() {
        let dir = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| dir.path().join(name));
        write(&file, b"old").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        symlink(&file, &link).unwrap();
        write(&link, b"new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(read(&file).unwrap().unwrap(), "new");
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_copy_replaces_only_what_differs_and_removes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        for name in ["image/bin/same", "node/bin/same", "image/bin/new", "node/bin/new", "node/old"]
        {
            write(&path(name), if name.ends_with("same") { b"" } else { name.as_bytes() }).unwrap();
        }
        let inode = || path("node/bin/same").metadata().unwrap().ino();
        let before = inode();
        copy_tree(&path("image"), &path("node")).unwrap();
        assert_eq!(inode(), before);
        assert_eq!(read(&path("node/bin/new")).unwrap().unwrap(), "image/bin/new");
        assert!(path("node/old").exists());
    }
}
