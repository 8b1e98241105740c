//! Finds this user's running VMs, and asks them for their statistics.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use turnstile_sys::socket::{connect_now, remove_if_abandoned};
use turnstile_vmm::Stats;

use super::directory;

const TIMEOUT: Duration = Duration::from_secs(3);

/// What a VM has answered.
pub struct Answer {
    /// The VM's statistics.
    pub stats: Stats,
    /// The process that owns the socket, unless this PID namespace does not show it.
    pub process: Option<Pid>,
}

/// The answer of each VM by its ID, or `None` for one that gives none.
pub fn fetch_all_stats() -> BTreeMap<String, Option<Answer>> {
    let ask = |(id, path): (String, PathBuf)| {
        let answer = fetch(&path);
        if let Err(error) = &answer {
            log::debug!("the VM {id} does not answer: {error}");
            // A socket that stays is listed as one that does not answer.
            let _ = remove_if_abandoned(&path);
        }
        if path.exists() { Some((id, answer.ok())) } else { None }
    };
    // All are asked at once, so that a VM that is stopped delays the others by one timeout at most.
    let asking: Vec<_> =
        directory::sockets().into_iter().map(|socket| thread::spawn(move || ask(socket))).collect();
    asking.into_iter().filter_map(|thread| thread.join().ok()?).collect()
}

/// Removes the sockets of VMs that were killed outright.
pub fn remove_stale_sockets() {
    for (_, path) in directory::sockets() {
        // A socket that stays is replaced by the next VM with that ID.
        let _ = remove_if_abandoned(&path);
    }
}

fn fetch(path: &Path) -> io::Result<Answer> {
    let mut server = connect_now(path)?;
    server.set_nonblocking(false)?;
    server.set_read_timeout(Some(TIMEOUT))?;
    server.write_all(b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let mut response = String::new();
    server.read_to_string(&mut response)?;
    let stats = serde_json::from_str(response.split_once("\r\n\r\n").unwrap_or_default().1)?;
    Ok(Answer { stats, process: peer_process(&server) })
}

/// rustix's `socket_peercred` cannot hold the ID 0, which stands for a process that is not shown.
fn peer_process(socket: &UnixStream) -> Option<Pid> {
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
