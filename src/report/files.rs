//! The files of `--stats-json` and `--stats-lines`, in which no earlier run's figures may stay.

use std::ffi::OsString;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;
use turnstile::Stats;

use crate::args::VmArgs;
use crate::failure::Failure;
use crate::helper::Helper;

const JSON_FLAG: &str = "--stats-json";

/// Linux follows no more symbolic links than this.
const MAX_SYMLINKS: usize = 40;

/// No object of statistics is larger.
const MAX_JSON_BYTES: u64 = 256 << 20;

/// The files that the flags name, ready to be written.
#[derive(Default)]
pub struct ReportFiles {
    pub(super) json: Option<JsonFile>,
    pub(super) lines: Option<File>,
}

pub(super) enum JsonFile {
    /// The file does not exist until a helper renames it into place, whole.
    Atomic(Helper),
    /// The file is a pipe, a device, or a file whose name cannot be removed.
    InPlace(File),
}

impl ReportFiles {
    /// Clears out the last run's reports. The process must have no other thread.
    pub fn open(args: &VmArgs) -> Result<Self, Failure> {
        let mut files = Self::default();
        if let Some(path) = &args.stats_json {
            files.json = Some(open_checked(JSON_FLAG, path, args, JsonFile::open)?);
        }
        if let Some(path) = &args.stats_lines {
            files.lines = Some(open_checked("--stats-lines", path, args, open_lines)?);
        }
        Ok(files)
    }
}

/// Removes the `--stats-json` of an earlier run, when the command line cannot be parsed.
///
/// The other flags are unknown, so the file might be a disk. Only one that holds statistics goes.
pub fn remove_stale_json(words: &[OsString]) {
    let mut flags = words.iter().take_while(|word| *word != "--");
    while let Some(word) = flags.next() {
        let path = match word.to_str().and_then(|word| word.strip_prefix(JSON_FLAG)) {
            Some("") => flags.next().map(Path::new),
            Some(rest) => rest.strip_prefix('=').map(Path::new),
            None => None,
        };
        if let Some(path) = path.and_then(replaceable_path)
            && let Ok(file) = File::open(&path)
            && serde_json::from_reader::<_, Stats>(io::BufReader::new(file)).is_ok()
        {
            // The run fails anyway, and says why.
            let _ = fs::remove_file(path);
        }
    }
}

impl JsonFile {
    fn open(path: &Path) -> io::Result<Self> {
        if let Some(stream) = standard_stream(path)? {
            return Ok(Self::InPlace(stream));
        }
        if let Some(target) = replaceable_path(path)
            && let Some((_directory, target)) = pin_directory(&target)
        {
            let previous = match File::options().write(true).truncate(true).open(&target) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                opened => Some(opened?),
            };
            if create_beside(&target).is_ok()
                && (previous.is_none() || fs::remove_file(&target).is_ok())
            {
                let job = |parent| serve(parent, &target, previous.as_ref());
                return Helper::start(job).map(Self::Atomic);
            }
        }
        File::create(path).map(Self::InPlace)
    }

    pub(super) fn write(self, stats: &Stats) -> io::Result<()> {
        let text = serde_json::to_string_pretty(stats)? + "\n";
        match self {
            Self::InPlace(mut file) => file.write_all(text.as_bytes()),
            Self::Atomic(helper) => {
                let mut socket = helper.socket();
                socket.write_all(text.as_bytes())?;
                // JSON has no NUL, so this tells a whole object from that of a process that died.
                socket.write_all(&[0])?;
                socket.shutdown(Shutdown::Write)?;
                let mut answer = [0; size_of::<i32>()];
                socket.read_exact(&mut answer)?;
                match i32::from_ne_bytes(answer) {
                    0 => Ok(()),
                    errno => Err(io::Error::from_raw_os_error(errno)),
                }
            }
        }
    }
}

/// The helper's job. It answers with an error number, or 0.
fn serve(mut parent: UnixStream, target: &Path, previous: Option<&File>) {
    let mut text = Vec::new();
    if (&parent).take(MAX_JSON_BYTES).read_to_end(&mut text).is_err() || text.pop() != Some(0) {
        return;
    }
    let errno = match publish(&text, target, previous) {
        Ok(()) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    };
    // The write fails only if the parent has gone.
    let _ = parent.write_all(&errno.to_ne_bytes());
}

fn publish(text: &[u8], target: &Path, previous: Option<&File>) -> io::Result<()> {
    let mut file = create_beside(target)?;
    if let Some(mut previous) = previous {
        // A caller that made a temporary file for the purpose may read it through its descriptor.
        previous.write_all(text)?;
        let previous = previous.metadata()?;
        // Only root can give a file away, and anybody else's is readable to its writer.
        let _ = fchown(&file, Some(previous.uid()), Some(previous.gid()));
        file.as_file().set_permissions(Permissions::from_mode(previous.mode() & 0o777))?;
    }
    file.as_file_mut().write_all(text)?;
    file.persist(target).map(drop).map_err(|failure| failure.error)
}

/// Opens the directory of `path`, and returns a path to the same name through that descriptor.
///
/// The directory may be in a share, where the guest could replace it by a link to anywhere.
fn pin_directory(path: &Path) -> Option<(OwnedFd, PathBuf)> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open(path.parent()?, flags, Mode::empty()).ok()?;
    let pinned =
        Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(path.file_name()?);
    Some((directory, pinned))
}

fn create_beside(target: &Path) -> io::Result<NamedTempFile> {
    let directory = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let permissions = Permissions::from_mode(0o666);
    tempfile::Builder::new().prefix(".turnstile-").permissions(permissions).tempfile_in(directory)
}

/// Where the symbolic links from `path` lead, if a regular file or nothing is there.
fn replaceable_path(path: &Path) -> Option<PathBuf> {
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_SYMLINKS {
        let directory = path.parent()?.canonicalize().ok()?;
        // Such a name, as of /dev/fd/3, stands for a file that somebody has open.
        if directory.starts_with("/proc") {
            return None;
        }
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => path = directory.join(path.read_link().ok()?),
            Ok(metadata) if !metadata.is_file() => return None,
            _ => return Some(path),
        }
    }
    None
}

/// Empties the file, unless a running VM writes it.
fn open_lines(path: &Path) -> io::Result<File> {
    if let Some(stream) = standard_stream(path)? {
        return Ok(stream);
    }
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("a running VM writes it"));
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Opens an output file, unless that would destroy one of the VM's own.
fn open_checked<T>(
    flag: &str,
    path: &Path,
    args: &VmArgs,
    open: fn(&Path) -> io::Result<T>,
) -> Result<T, Failure> {
    let opened = if args.inputs().any(|input| is_same_file(input, path)) {
        Err(io::Error::other(
            "is also the kernel, the initrd, a disk or a part of the snapshot, and would be overwritten",
        ))
    } else {
        open(path)
    };
    opened.map_err(|error| Failure::configuration(format!("{flag} {}: {error}", path.display())))
}

/// Opening stdout afresh under another name would overwrite what the guest has printed.
fn standard_stream(path: &Path) -> io::Result<Option<File>> {
    let streams =
        [("/dev/stdout", rustix::stdio::stdout()), ("/dev/stderr", rustix::stdio::stderr())];
    match streams.into_iter().find(|(name, _)| is_same_file(name.as_ref(), path)) {
        Some((_, stream)) => Ok(Some(stream.try_clone_to_owned()?.into())),
        None => Ok(None),
    }
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    match (first.metadata(), second.metadata()) {
        (Ok(first), Ok(second)) => first.dev() == second.dev() && first.ino() == second.ino(),
        _ => false,
    }
}
