//! Unix sockets by name.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, fchmod, flock, statat};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::Pid;

/// The name of a listening socket, which goes when this is dropped.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    inode: Inode,
    /// While the socket is open, no other process takes the name for abandoned and replaces it.
    _socket: OwnedFd,
}

/// A device and an inode number.
type Inode = (u64, u64);

impl SocketFile {
    /// Listens at `path`, for this user alone. An abandoned socket there is replaced.
    ///
    /// Of several processes that try at once, one succeeds and the others get `AddrInUse`.
    pub fn bind(path: &Path) -> io::Result<(UnixListener, Self)> {
        // Absolute, so that a later change of directory does not make the removal miss.
        let absolute = std::path::absolute(path)?;
        let address = SocketAddrUnix::new(path)?;
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let listener = socket.try_clone()?;
        // Linux gives the file the mode of its socket, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        match rustix::net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => {
                remove_if_abandoned(path)?;
                rustix::net::bind(&socket, &address)?;
            }
            bound => bound?,
        }
        let file = Self { inode: inode_at(path)?, path: absolute, _socket: socket };
        rustix::net::listen(&listener, libc::SOMAXCONN)?;
        Ok((listener.into(), file))
    }

    /// Removes the name now, unless it has been given to another socket.
    pub fn remove(&self) {
        if inode_at(&self.path).is_ok_and(|inode| inode == self.inode) {
            // A name that stays is replaced by the next `bind`.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Fails instead of waiting when the listener's backlog is full. The stream does not block either.
pub fn connect_now(path: &Path) -> io::Result<UnixStream> {
    connect_from(None, path)
}

/// Connects as [`connect_now`] does, from the abstract address `name` if there is one.
pub fn connect_from(name: Option<&[u8]>, path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    if let Some(name) = name {
        rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    }
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// The process at the other end of `socket`, if it is in this one's PID namespace.
///
/// rustix's `socket_peercred` cannot hold the ID 0, which stands for a process that is not shown.
pub fn peer_process(socket: &UnixStream) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer).try_into().ok()?;
    let fd = socket.as_raw_fd();
    // SAFETY: the call writes at most `len` bytes. If it fails, the ID stays 0.
    unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut len,
        )
    };
    Pid::from_raw(peer.pid)
}

/// Whether `path` itself is a socket.
pub fn is_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
}

/// Clears up after a listener that was killed outright.
pub fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    if is_abandoned(path) {
        let _lock = RemovalLock::take(path)?;
        // Another process may have replaced the socket while this one waited for the lock.
        if is_abandoned(path) {
            log::debug!("removing the abandoned socket {}", path.display());
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Removes another process's socket if `path` still names it. `file` was opened with `O_PATH`.
pub fn remove_if_same(path: &Path, file: impl AsFd) -> io::Result<()> {
    let status = rustix::fs::fstat(file)?;
    let is_same = || inode_at(path).is_ok_and(|inode| inode == (status.st_dev, status.st_ino));
    if is_socket(path) && is_same() {
        let _lock = RemovalLock::take(path)?;
        if is_same() {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Whether `path` is a socket that no process has open.
///
/// The probe is a datagram socket. Linux answers it with `EPROTOTYPE` if a stream socket is bound
/// there, even one that does not listen yet, and the owner sees no connection (`unix_find_bsd`).
fn is_abandoned(path: &Path) -> bool {
    let probe = || {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)
    };
    is_socket(path) && probe() == Err(Errno::CONNREFUSED)
}

/// The sandbox allows `newfstatat`, and not the `statx` that the standard library would use.
fn inode_at(path: &Path) -> io::Result<Inode> {
    let status = statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok((status.st_dev, status.st_ino))
}

/// Makes checking and unlinking a socket one step. The lock file lies beside the socket meanwhile.
struct RemovalLock {
    path: PathBuf,
    _file: File,
}

impl RemovalLock {
    fn take(socket: &Path) -> io::Result<Self> {
        let mut name = OsString::from(".turnstile-lock.");
        name.push(socket.file_name().unwrap_or_default());
        let path = socket.with_file_name(name);
        loop {
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?);
            let metadata = file.metadata()?;
            // Another user could hold the lock for ever.
            if metadata.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::Error::other(format!("{} is another user's", path.display())));
            }
            retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
            // The last holder has unlinked the file that it locked.
            if inode_at(&path).is_ok_and(|inode| inode == (metadata.dev(), metadata.ino())) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for RemovalLock {
    fn drop(&mut self) {
        // A file that stays serves the next holder.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn of_many_that_bind_at_once_one_wins_and_keeps_the_name() {
        const RIVALS: usize = 8;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        for round in 0..400 {
            if round % 2 == 0 {
                drop(UnixListener::bind(&path).unwrap());
            }
            let start = Barrier::new(RIVALS);
            let bind = || {
                start.wait();
                SocketFile::bind(&path)
            };
            let outcomes = thread::scope(|scope| {
                [(); RIVALS].map(|()| scope.spawn(bind)).map(|rival| rival.join().unwrap())
            });

            let is_refusal = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
            let refused = outcomes.iter().filter(|it| it.as_ref().is_err_and(is_refusal));
            assert_eq!(refused.count(), RIVALS - 1, "{outcomes:?}");
            UnixStream::connect(&path).unwrap();
            drop(outcomes);
            assert_eq!(directory.path().read_dir().unwrap().count(), 0);
        }
    }

    #[test]
    fn a_socket_that_is_bound_and_does_not_listen_yet_is_not_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let early = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&early, &SocketAddrUnix::new(&path).unwrap()).unwrap();
        assert_eq!(SocketFile::bind(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }

    #[test]
    fn an_owner_keeps_its_name_to_the_end_and_never_removes_a_successors() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let (listener, first) = SocketFile::bind(&path).unwrap();
        drop(listener);
        assert_eq!(SocketFile::bind(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);

        fs::remove_file(&path).unwrap();
        let _second = SocketFile::bind(&path).unwrap();
        drop(first);
        UnixStream::connect(&path).unwrap();
    }
}
