//! Gives a root without `/etc/hosts` one that names `localhost`, for as long as the guest runs.
//!
//! If the guest changes the file, it is the guest's own work, and stays.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Access, access};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use crate::mount_points::MountPoints;

pub const PATH: &str = "/etc/hosts";

const CONTENTS: &[u8] = b"# Turnstile provides this file because the root has none.\n\
                          127.0.0.1\tlocalhost\n\
                          ::1\tlocalhost ip6-localhost ip6-loopback\n";

/// How the file has been provided.
pub enum Hosts {
    /// The file is in the root, or in a mirror of `/etc`.
    Written,
    /// The file is in memory, mounted on an empty file.
    Mounted(File),
}

impl Hosts {
    /// Returns `None` if the root has its own file.
    pub fn provide(points: &mut MountPoints) -> Result<Option<Self>> {
        let provided = match fs::symlink_metadata(PATH) {
            Ok(metadata) if is_placeholder(&metadata) => mount_from_memory().map(Self::Mounted),
            // A power cut has left the last run's.
            Ok(metadata) if metadata.len() == CONTENTS.len() as u64 && is_unchanged() => {
                Ok(Self::Written)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                write(points).map(|()| Self::Written)
            }
            _ => return Ok(None),
        };
        provided.map(Some).context("cannot provide /etc/hosts, so `localhost` does not resolve")
    }

    /// Leaves the root without the file, or with the one that the guest has made of it.
    pub fn remove(self) -> Result<()> {
        match self {
            Self::Written if is_unchanged() => {
                // This fails where the file is in a mirror, which goes with the guest.
                let _ = fs::remove_file(PATH);
                Ok(())
            }
            Self::Written => Ok(()),
            Self::Mounted(file) => save_if_changed(file).context("cannot save /etc/hosts"),
        }
    }
}

/// A shared root's server makes up an empty file, and `docker export` leaves one.
fn is_placeholder(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.len() == 0
}

fn is_unchanged() -> bool {
    fs::read(PATH).is_ok_and(|contents| contents == CONTENTS)
}

fn create(path: &str, contents: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(contents)
}

fn write(points: &mut MountPoints) -> io::Result<()> {
    let etc = Path::new("/etc");
    points.provide(etc)?;
    match create(PATH, CONTENTS) {
        // Another VM on the same directory has been quicker.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        // Covering a writable /etc would make it read-only.
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            Err(error)
        }
        Err(_) => points.cover(etc).and_then(|()| create(PATH, CONTENTS)),
        Ok(()) => Ok(()),
    }
}

fn mount_from_memory() -> io::Result<File> {
    const SOURCE: &str = "/dev/hosts";
    create(SOURCE, CONTENTS)?;
    mount_bind(SOURCE, PATH)?;
    if access("/etc", Access::WRITE_OK).is_err() {
        mount_remount(PATH, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    let file = File::open(SOURCE)?;
    fs::remove_file(SOURCE)?;
    Ok(file)
}

/// A placeholder cannot be opened, but a file can be renamed onto it.
fn save_if_changed(mut file: File) -> io::Result<()> {
    const NEW: &str = "/etc/.hosts.new";
    let mut contents = Vec::new();
    file.read_to_end(&mut contents)?;
    if contents == CONTENTS {
        return Ok(());
    }
    // If this fails, so does the rename.
    let _ = unmount(PATH, UnmountFlags::DETACH);
    create(NEW, &contents)?;
    fs::rename(NEW, PATH)
}
