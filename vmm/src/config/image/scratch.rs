//! The unnamed files that take ephemeral writes. The kernel frees one when its VM ends, however that is.

use std::env;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use turnstile_devices::virtio::block::{Image, OpenError, OpenOptions};

/// Makes a sparse file of `size` bytes, in the first directory that takes one and is not in memory.
/// The last resort is the directory of `image`, and after that a tmpfs, with a warning.
pub(crate) fn create(size: u64, image: &Path, warnings: &mut Vec<String>) -> io::Result<File> {
    let chosen = env::var_os("TMPDIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let beside_image = std::path::absolute(image)?.parent().map(Path::to_owned);
    let directories = [chosen, Some("/var/tmp".into()), Some("/tmp".into()), beside_image];
    let mut in_memory = None;
    let mut failures = Vec::new();
    for directory in directories.into_iter().flatten() {
        match create_in(&directory, size) {
            Ok(file) if is_in_memory(&file) => in_memory = in_memory.or(Some((file, directory))),
            Ok(file) => {
                log::debug!("writes to {} go to {}", image.display(), directory.display());
                return Ok(file);
            }
            Err(error) => failures.push(format!("{}: {error}", directory.display())),
        }
    }
    let Some((file, directory)) = in_memory else {
        let failures = failures.join("; ");
        return Err(io::Error::other(format!(
            "no directory takes a file for the guest's writes ({failures}); set TMPDIR"
        )));
    };
    warnings.push(format!(
        "writes to {} take the host's memory, since {} is a tmpfs; set TMPDIR to a directory on a disk",
        image.display(),
        directory.display()
    ));
    Ok(file)
}

/// The warning for a restored device whose writes went to `image` before the snapshot.
pub(crate) fn writes_are_not_kept(setting: &str, image: &Path) -> String {
    format!(
        "{setting} {}: a restored guest's writes do not reach this image, and end with the VM \
         unless it is saved again",
        image.display()
    )
}

/// Makes an image of a file from [`create`]. Its file system is not the user's choice, and so may
/// refuse `direct`.
pub(crate) fn as_image(file: File, direct: bool) -> Result<Image, OpenError> {
    if direct {
        match Image::measure(file.try_clone()?, OpenOptions { direct, ..OpenOptions::default() }) {
            Err(OpenError::NoDirectIo) => log::debug!("ephemeral writes go through the page cache"),
            outcome => return outcome,
        }
    }
    Image::measure(file, OpenOptions::default())
}

fn create_in(directory: &Path, size: u64) -> io::Result<File> {
    let file = tempfile::tempfile_in(directory)?;
    file.set_len(size)?;
    Ok(file)
}

fn is_in_memory(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|status| status.f_type == libc::TMPFS_MAGIC)
}
