//! How a qcow2 overlay records its base, and the check that it lies on that base.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use super::layer::{Kind, Layer};
use super::qcow2::Qcow2;
use crate::virtio::block::image::Image;

/// Creates an empty overlay at `path` for `base`, which was opened as `base_path`. The file appears
/// whole or not at all, and one that appears meanwhile is left alone.
pub fn create_overlay(path: &Path, base: &Layer, base_path: &Path) -> io::Result<()> {
    let directory = directory_of(path).canonicalize()?;
    let name = recorded_name(base_path, &directory)?;
    let draft = tempfile::Builder::new().prefix(".overlay-").tempfile_in(&directory)?;
    let image = Image::empty(draft.as_file().try_clone()?);
    Qcow2::create(image, base.capacity(), name, base.format().name())?;
    match draft.persist_noclobber(path) {
        Err(refused) if refused.error.kind() != io::ErrorKind::AlreadyExists => Err(refused.error),
        _ => File::open(directory)?.sync_all(),
    }
}

/// A base beside its overlay goes by its file name, so that the two can be moved together.
fn recorded_name(base_path: &Path, directory: &Path) -> io::Result<String> {
    let file_name = base_path.file_name().unwrap_or_default();
    let base_directory = directory_of(base_path).canonicalize()?;
    // QEMU takes what precedes a colon for a protocol, unless it has a slash.
    let name = if base_directory == directory && !file_name.as_encoded_bytes().contains(&b':') {
        file_name.into()
    } else {
        base_directory.join(file_name).into_os_string()
    };
    name.into_string().map_err(|_| io::Error::other("the path of its base is not UTF-8"))
}

fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

impl Layer {
    /// Checks that this layer, which was opened as `path`, was made for `base`. The file that it names
    /// is only compared with `base`, and never opened.
    pub fn check_base(&self, path: &Path, base: Option<&Self>) -> Result<(), String> {
        let backing = if let Kind::Qcow2(qcow2) = &self.kind { qcow2.backing() } else { None };
        let (backing, base) = match (backing, base) {
            (None, None) => return Ok(()),
            (None, Some(_)) => return Err("has no backing file, and so is no overlay".into()),
            (Some(backing), None) => {
                return Err(format!(
                    "has the backing file {:?}, which is opened only if you name it: \
                     write BASE,overlay={}",
                    backing.name,
                    path.display()
                ));
            }
            (Some(backing), Some(base)) => (backing, base),
        };
        let recorded = fs::metadata(directory_of(path).join(&backing.name));
        let given = base.image.file().metadata().map_err(|error| error.to_string())?;
        if !recorded.is_ok_and(|recorded| is_same_image(&recorded, &given)) {
            return Err(format!(
                "was made for another base, {:?}; if that has only moved, say so with \
                 `qemu-img rebase -u`",
                backing.name
            ));
        }
        match backing.format {
            Some(format) if format != base.format().name() => Err(format!(
                "was made for a base in the format {format:?}, and this one is read as {}",
                base.format().name()
            )),
            _ => Ok(()),
        }
    }
}

fn is_same_image(first: &Metadata, second: &Metadata) -> bool {
    if first.file_type().is_block_device() && second.file_type().is_block_device() {
        return first.rdev() == second.rdev();
    }
    (first.dev(), first.ino()) == (second.dev(), second.ino())
}
