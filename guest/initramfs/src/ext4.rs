//! The ext4 images that Turnstile gives a guest. `mke2fs` makes each once, for the cache.
//!
//! Nearly every kernel has ext4 built in, so mounting one costs the guest no module.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, io};

use crate::{Modules, cache_dir};

const BLOCK: u64 = 4096;
const DRAFT: &str = "draft-";

/// The most that a guest can write to a container image's root. Only what it does write takes space.
const LAYER_BYTES: u64 = 64 << 30;

/// A snapshot names an image by its size, its time and its first block. With these two fixed, one that
/// is made anew will do as well.
const UUID: &str = "7475726e-7374-496c-a500-000000000001";
const TIME: u64 = 1_000_000_000;

/// An empty file system, on which a guest's ephemeral disk keeps the changes to a container image.
pub fn empty_layer() -> io::Result<PathBuf> {
    // With a flexible group as large as the disk, the bitmaps of all other groups stay unwritten.
    cached("layer-1.ext4", |file| format(file, LAYER_BYTES, &["-G", "512", "-i", "8192"]))
}

/// A file system that holds all of `modules`. It replaces those of the directory's earlier contents.
pub fn modules_image(modules: &Modules) -> io::Result<PathBuf> {
    let index = modules.dir().join("modules.dep").metadata()?;
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let prefix = format!("modules-{:016x}-", hasher.hash_one(modules.dir()));
    let version = hasher.hash_one((index.len(), index.mtime(), index.mtime_nsec()));
    let name = format!("{prefix}{version:016x}.ext4");
    cached(&name, |file| {
        remove_outdated(file.parent().unwrap_or(file), &prefix, &name)?;
        let (files, bytes) = measure(modules.dir())?;
        let size = (bytes + bytes / 8 + (4 << 20)).next_multiple_of(BLOCK);
        let dir = modules.dir().to_str().ok_or(io::ErrorKind::InvalidFilename)?;
        format(file, size, &["-N", &(files + 64).to_string(), "-d", dir])
    })
}

/// Removes the images whose names start with `prefix`, but for `current`, and the drafts of killed runs.
fn remove_outdated(dir: &Path, prefix: &str, current: &str) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let age =
            entry.metadata().and_then(|it| it.created()).ok().and_then(|it| it.elapsed().ok());
        let is_abandoned = name.starts_with(DRAFT) && age > Some(Duration::from_secs(3600));
        if is_abandoned || (name.starts_with(prefix) && name != current) {
            // Another run may have been quicker.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// The number of entries below `dir`, and the bytes that they take with their inodes.
fn measure(dir: &Path) -> io::Result<(u64, u64)> {
    let mut files = 0;
    let mut bytes = 0;
    let mut directories = vec![dir.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            files += 1;
            bytes += metadata.len().next_multiple_of(BLOCK) + BLOCK;
            if metadata.is_dir() {
                directories.push(entry.path());
            }
        }
    }
    Ok((files, bytes))
}

fn cached(name: &str, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<PathBuf> {
    let cache =
        cache_dir().ok_or_else(|| io::Error::other("there is no cache; set TURNSTILE_CACHE"))?;
    let dir = cache.join("disks");
    let path = dir.join(name);
    if path.exists() {
        return Ok(path);
    }
    log::debug!("making {}", path.display());
    let draft = fs::create_dir_all(&dir)
        .and_then(|()| tempfile::NamedTempFile::with_prefix_in(DRAFT, &dir))
        .map_err(|error| io::Error::other(format!("{}: {error}", dir.display())))?;
    make(draft.path())?;
    draft.as_file().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(TIME))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(&path) {
        // Another run has been quicker, and may be using its file.
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(path),
    }
}

fn format(file: &Path, bytes: u64, options: &[&str]) -> io::Result<()> {
    File::options().write(true).open(file)?.set_len(bytes)?;
    let mut search_path = env::var_os("PATH").unwrap_or_default();
    // Debian leaves these off an ordinary user's PATH.
    search_path.push(":/usr/sbin:/sbin");
    // The features are listed, since a newer `mke2fs` would add some that the guest's kernel may lack.
    let features = "none,sparse_super2,large_file,huge_file,filetype,dir_index,dir_nlink,ext_attr,\
                    extent,extra_isize,flex_bg,uninit_bg";
    let extended =
        format!("lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0,hash_seed={UUID}");
    let output = Command::new("mke2fs")
        .env("PATH", search_path)
        .env("E2FSPROGS_FAKE_TIME", TIME.to_string())
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0", "-U", UUID])
        .args(["-O", features, "-E", &extended])
        .args(options)
        .arg(file)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| io::Error::other(format!("cannot run mke2fs, of e2fsprogs: {error}")))?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("mke2fs: {}", String::from_utf8_lossy(&output.stderr).trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_modules_replace_only_the_earlier_images_of_their_directory() {
        let dir = tempfile::tempdir().unwrap();
        let names = ["modules-a-1", "modules-a-2", "modules-b-1", "draft-new"];
        let paths = names.map(|name| dir.path().join(name));
        for path in &paths {
            File::create(path).unwrap();
        }
        remove_outdated(dir.path(), "modules-a-", "modules-a-2").unwrap();
        assert_eq!(paths.map(|path| path.exists()), [false, true, true, true]);
    }
}
