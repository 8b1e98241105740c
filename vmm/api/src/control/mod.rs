//! The control socket, on which a running VM serves its statistics by HTTP to its owner.

mod client;
mod directory;
mod prometheus;
mod routes;

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::{io, process, thread};

pub use client::{survey, sweep};
pub use directory::{create as directory, warning as directory_warning};
use turnstile_sys::socket::SocketFile;
use turnstile_vmm::Stats;

/// An ID becomes a file's name and a Prometheus label.
const LONGEST_ID: usize = 64;

/// Gives a VM's statistics as they stand, wherever it runs, or `None` if it is out of reach.
pub type StatsSource = Arc<dyn Fn() -> Option<Stats> + Send + Sync>;

/// A socket that is bound. Its file goes when this is dropped.
pub struct ControlSocket {
    id: String,
    file: Arc<SocketFile>,
    listener: UnixListener,
}

impl ControlSocket {
    /// Under just this ID, which [`parse_id`] has passed.
    pub fn bind(id: &str) -> io::Result<Self> {
        let path = directory::socket_path(&directory::create()?, id);
        let (listener, file) = SocketFile::bind(&path).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => io::Error::other("a running VM has this ID"),
            _ => io::Error::other(format!("{}: {error}", path.display())),
        })?;
        Ok(Self { id: id.into(), file: Arc::new(file), listener })
    }

    /// Under an ID as near to `name` as is valid and free. `None` where there can be no socket, as
    /// on a read-only `/run`.
    pub fn bind_near(name: &str) -> Option<Self> {
        let plain = name.chars().map(|character| if is_plain(character) { character } else { '_' });
        let plain: String = plain.take(LONGEST_ID).collect();
        let short = &plain[..plain.len().min(LONGEST_ID - 12)];
        // Another PID namespace may have the same number.
        let others = ["", "-b"].map(|suffix| format!("{short}-{}{suffix}", process::id()));
        [&plain].into_iter().chain(&others).find_map(|id| Self::bind(id).ok())
    }

    /// Answers in the background from now on.
    pub fn serve(&self, source: StatsSource) -> io::Result<()> {
        let (listener, id) = (self.listener.try_clone()?, self.id.clone());
        thread::Builder::new()
            .name("http".into())
            .spawn(move || routes::serve(&listener, &id, &source))
            .map(drop)
    }

    /// Removes the file if this is still alive, for a process that ends without its destructors.
    pub fn remover(&self) -> impl FnOnce() + Send + use<> {
        let file = Arc::downgrade(&self.file);
        move || file.upgrade().iter().for_each(|file| file.remove())
    }
}

/// Checks an ID that the user has chosen.
pub fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_valid = text.chars().all(is_plain) && (1..=LONGEST_ID).contains(&text.len());
    is_valid.then(|| text.into()).ok_or("expected 1 to 64 letters, digits, `-` and `_`")
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}
