//! Passes descriptors over Unix sockets, opens them again, and makes room for many.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Linux's SCM_MAX_FD.
const MAX_FDS: usize = 253;

/// Sends `fds` with the first of `bytes`, of which there must be one.
pub fn send(socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other(format!("over {MAX_FDS} descriptors cannot be passed")));
    }
    let send = || sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    if retry_on_intr(send)? == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Receives one byte, and the descriptors that come with it.
pub fn receive(socket: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut byte)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            fds.extend(more);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        Err(io::Error::other("this process has too many open files"))
    } else if received.bytes == 0 {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok((byte[0], fds))
    }
}

/// Receives `N` descriptors, with a byte that means nothing.
pub fn receive_exactly<const N: usize>(socket: &UnixStream) -> io::Result<[OwnedFd; N]> {
    receive(socket)?.1.try_into().map_err(|_| io::Error::other("the descriptors did not arrive"))
}

/// Sends `message` as one [frame](turnstile_frame), and `fds` with it.
pub fn send_message(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    send(socket, &turnstile_frame::encode(message)?, fds)
}

/// Receives what [`send_message`] sent, if the message has at most `limit` bytes.
pub fn receive_message<T: DeserializeOwned>(
    socket: &UnixStream,
    limit: usize,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let (first_byte, fds) = receive(socket)?;
    Ok((turnstile_frame::receive([first_byte].chain(socket), limit)?, fds))
}

/// Raises the soft limits on descriptors and on threads to the hard ones.
pub fn allow_all() {
    for resource in [Resource::Nofile, Resource::Nproc] {
        let limit = getrlimit(resource);
        // If this fails, the error that may follow names the limit.
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
}

/// Makes room in the process's table for `count` descriptors. Call it before any thread starts:
/// from then on, Linux waits for an RCU grace period each time that it doubles the table.
pub fn grow_table(count: u16) {
    // If this fails, the table grows when it must.
    let _ = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), i32::from(count) - 1);
}

/// The limit that the host has run into, if that is what `error` means while a VM or a device starts.
pub fn exhausted_limit(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EMFILE => Some("`ulimit -n`"),
        libc::ENFILE => Some("fs.file-max"),
        libc::EAGAIN => Some("`ulimit -u` and the cgroup's pids.max"),
        libc::ENOMEM => Some("`ulimit -v` and the host's free memory"),
        libc::ENOSPC => Some("fs.epoll.max_user_watches"),
        _ => None,
    }
}

/// A path that leads to the file behind `fd`, even if the file has no name.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Opens the file behind `fd` again for reading, with a position and locks of its own.
pub fn reopen(fd: impl AsFd) -> io::Result<File> {
    File::open(path_of(fd))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn the_table_stays_grown() {
        grow_table(512);
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let size = status.lines().find_map(|line| line.strip_prefix("FDSize:")).unwrap();
        assert!(size.trim().parse::<u32>().unwrap() >= 512, "{size}");
    }

    #[test]
    fn too_many_too_few_and_an_end_are_errors() {
        let (near, far) = UnixStream::pair().unwrap();
        assert!(send(&near, &[0], &[near.as_fd(); 2 * MAX_FDS]).is_err());
        for _ in 0..2 {
            send(&near, &[7], &[far.as_fd(); 2]).unwrap();
        }
        assert!(receive(&far).is_ok_and(|(byte, fds)| (byte, fds.len()) == (7, 2)));
        assert!(receive_exactly::<3>(&far).is_err());
        send_message(&near, &"text", &[far.as_fd()]).unwrap();
        let (text, fds) = receive_message::<String>(&far, 5).unwrap();
        assert_eq!((text.as_str(), fds.len()), ("text", 1));
        drop(near);
        assert_eq!(receive(&far).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
