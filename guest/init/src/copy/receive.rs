//! Writes a stream's entries to their destination. The sender may be a hostile guest.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps, UTIME_OMIT,
};
use rustix::io::Errno;
use turnstile_frame as frame;

use super::{Entry, Kind, MAX_FRAME};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A directory gets its own mode and time last, so all are remembered. Each has up to 4 KiB.
const MAX_REMEMBERED_BYTES: usize = 256 << 20;

/// How far the sender is trusted.
#[derive(Clone, Copy, Debug)]
pub enum Trust<'a> {
    /// The sender names the copy, and sets any mode.
    Full,
    /// The copy has the name of this source, and gets no set-ID bit.
    Only(&'a Path),
}

/// Makes the copy as `cp -R` would: inside `destination` if that is a directory, and else under that
/// name. Nothing outside the copy is written, and a file is replaced only once the new one is whole.
pub fn receive(mut source: impl Read, destination: &Path, trust: Trust<'_>) -> Result<()> {
    let mut top = next_entry(&mut source, trust)?.context("nothing was sent")?;
    let place = place_of(&top, destination, trust)?;
    let describe = |path: &Path| path.display().to_string();
    if top.kind != Kind::Directory {
        let parent = place.parent().filter(|parent| !parent.as_os_str().is_empty());
        let name = place.file_name().with_context(|| describe(&place))?;
        let mut write = || {
            let parent = fs::open(parent.unwrap_or(".".as_ref()), DIRECTORY, Mode::empty())?;
            write_file(&parent, name, &top, &mut source)
        };
        write().with_context(|| describe(&place))?;
        ensure!(next_entry(&mut source, trust)?.is_none(), "more than the one file was sent");
        return Ok(());
    }

    let is_new = make_directory(fs::CWD, place.as_os_str()).with_context(|| describe(&place))?;
    let root = fs::open(&place, DIRECTORY, Mode::empty()).with_context(|| describe(&place))?;
    top.path = ".".into();
    let mut made = if is_new { vec![top] } else { Vec::new() };
    let mut remembered_bytes = 0;
    while let Some(entry) = next_entry(&mut source, trust)? {
        if write_below(&root, &entry, &mut source)
            .with_context(|| describe(&place.join(&entry.path)))?
        {
            remembered_bytes += size_of::<Entry>() + entry.path.len();
            ensure!(remembered_bytes < MAX_REMEMBERED_BYTES, "it has too many directories");
            made.push(entry);
        }
    }
    for entry in made.iter().rev() {
        let finish = || {
            let directory = open_below(&root, entry.path.as_ref())?;
            fs::futimens(&directory, &times(entry))?;
            fs::fchmod(&directory, Mode::from_raw_mode(entry.mode))
        };
        finish().with_context(|| describe(&place.join(&entry.path)))?;
    }
    Ok(())
}

fn next_entry(source: impl Read, trust: Trust<'_>) -> Result<Option<Entry>> {
    let entry: Option<Entry> =
        frame::receive(source, MAX_FRAME).context("the copy was cut short")?;
    let mask = if let Trust::Full = trust { 0o7777 } else { 0o1777 };
    Ok(entry.map(|entry| Entry { mode: entry.mode & mask, ..entry }))
}

/// The path of the copy of `top`.
fn place_of(top: &Entry, destination: &Path, trust: Trust<'_>) -> Result<PathBuf> {
    let shown = destination.display();
    let is_directory = top.kind == Kind::Directory;
    let wants_contents =
        matches!(trust, Trust::Only(source) if source.as_os_str().as_bytes().ends_with(b"/."));
    ensure!(is_directory || !wants_contents, "the source is not a directory");
    if !destination.is_dir() {
        ensure!(
            !is_directory || !destination.exists(),
            "{shown}: a directory cannot replace a file"
        );
        let names_directory = destination.as_os_str().as_bytes().ends_with(b"/");
        ensure!(is_directory || !names_directory, "{shown}: there is no such directory");
        return file_to_replace(top, destination, trust);
    }
    let name = match trust {
        Trust::Full => top.path.as_os_str(),
        Trust::Only(_) if wants_contents => OsStr::new(""),
        Trust::Only(source) => source.file_name().unwrap_or_default(),
    };
    let place = destination.join(name);
    ensure!(is_directory || !name.is_empty(), "the source is not a directory");
    // An earlier copy may have left a link there.
    if is_directory && !name.is_empty() && matches!(trust, Trust::Only(_)) && place.is_symlink() {
        bail!("{}: a directory cannot replace a link", place.display());
    }
    Ok(place)
}

/// The path of a copy that takes the name `destination`.
fn file_to_replace(top: &Entry, destination: &Path, trust: Trust<'_>) -> Result<PathBuf> {
    let shown = destination.display();
    if let Ok(metadata) = destination.metadata() {
        ensure!(metadata.is_file(), "{shown}: it is neither a file nor a directory");
    }
    match trust {
        Trust::Full => Ok(destination.canonicalize().unwrap_or_else(|_| destination.into())),
        // The same command would then write to wherever the link leads.
        Trust::Only(_) if matches!(top.kind, Kind::Symlink(_)) => {
            bail!("the source is a link; follow it with -L, or copy it into a directory")
        }
        // An earlier copy may have left it there.
        Trust::Only(_) if destination.is_symlink() => {
            bail!("{shown}: it is a link; give the file that it leads to")
        }
        Trust::Only(_) => Ok(destination.into()),
    }
}

/// Returns whether it has made a directory.
fn write_below(root: &OwnedFd, entry: &Entry, source: impl Read) -> Result<bool> {
    let path = Path::new(&entry.path);
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    let (true, Some(parent), Some(name)) = (is_plain, path.parent(), path.file_name()) else {
        bail!("the name leads out of the copy");
    };
    let parent = open_below(root, &Path::new(".").join(parent))?;
    match entry.kind {
        Kind::Directory => Ok(make_directory(&parent, name)?),
        _ => write_file(&parent, name, entry, source).map(|()| false),
    }
}

/// Follows only the links that stay below `root`.
fn open_below(root: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    fs::openat2(root, path, DIRECTORY, Mode::empty(), ResolveFlags::BENEATH)
}

/// Returns whether the directory is new.
fn make_directory(parent: impl rustix::fd::AsFd, name: &OsStr) -> io::Result<bool> {
    match fs::mkdirat(&parent, name, Mode::RWXU) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => {
            match FileType::from_raw_mode(fs::statat(parent, name, AtFlags::empty())?.st_mode) {
                FileType::Directory => Ok(false),
                _ => Err(io::Error::other("a directory cannot replace a file")),
            }
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Makes anything but a directory under a name of its own, and then renames it.
fn write_file(parent: &OwnedFd, name: &OsStr, entry: &Entry, source: impl Read) -> Result<()> {
    let draft = OsString::from(format!(".turnstile-cp-{}", std::process::id()));
    // Only a copy that was killed leaves one.
    let _ = fs::unlinkat(parent, &draft, AtFlags::empty());
    let written = write_draft(parent, &draft, entry, source)
        .and_then(|()| Ok(fs::renameat(parent, &draft, parent, name)?));
    if written.is_err() {
        // The draft may not have been made.
        let _ = fs::unlinkat(parent, &draft, AtFlags::empty());
    }
    written
}

fn write_draft(parent: &OwnedFd, name: &OsStr, entry: &Entry, mut source: impl Read) -> Result<()> {
    let mode = Mode::from_raw_mode(entry.mode);
    match &entry.kind {
        Kind::Symlink(target) => fs::symlinkat(target, parent, name)?,
        Kind::Fifo => fs::mknodat(parent, name, FileType::Fifo, mode, 0)?,
        Kind::File | Kind::Directory => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR)?);
            loop {
                let data = frame::receive_bytes(&mut source, MAX_FRAME)
                    .context("the copy was cut short")?;
                if data.is_empty() {
                    break;
                }
                file.write_all(&data)?;
            }
            fs::fchmod(&file, mode)?;
        }
    }
    Ok(fs::utimensat(parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1 },
    }
}
