//! Finds the running VMs, asks them for their statistics, and opens sessions with them.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use turnstile_sys::socket::{connect_from, connect_now, is_socket, remove_if_abandoned};
use turnstile_vmm::Stats;

use super::{CLIENT_PREFIX, SESSION_PATH, directory, parse_id};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HEAD_LEN: usize = 4 << 10;
/// Far more than the statistics of the largest VM.
const MAX_STATS_BYTES: u64 = 32 << 20;
const MAX_THREADS_FOR_STRANGERS: usize = 16;

/// What a VM has answered.
pub struct Answer {
    /// The VM's statistics.
    pub stats: Stats,
    /// The process that owns the socket, unless this PID namespace does not show it.
    pub process: Option<Pid>,
}

/// The answer of each VM by its ID, or `None` for one that gives none.
pub fn fetch_all_stats() -> BTreeMap<String, Option<Answer>> {
    ask_all(fetch_stats)
}

/// What `question` makes of each VM's socket, by the VM's ID, or `None` where it fails.
///
/// Root also asks the VMs of all other users, whose keys are `UID/ID`. Their answers may be forged.
pub fn ask_all<T: Send + 'static>(
    question: fn(&Path) -> io::Result<T>,
) -> BTreeMap<String, Option<T>> {
    let ask = move |(id, path): (String, PathBuf)| {
        let answer = question(&path);
        if let Err(error) = &answer {
            log::debug!("the VM {id} does not answer: {error}");
            // A socket that stays is listed as one that does not answer.
            let _ = remove_if_abandoned(&path);
        }
        if path.exists() { Some((id, answer.ok())) } else { None }
    };
    // All are asked at once, so that a VM that is stopped delays the others by one timeout at most.
    let mut asking = Vec::new();
    for socket in directory::sockets() {
        asking.push(thread::spawn(move || ask(socket)));
    }
    let mut answers = ask_strangers(directory::sockets_of_others(), question, TIMEOUT);
    answers.extend(asking.into_iter().filter_map(|thread| thread.join().ok()?));
    answers
}

/// Takes `patience` at most, however many sockets there are and however slowly they answer. It
/// removes none, since another user can change their directory meanwhile.
fn ask_strangers<T: Send + 'static>(
    sockets: Vec<(String, PathBuf)>,
    question: fn(&Path) -> io::Result<T>,
    patience: Duration,
) -> BTreeMap<String, Option<T>> {
    // A thread outlives this call if its socket never finishes the answer.
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    let deadline = Instant::now() + patience;
    let time_left = || deadline.checked_duration_since(Instant::now());
    let (sender, replies) = mpsc::channel();
    let mut answers = BTreeMap::new();
    let has_valid_id = |(id, _): &(String, _)| id.split('/').all(|part| parse_id(part).is_ok());
    for (id, path) in sockets.into_iter().filter(has_valid_id) {
        answers.insert(id.clone(), None);
        while THREADS.load(Relaxed) >= MAX_THREADS_FOR_STRANGERS && time_left().is_some() {
            thread::sleep(Duration::from_millis(1));
        }
        if time_left().is_none() {
            continue;
        }
        THREADS.fetch_add(1, Relaxed);
        let sender = sender.clone();
        thread::spawn(move || {
            // This fails once the time is up.
            let _ = sender.send((id, question(&path)));
            THREADS.fetch_sub(1, Relaxed);
        });
    }
    drop(sender);
    while let Some((id, reply)) = time_left().and_then(|left| replies.recv_timeout(left).ok()) {
        match reply.map_err(|error| error.kind()) {
            Err(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) => answers.remove(&id),
            reply => answers.insert(id, reply.ok()),
        };
    }
    answers
}

/// Removes the sockets of VMs that were killed outright.
pub fn remove_stale_sockets() {
    for (_, path) in directory::sockets() {
        // A socket that stays is replaced by the next VM with that ID.
        let _ = remove_if_abandoned(&path);
    }
}

/// The socket of the running VM with this ID, which [`parse_id`] has passed.
pub fn find_socket(id: &str) -> Option<PathBuf> {
    for directory in directory::existing() {
        let path = directory::socket_path(&directory, id);
        // If this fails, connecting says what is wrong with the socket.
        let _ = remove_if_abandoned(&path);
        if is_socket(&path) {
            return Some(path);
        }
    }
    None
}

/// Opens a session with the VM at this socket. `timeout` applies to each read, also in the session.
///
/// The error's kind is `Unsupported` for a VM that serves no sessions, or another version of them.
pub fn open_session(path: &Path, timeout: Option<Duration>) -> io::Result<UnixStream> {
    let name = format!("{CLIENT_PREFIX}{:x}", u64::from_le_bytes(turnstile_sys::random_bytes()?));
    let mut server = connect_from(Some(name.as_bytes()), path)?;
    server.set_nonblocking(false)?;
    server.set_read_timeout(timeout)?;
    let headers = "Host: localhost\r\nConnection: upgrade\r\nUpgrade: turnstile";
    server.write_all(format!("POST {SESSION_PATH} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
    // The client speaks first in a session, so nothing of it can follow the head.
    let mut head = Vec::new();
    while !head.windows(4).any(|bytes| bytes == b"\r\n\r\n") && head.len() < MAX_HEAD_LEN {
        let mut more = [0; 256];
        match server.read(&mut more)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => head.extend(&more[..len]),
        }
    }
    let head = String::from_utf8_lossy(&head);
    let status = head.lines().next().unwrap_or_default().trim_start_matches("HTTP/1.1 ");
    match status.split(' ').next() {
        Some("101") => Ok(server),
        Some("404") => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "it belongs to containerd, to Firecracker's API or to another version of Turnstile",
        )),
        _ => Err(io::Error::other(format!("it answers {status}"))),
    }
}

/// Asks the VM at this socket for its statistics.
pub fn fetch_stats(path: &Path) -> io::Result<Answer> {
    let mut server = connect_now(path)?;
    server.set_nonblocking(false)?;
    server.set_read_timeout(Some(TIMEOUT))?;
    server.write_all(b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let mut response = String::new();
    (&server).take(MAX_STATS_BYTES).read_to_string(&mut response)?;
    let stats = serde_json::from_str(response.split_once("\r\n\r\n").unwrap_or_default().1)?;
    Ok(Answer { stats, process: turnstile_sys::socket::peer_process(&server) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_users_sockets_that_never_finish_their_answer_are_listed_as_silent() {
        let sockets = (0..1000).map(|index| (format!("7/vm{index}"), PathBuf::new())).collect();
        let never = |_: &Path| -> io::Result<()> {
            loop {
                thread::park();
            }
        };
        let answers = ask_strangers(sockets, never, Duration::from_millis(50));
        assert_eq!(answers.into_values().collect::<Vec<_>>(), [None; 1000]);
    }
}
