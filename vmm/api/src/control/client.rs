//! Finds this user's running VMs, and asks them for their statistics.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use turnstile_sys::socket::{connect_now, remove_if_abandoned};
use turnstile_vmm::Stats;

use super::directory;

const TIMEOUT: Duration = Duration::from_secs(3);

/// The statistics of each VM by its ID, or `None` for one that does not answer.
pub fn fetch_all_stats() -> BTreeMap<String, Option<Stats>> {
    let ask = |(id, path): (String, PathBuf)| {
        let stats = fetch(&path);
        if let Err(error) = &stats {
            log::debug!("the VM {id} does not answer: {error}");
            // A socket that stays is listed as one that does not answer.
            let _ = remove_if_abandoned(&path);
        }
        if path.exists() { Some((id, stats.ok())) } else { None }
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

fn fetch(path: &Path) -> io::Result<Stats> {
    let mut server = connect_now(path)?;
    server.set_nonblocking(false)?;
    server.set_read_timeout(Some(TIMEOUT))?;
    server.write_all(b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let mut response = String::new();
    server.read_to_string(&mut response)?;
    Ok(serde_json::from_str(response.split_once("\r\n\r\n").unwrap_or_default().1)?)
}
