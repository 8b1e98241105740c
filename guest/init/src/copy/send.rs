//! Reads a file or a tree into a stream. A hostile guest may be changing the tree through a volume.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2, readlinkat};
use turnstile_frame as frame;

use super::{Entry, Kind, MAX_FRAME};

/// Opens any kind of file without reading it, so that its kind and its contents cannot disagree.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Writes `source` to `sink`. A source that ends in `/.` stands for a directory's contents. If it
/// is a link, it is followed only with `follows_link`; links below it never are.
pub fn send(source: &Path, follows_link: bool, mut sink: impl Write) -> Result<()> {
    let describe = |path: &Path| path.display().to_string();
    let flags = if follows_link { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
    let top = openat(CWD, source, flags, Mode::empty()).map_err(io::Error::from);
    let top = File::from(top.with_context(|| describe(source))?);
    let is_contents = source.as_os_str().as_bytes().ends_with(b"/.");
    let name = if is_contents { None } else { source.file_name() };
    let kind =
        send_entry(&top, name.unwrap_or_default(), &mut sink).with_context(|| describe(source))?;

    let mut directories = if kind == Kind::Directory { vec![PathBuf::new()] } else { Vec::new() };
    while let Some(directory) = directories.pop() {
        let list = || {
            let handle = open_below(&top, &Path::new(".").join(&directory))?;
            fs::read_dir(path_of(&handle))?.collect::<io::Result<Vec<_>>>()
        };
        for child in list().with_context(|| describe(&source.join(&directory)))? {
            // A socket is only a name for its listener.
            if child.file_type().is_ok_and(|kind| kind.is_socket()) {
                continue;
            }
            let below = directory.join(child.file_name());
            let mut send = || send_entry(&open_below(&top, &below)?, below.as_os_str(), &mut sink);
            if send().with_context(|| describe(&source.join(&below)))? == Kind::Directory {
                directories.push(below);
            }
        }
    }
    frame::send(&mut sink, &None::<Entry>)?;
    Ok(sink.flush()?)
}

fn open_below(top: impl AsFd, path: &Path) -> io::Result<File> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(top, path, HANDLE | OFlags::NOFOLLOW, Mode::empty(), resolve)?.into())
}

fn path_of(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn send_entry(handle: &File, name: &OsStr, mut sink: impl Write) -> Result<Kind> {
    let metadata = handle.metadata()?;
    let file_type = metadata.file_type();
    let mut file = None;
    let kind = if file_type.is_dir() {
        Kind::Directory
    } else if file_type.is_symlink() {
        Kind::Symlink(OsStr::from_bytes(readlinkat(handle, "", Vec::new())?.as_bytes()).into())
    } else if file_type.is_fifo() {
        Kind::Fifo
    } else if file_type.is_file() {
        file = Some(File::open(path_of(handle))?);
        Kind::File
    } else {
        bail!("a device or a socket cannot be copied");
    };
    let modified = (metadata.mtime(), metadata.mtime_nsec());
    let entry = Entry { path: name.into(), kind, mode: metadata.mode(), modified };
    frame::send(&mut sink, &Some(&entry))?;

    // The file may change its length meanwhile, and those in /proc claim to have none.
    let Some(file) = file else { return Ok(entry.kind) };
    let mut data = Vec::new();
    loop {
        data.clear();
        (&file).take(MAX_FRAME as u64).read_to_end(&mut data)?;
        frame::send_bytes(&mut sink, &[&data])?;
        if data.is_empty() {
            return Ok(entry.kind);
        }
    }
}
