//! Reads kernels and initrds into the guest's memory. `arch` knows the kernels' formats.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, ReadVolatile};

/// Why a file cannot be booted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unbootable {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("is truncated: it has {size} bytes, and its headers describe {expected}")]
    Truncated { size: u64, expected: u64 },
    #[error("{0}")]
    Because(String),
}

/// An initial RAM disk.
pub(crate) trait Initrd {
    fn len(&self) -> u64;
    fn load(&self, address: GuestAddress, memory: &GuestMemoryMmap) -> io::Result<()>;
}

/// A part of a file, and its place in the guest's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) address: GuestAddress,
}

impl Segment {
    pub(crate) fn load(&self, mut file: &File, memory: &GuestMemoryMmap) -> io::Result<()> {
        let len = usize::try_from(self.len).map_err(io::Error::other)?;
        let mut place = memory.get_slice(self.address, len).map_err(io::Error::other)?;
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_exact_volatile(&mut place).map_err(io::Error::other)
    }
}

/// Opens a file that is not empty, and gives its size. A FIFO is refused, not waited for.
pub(crate) fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    match file.metadata()? {
        metadata if metadata.is_dir() => Err(io::Error::other("is a directory")),
        metadata if !metadata.is_file() => Err(io::Error::other("is not a regular file")),
        metadata if metadata.len() == 0 => Err(io::Error::other("is empty")),
        metadata => Ok((file, metadata.len())),
    }
}

pub(crate) fn read_up_to(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let read = file.read_at(&mut bytes, offset)?;
    bytes.truncate(read);
    Ok(bytes)
}

pub(crate) fn require_size(size: u64, expected: u64) -> Result<(), Unbootable> {
    if size < expected { Err(Unbootable::Truncated { size, expected }) } else { Ok(()) }
}

/// The release at the start of a version text, such as `6.12.0-amd64 (builder@host) #1 SMP`.
pub(crate) fn parse_release(text: &[u8]) -> Option<String> {
    let release = text.split(|byte| !byte.is_ascii_graphic()).next()?;
    let is_plausible = release.first()?.is_ascii_digit() && !release.contains(&b'/');
    if is_plausible { Some(String::from_utf8_lossy(release).into_owned()) } else { None }
}

/// Looks for Linux's banner in `range` of `file`, and returns the release that it names.
pub(crate) fn find_release(file: &File, range: Range<u64>) -> io::Result<Option<String>> {
    const BANNER: &[u8] = b"Linux version ";
    const STEP: usize = 64 << 10;
    const OVERLAP: usize = 128;
    for offset in range.step_by(STEP) {
        let bytes = read_up_to(file, offset, STEP + OVERLAP)?;
        let release = memchr::memmem::find_iter(&bytes, BANNER)
            .take_while(|start| *start < STEP)
            .find_map(|start| parse_release(&bytes[start + BANNER.len()..]));
        if release.is_some() {
            return Ok(release);
        }
    }
    Ok(None)
}
