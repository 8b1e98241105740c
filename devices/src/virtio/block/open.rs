//! Opens, locks and measures an image.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::format::{ForeignFormat, sniff_foreign_format};
use super::geometry::{Geometry, direct_alignment};
use super::{Image, SECTOR_SIZE};

const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

const DEFAULT_BLOCK: u32 = 512;

/// How to open an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenOptions {
    /// Refuse the guest's writes, and share the image with other readers.
    pub read_only: bool,
    /// Bypass the host's page cache.
    pub direct: bool,
    /// The user vouches that the image is raw, whatever it starts with.
    pub known_raw: bool,
    /// Take a file without a whole sector as a placeholder for a later image.
    #[serde(default)]
    pub may_be_empty: bool,
}

/// Why a file cannot be a disk.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The host refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file can be read, but not written.
    #[error("cannot be opened for writing: {0}; add `,ro` to use it read-only")]
    NotWritable(io::Error),
    /// The path is neither a file nor a block device.
    #[error("is {0}, not an image file or a block device")]
    WrongKind(&'static str),
    /// The file holds no whole sector.
    #[error("is empty: its {0} bytes are less than one sector")]
    Empty(u64),
    /// The image is not raw.
    #[error(
        "is {}, which is not read; convert it with `{command}`, or add `,format=raw` \
         if it really is raw", format.description()
    )]
    Foreign {
        /// What the file seems to be.
        format: ForeignFormat,
        /// The command that converts it.
        command: String,
    },
    /// The image is qcow2, and was taken for raw.
    #[error(
        "is a qcow2 image; give a disk `,format=qcow2`, convert it with `{command}`, or add \
         `,format=raw` if it really is raw"
    )]
    Qcow2 {
        /// The command that converts it.
        command: String,
    },
    /// Somebody else has the image, and one of the two would write.
    #[error(
        "is in use by another VM, disk or mount; it can be shared only if all use `,ro` or `,ephemeral`"
    )]
    InUse,
    /// The image's file system has no `O_DIRECT`.
    #[error("is on a file system without direct I/O; drop `,direct`")]
    NoDirectIo,
}

impl Image {
    /// Opens the file or block device at `path`, and locks it until the image is dropped.
    pub fn open(path: &Path, options: OpenOptions) -> Result<Self, OpenError> {
        Self::lock_and_measure(open_image_file(path, options.read_only)?, path, options)
    }

    /// Takes a raw image with this one's options. It may be the same file with another size, and
    /// `open` is called only if it is not.
    pub(super) fn open_successor(
        &self,
        path: &Path,
        open: impl FnOnce() -> io::Result<File>,
    ) -> Result<Self, OpenError> {
        let options = OpenOptions {
            read_only: self.is_read_only(),
            direct: self.geometry().direct.is_some(),
            known_raw: true,
            may_be_empty: true,
        };
        let [old, new] = [self.file().metadata()?, path.metadata()?].map(|it| (it.dev(), it.ino()));
        let file = if old == new { self.file().try_clone()? } else { open()? };
        Self::lock_and_measure(file, path, options)
    }

    /// Lets go of the lock, or takes it again. Nothing may use the image in between.
    pub fn set_locked(&self, is_locked: bool) -> Result<(), OpenError> {
        if is_locked {
            lock_with_retries(self.file(), self.is_read_only())
        } else {
            lock(self.file(), libc::F_UNLCK)
        }
    }

    /// Makes an image of a file that is open as `options` say. Errors call it `path`.
    pub fn lock_and_measure(
        file: File,
        path: &Path,
        options: OpenOptions,
    ) -> Result<Self, OpenError> {
        check_kind(&file.metadata()?)?;
        lock_with_retries(&file, options.read_only)?;
        if !options.known_raw {
            refuse_foreign_format(&file, path)?;
        }
        Self::measure(file, options)
    }

    /// Makes an image of a file that needs no lock, because it has no name or never changes.
    pub fn measure(mut file: File, options: OpenOptions) -> Result<Self, OpenError> {
        let is_device = check_kind(&file.metadata()?)?;
        let size = file.seek(SeekFrom::End(0))?;
        if size < SECTOR_SIZE && !options.may_be_empty {
            return Err(OpenError::Empty(size));
        }

        let flags = if options.direct { OFlags::DIRECT } else { OFlags::empty() };
        rustix::fs::fcntl_setfl(&file, flags).map_err(|_| OpenError::NoDirectIo)?;
        let (logical_block, physical_block) = if is_device {
            let logical = rustix::fs::ioctl_blksszget(&file).map_err(io::Error::from)?;
            (logical, rustix::fs::ioctl_blkpbszget(&file).map_err(io::Error::from)?)
        } else {
            (DEFAULT_BLOCK, DEFAULT_BLOCK)
        };
        let direct = if options.direct {
            Some(direct_alignment(&file, logical_block, is_device))
        } else {
            None
        };
        let geometry = Geometry {
            size,
            capacity: size - size % SECTOR_SIZE,
            logical_block,
            physical_block: physical_block
                .max(direct.map_or(logical_block, |direct| direct.offset)),
            is_device,
            grows: false,
            direct,
        };
        Ok(Self::new(file, geometry, options.read_only))
    }
}

/// Opens the file or block device at `path`, for [`Image::lock_and_measure`].
pub fn open_image_file(path: &Path, read_only: bool) -> Result<File, OpenError> {
    // The kind is checked before opening too, because opening a terminal or a tape has effects.
    let is_device = check_kind(&path.metadata()?)?;
    // On a block device O_EXCL refuses one that is mounted.
    let exclusive = if is_device && !read_only { libc::O_EXCL } else { 0 };
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY | exclusive;
    let opened = File::options().read(true).write(!read_only).custom_flags(flags).open(path);
    opened.map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY) => OpenError::InUse,
        _ if !read_only && File::open(path).is_ok() => OpenError::NotWritable(error),
        _ => OpenError::Io(error),
    })
}

/// Returns whether the file is a block device.
fn check_kind(metadata: &std::fs::Metadata) -> Result<bool, OpenError> {
    let kind = metadata.file_type();
    Err(OpenError::WrongKind(match () {
        () if kind.is_file() || kind.is_block_device() => return Ok(kind.is_block_device()),
        () if kind.is_dir() => "a directory",
        () if kind.is_fifo() => "a FIFO",
        () if kind.is_socket() => "a socket",
        () => "a character device",
    }))
}

/// The io_uring of a VM that was killed has its image for a moment longer.
fn lock_with_retries(file: &File, read_only: bool) -> Result<(), OpenError> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let kind = if read_only { libc::F_RDLCK } else { libc::F_WRLCK };
    loop {
        match lock(file, kind) {
            Err(OpenError::InUse) if Instant::now() < deadline => thread::sleep(LOCK_TIMEOUT / 50),
            outcome => return outcome,
        }
    }
}

/// Takes an open file description lock, the kind that QEMU and Cloud Hypervisor take and see.
/// Such a lock also keeps apart two VMs in one process.
fn lock(file: &File, kind: libc::c_int) -> Result<(), OpenError> {
    #[expect(clippy::cast_possible_truncation, reason = "the constants are from 0 to 2")]
    let whole_file = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: F_OFD_SETLK reads one `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const whole_file) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    Err(match error.raw_os_error() {
        Some(libc::EAGAIN | libc::EACCES) => OpenError::InUse,
        _ => OpenError::Io(error),
    })
}

fn refuse_foreign_format(file: &File, path: &Path) -> Result<(), OpenError> {
    let mut start = [0; 128];
    let len = file.read_at(&mut start, 0)?;
    sniff_foreign_format(&start[..len]).map_or(Ok(()), |format| {
        let command = format.conversion(&path.to_string_lossy(), "raw.img");
        Err(match format {
            ForeignFormat::Container("qcow2") => OpenError::Qcow2 { command },
            _ => OpenError::Foreign { format, command },
        })
    })
}
