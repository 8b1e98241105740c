//! The control socket, on which a running VM serves its statistics by HTTP to its owner.
//!
//! A VM of the command also upgrades connections to sessions, whose messages are the command's own.

mod client;
mod directory;
mod prometheus;
mod routes;

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::{io, process, thread};

pub use client::{
    Answer, ask_all, fetch_all_stats, fetch_stats, find_socket, open_session, remove_stale_sockets,
};
pub use directory::{
    create as directory, existing as existing_directories, warning as directory_warning,
};
pub use prometheus::{CONTENT_TYPE as METRICS_CONTENT_TYPE, MetricsPage};
use turnstile_sys::socket::SocketFile;
use turnstile_vmm::Stats;

/// An ID is kept short, as it becomes a file's name and a Prometheus label.
const MAX_ID_LEN: usize = 64;

/// The number changes with the messages of a session, since a VM may outlive an upgrade of Turnstile.
const SESSION_PATH: &str = "/session/2";

/// A session is only for a client whose own socket has an abstract name that starts like this. A VM
/// with `--vsock` may connect to any socket, but its sandbox lets it bind none.
const CLIENT_PREFIX: &str = "turnstile-client-";

/// Serves one session to its end, on a thread of its own.
pub type SessionHandler = Box<dyn Fn(UnixStream) + Send + Sync>;

/// Gives a VM's statistics as they stand, wherever it runs, or `None` if it is out of reach.
pub type StatsSource = Arc<dyn Fn() -> Option<Stats> + Send + Sync>;

/// A socket that is bound. Its file goes when this is dropped.
pub struct ControlSocket {
    id: String,
    file: Arc<SocketFile>,
    listener: UnixListener,
}

impl ControlSocket {
    /// Binds the socket under exactly this ID, which [`parse_id`] has passed.
    pub fn bind(id: &str) -> io::Result<Self> {
        let path = directory::socket_path(&directory::create()?, id);
        let (listener, file) = SocketFile::bind(&path).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => io::Error::other("a running VM has this ID"),
            _ => io::Error::other(format!("{}: {error}", path.display())),
        })?;
        log::debug!("the control socket is {}", path.display());
        Ok(Self { id: id.into(), file: Arc::new(file), listener })
    }

    /// Binds the socket under an ID as near to `name` as is valid and free. Returns `None` where
    /// there can be no socket, as on a read-only `/run`.
    pub fn bind_near(name: &str) -> Option<Self> {
        let plain = name.chars().map(|character| if is_plain(character) { character } else { '_' });
        let plain: String = plain.take(MAX_ID_LEN).collect();
        let short = &plain[..plain.len().min(MAX_ID_LEN - 12)];
        // Another PID namespace may have the same number.
        let others = ["", "-b"].map(|suffix| format!("{short}-{}{suffix}", process::id()));
        for id in [&plain].into_iter().chain(&others) {
            match Self::bind(id) {
                Ok(socket) => return Some(socket),
                Err(error) => log::debug!("cannot have a control socket with the ID {id}: {error}"),
            }
        }
        None
    }

    /// The ID under which the socket is bound.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Answers in the background from now on.
    pub fn serve(&self, source: StatsSource) -> io::Result<()> {
        self.serve_with(source, None)
    }

    /// Like [`serve`](Self::serve), and gives `sessions` the connections of [`open_session`].
    pub fn serve_with(
        &self,
        source: StatsSource,
        sessions: Option<SessionHandler>,
    ) -> io::Result<()> {
        let listener = self.listener.try_clone()?;
        let id = self.id.clone();
        thread::Builder::new()
            .name("http".into())
            .spawn(move || routes::serve(&listener, &id, &source, sessions))
            .map(drop)
    }

    /// Returns a function that removes the file if this socket still exists,
    /// for a process that ends without its destructors.
    pub fn remover(&self) -> impl FnOnce() + Send + use<> {
        let file = Arc::downgrade(&self.file);
        move || {
            if let Some(file) = file.upgrade() {
                file.remove();
            }
        }
    }
}

/// Checks an ID that the user has chosen.
pub fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_valid = text.chars().all(is_plain) && (1..=MAX_ID_LEN).contains(&text.len());
    if is_valid { Ok(text.into()) } else { Err("expected 1 to 64 letters, digits, `-` and `_`") }
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}
