//! Reads a file or a tree into a stream.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use turnstile_frame as frame;

use super::{Entry, Kind, MAX_FRAME};

/// Writes `source` to `sink`. A source that ends in `/.` stands for a directory's contents. If it
/// is a link, it is followed only with `follows_link`; links below it never are.
pub fn send(source: &Path, follows_link: bool, mut sink: impl Write) -> Result<()> {
    let describe = |path: &Path| path.display().to_string();
    let metadata = if follows_link { source.metadata() } else { source.symlink_metadata() };
    let metadata = metadata.with_context(|| describe(source))?;
    let is_contents = source.as_os_str().as_bytes().ends_with(b"/.");
    let name = if is_contents { None } else { source.file_name() };
    send_entry(source, name.unwrap_or_default(), &metadata, &mut sink)
        .with_context(|| describe(source))?;

    let mut directories = if metadata.is_dir() { vec![PathBuf::new()] } else { Vec::new() };
    while let Some(directory) = directories.pop() {
        let path = source.join(&directory);
        for child in fs::read_dir(&path).with_context(|| describe(&path))? {
            let child = child.with_context(|| describe(&path))?;
            let metadata = child.metadata().with_context(|| describe(&child.path()))?;
            // A socket is only a name for its listener.
            if metadata.file_type().is_socket() {
                continue;
            }
            let below = directory.join(child.file_name());
            send_entry(&child.path(), below.as_os_str(), &metadata, &mut sink)
                .with_context(|| describe(&child.path()))?;
            if metadata.is_dir() {
                directories.push(below);
            }
        }
    }
    frame::send(&mut sink, &None::<Entry>)?;
    Ok(sink.flush()?)
}

fn send_entry(path: &Path, name: &OsStr, metadata: &Metadata, mut sink: impl Write) -> Result<()> {
    let file_type = metadata.file_type();
    let mut file = None;
    let kind = if file_type.is_dir() {
        Kind::Directory
    } else if file_type.is_symlink() {
        Kind::Symlink(fs::read_link(path)?.into())
    } else if file_type.is_fifo() {
        Kind::Fifo
    } else if file_type.is_file() {
        file = Some(File::open(path)?);
        Kind::File
    } else {
        bail!("a device or a socket cannot be copied");
    };
    let modified = (metadata.mtime(), metadata.mtime_nsec());
    frame::send(
        &mut sink,
        &Some(Entry { path: name.into(), kind, mode: metadata.mode(), modified }),
    )?;

    // The file may change its length meanwhile, and those in /proc claim to have none.
    let Some(file) = file else { return Ok(()) };
    let mut data = Vec::new();
    loop {
        data.clear();
        (&file).take(MAX_FRAME as u64).read_to_end(&mut data)?;
        frame::send_bytes(&mut sink, &[&data])?;
        if data.is_empty() {
            return Ok(());
        }
    }
}
