//! Where a user's control sockets are.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::process::geteuid;
use turnstile_sys::socket::is_socket;

const EXTENSION: &str = "sock";

/// The directories for the sockets, in order of preference.
fn candidates() -> Vec<PathBuf> {
    let user = geteuid();
    let mut candidates = Vec::new();
    // Root's VMs are in `/run` however it logged in.
    if user.is_root() {
        candidates.push("/run/turnstile".into());
    }
    if let Some(runtime) = env::var_os("XDG_RUNTIME_DIR")
        && Path::new(&runtime).is_absolute()
    {
        candidates.push(Path::new(&runtime).join("turnstile"));
    }
    candidates.push(format!("/tmp/turnstile-{}", user.as_raw()).into());
    candidates
}

/// The first directory that this user can have alone.
pub fn create() -> io::Result<PathBuf> {
    let Choice { directory, problems } = choose();
    directory.ok_or_else(|| io::Error::other(problems.join("; ")))
}

/// Says why the sockets are not in their usual directory, if they are not.
pub fn warning() -> Option<String> {
    let Choice { directory, problems } = choose();
    if problems.is_empty() {
        return None;
    }
    let problems = problems.join("; ");
    Some(match directory {
        Some(path) => format!("the control socket is in {}: {problems}", path.display()),
        None => format!("the VM has no control socket: {problems}"),
    })
}

struct Choice {
    directory: Option<PathBuf>,
    /// What is wrong with each directory that would have been preferred.
    problems: Vec<String>,
}

fn choose() -> Choice {
    let mut problems = Vec::new();
    for path in candidates() {
        match make_private(&path) {
            Ok(()) => return Choice { directory: Some(path), problems },
            Err(error) => problems.push(format!("cannot use {}: {error}", path.display())),
        }
    }
    Choice { directory: None, problems }
}

fn make_private(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ if is_private(path) => Ok(()),
        _ => Err(io::Error::other("it is not a directory of this user's with mode 700")),
    }
}

pub fn socket_path(directory: &Path, id: &str) -> PathBuf {
    directory.join(id).with_added_extension(EXTENSION)
}

/// Every directory in which this user's VMs may have their sockets now.
pub fn existing() -> Vec<PathBuf> {
    candidates().into_iter().filter(|path| is_private(path)).collect()
}

/// The name and the path of each socket of this user's. The name is the VM's ID.
pub fn sockets() -> Vec<(String, PathBuf)> {
    existing().iter().flat_map(|directory| sockets_in(directory)).collect()
}

/// For root, the sockets of all other users, each named `UID/ID`.
pub fn sockets_of_others() -> Vec<(String, PathBuf)> {
    if !geteuid().is_root() {
        return Vec::new();
    }
    let runtime = entries(Path::new("/run/user")).map(|path| path.join("turnstile"));
    let is_ours = |path: &PathBuf| path.to_string_lossy().starts_with("/tmp/turnstile-");
    let mut sockets = Vec::new();
    for directory in runtime.chain(entries(Path::new("/tmp")).filter(is_ours)) {
        if let Some(owner @ 1..) = sole_user_of(&directory) {
            sockets
                .extend(sockets_in(&directory).map(|(id, path)| (format!("{owner}/{id}"), path)));
        }
    }
    sockets
}

fn sockets_in(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let is_ours = |path: &PathBuf| path.extension() == Some(EXTENSION.as_ref()) && is_socket(path);
    let with_id = |path: PathBuf| Some((path.file_stem()?.to_str()?.to_owned(), path));
    entries(directory).filter(is_ours).filter_map(with_id)
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_private(path: &Path) -> bool {
    sole_user_of(path) == Some(geteuid().as_raw())
}

/// The owner of a directory that is closed to everyone else.
fn sole_user_of(path: &Path) -> Option<u32> {
    let metadata = path.symlink_metadata().ok()?;
    if metadata.is_dir() && metadata.mode() & 0o077 == 0 { Some(metadata.uid()) } else { None }
}
