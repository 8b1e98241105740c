//! The configuration of one shared directory.

use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::fs::{self, Connection, TAG_LEN};
use turnstile_fsd::{Options, Server};
use turnstile_init::setup::Mount;
use turnstile_sys::socket;

use super::device::{DeviceConfig, HostResource};
use crate::config::disk::{MAX_DEFAULT_QUEUES, MAX_QUEUES};
use crate::{Error, MIB};

/// How long a server that is started beside the VM may take to listen.
const SOCKET_WAIT: Duration = Duration::from_secs(5);

/// How long a guest may trust what it has read from a share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ShareCache {
    /// Not at all: every access goes to the host.
    Never,
    /// Data, until the file changes or is opened again. What the host has changed is seen at once.
    #[default]
    Auto,
    /// For a day. For a directory that only the guest changes.
    Always,
}

/// Whether a guest maps a share's files, with the host's pages as its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dax {
    /// It reads and writes by requests.
    #[default]
    Off,
    /// Each 2 MiB that it maps are read in and mapped at once, so that it does not fault on them.
    Eager,
    /// Each page is read in when it is touched, which suits sparse access to cold files.
    Lazy,
}

/// A virtio-fs device. A guest can mount it with `mount -t virtiofs TAG DIR`; see also
/// [`at`](Self::at).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Share {
    tag: String,
    socket: Option<PathBuf>,
    options: Options,
    dax: Dax,
    queues: Option<u16>,
    target: Option<String>,
    /// Whether the user chose `options.owner`.
    has_owner: bool,
}

/// A share whose server has been greeted.
pub(crate) struct OpenShare {
    pub(crate) tag: String,
    pub(crate) connection: Connection,
    pub(crate) dax: Dax,
    pub(crate) server: Option<Server>,
}

impl Share {
    /// Shares `dir` through Turnstile's own server, a child process that is confined to it.
    ///
    /// The child is this executable, so `main` must begin with [`serve_if_child`](crate::serve_if_child).
    pub fn directory(tag: impl Into<String>, dir: impl Into<PathBuf>) -> Self {
        Self {
            tag: tag.into(),
            socket: None,
            options: Options::new(dir),
            dax: Dax::Off,
            queues: None,
            target: None,
            has_owner: false,
        }
    }

    /// Connects to any vhost-user virtio-fs server. Of the settings, [`at`](Self::at),
    /// [`dax`](Self::dax) and [`queues`](Self::queues) apply; the others are the server's, and are refused here.
    pub fn socket(tag: impl Into<String>, socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..Self::directory(tag, "") }
    }

    /// The directory, or the socket.
    pub fn path(&self) -> &Path {
        self.socket.as_ref().unwrap_or(&self.options.dir)
    }

    /// Has Turnstile's PID 1 mount it at this absolute path. The [agent](crate::VmBuilder::agent)
    /// otherwise mounts it at `/mnt/TAG`.
    pub fn at(self, path: impl Into<String>) -> Self {
        Self { target: Some(path.into()), ..self }
    }

    /// Has the host refuse every change.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.options.read_only = read_only;
        self
    }

    /// Also shares what the host mounts in the directory later, which must be on a mount with shared
    /// propagation. Each of those is as writable as it was mounted.
    #[doc(hidden)]
    pub fn follow_mounts(mut self, follow_mounts: bool) -> Self {
        self.options.follow_mounts = follow_mounts;
        self
    }

    /// Lets the guest's set-ID bits, device nodes and file capabilities reach the host, where they
    /// give privilege to whoever can use the files. Otherwise only guests see them.
    pub fn privileged(mut self, privileged: bool) -> Self {
        self.options.privileged = if privileged { Some(String::new()) } else { None };
        self
    }

    /// Like [`privileged`](Self::privileged), for what lies at and below `path` in the share. `*`
    /// stands for any one name. The guest must be unable to change the directories above it.
    #[doc(hidden)]
    pub fn privileged_at(mut self, path: impl Into<String>) -> Self {
        self.options.privileged = Some(path.into());
        self
    }

    /// In an ordinary user's share, whom the guest sees as the owner of that user's files, unless it
    /// has given them one itself. The default is root. Root's shares show the host's own owners.
    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.options.owner = (uid, gid);
        self.has_owner = true;
        self
    }

    /// Like [`owner`](Self::owner), unless that has been called.
    #[doc(hidden)]
    pub fn default_owner(self, uid: u32, gid: u32) -> Self {
        if self.has_owner { self } else { self.owner(uid, gid) }
    }

    /// Offers the guest a window to map files in, which it takes up with `mount -o dax`.
    pub fn dax(self, dax: Dax) -> Self {
        Self { dax, ..self }
    }

    /// The size of that window, a multiple of 2. The default is 1024. Linux keeps 1/64 of it in RAM
    /// for its own records.
    pub fn dax_window_mib(mut self, mib: u64) -> Self {
        self.options.dax_window = mib.saturating_mul(MIB);
        self
    }

    /// How long the guest may trust what it has read.
    pub fn cache(mut self, cache: ShareCache) -> Self {
        self.options.cache = match cache {
            ShareCache::Never => turnstile_fsd::Cache::Never,
            ShareCache::Auto => turnstile_fsd::Cache::Auto,
            ShareCache::Always => turnstile_fsd::Cache::Always,
        };
        self
    }

    /// Lets the guest gather writes in its page cache. The host must then leave the files alone.
    pub fn writeback(mut self, writeback: bool) -> Self {
        self.options.writeback = writeback;
        self
    }

    /// Whether its server spins for a moment before it sleeps, as it does by default.
    pub fn poll(mut self, poll: bool) -> Self {
        self.options.poll = poll;
        self
    }

    /// The number of request queues, from 1 to 64. The default is one for each vCPU, up to 8 and
    /// to as many as the server has.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues: Some(queues), ..self }
    }

    /// The same share of a directory that is now at `dir`, where a server with
    /// [`server_options`](Self::server_options) provides it. That server guards the host, so this
    /// share's own passes everything on.
    // INTERIM
    #[doc(hidden)]
    pub fn moved_to(mut self, dir: PathBuf) -> Self {
        self.options.dir = dir;
        self.privileged(true)
    }

    /// The same share as a guest's root. An ephemeral one lies read-only under an overlay.
    #[doc(hidden)]
    pub fn for_root(mut self, is_ephemeral: bool) -> Self {
        if self.socket.is_none() {
            self.options.guest_root = true;
            self.options.under_overlay = is_ephemeral;
        }
        self.options.read_only |= is_ephemeral;
        self
    }

    /// What its server is told, apart from the device's queues and DAX.
    #[doc(hidden)]
    pub fn server_options(&self) -> Options {
        self.options.clone()
    }

    #[doc(hidden)]
    pub fn is_read_only(&self) -> bool {
        self.options.read_only
    }

    pub(crate) fn tag(&self) -> &str {
        &self.tag
    }

    pub(crate) fn has_dax(&self) -> bool {
        self.dax != Dax::Off
    }

    /// How PID 1 mounts it, if it does.
    pub(crate) fn mount(&self, has_agent: bool) -> Result<Option<Mount>, Error> {
        let default = || has_agent.then(|| format!("/mnt/{}", self.tag));
        let Some(target) = self.target.clone().or_else(default) else { return Ok(None) };
        let path = Path::new(&target);
        let is_plain = path.components().all(|part| part != Component::ParentDir);
        if !(path.is_absolute() && path.parent().is_some() && is_plain) {
            let problem = format!("at={target} is not an absolute path below / without `..`");
            return Err(Error::file(self.setting(), self.path(), problem));
        }
        let (dax, read_only) = (self.has_dax(), self.is_read_only());
        Ok(Some(Mount { tag: self.tag.clone(), target: target.into(), dax, read_only }))
    }

    /// Has the bundled server make up those of these directories that the share lacks at its top.
    pub(crate) fn with_stand_ins(mut self, names: &[&str]) -> Self {
        if self.socket.is_none() {
            self.options.stand_ins = names.iter().map(|name| name.to_string()).collect();
        }
        self
    }

    pub(crate) fn setting(&self) -> &'static str {
        if self.socket.is_some() { "--fs" } else { "--share" }
    }

    pub(crate) fn open(&self, setting: &'static str, cpus: u8) -> Result<OpenShare, Error> {
        let refuse = |problem: &dyn fmt::Display| Error::file(setting, self.path(), problem);
        if !(1..=TAG_LEN).contains(&self.tag.len()) || self.tag.contains(['\0', '\n']) {
            return Err(refuse(&format!(
                "the tag `{}` has {} bytes; it must be one line of 1 to {TAG_LEN}",
                self.tag,
                self.tag.len()
            )));
        }
        let queues =
            self.queues.map_or(1..=cpus.min(MAX_DEFAULT_QUEUES).into(), |queues| queues..=queues);
        if !(1..=MAX_QUEUES).contains(queues.end()) {
            return Err(refuse(&format!("queues={} is not from 1 to {MAX_QUEUES}", queues.end())));
        }

        let (server, stream) = if let Some(socket) = &self.socket {
            if self.server_options() != Options::new("") {
                return Err(refuse(
                    &"only `dax` and `queues` can be set here; the rest is up to the server",
                ));
            }
            (None, connect(socket).map_err(|error| refuse(&error))?)
        } else {
            let mut options = self.server_options();
            options.dax = self.has_dax();
            options.dax_readahead = self.dax == Dax::Eager;
            options.queues = *queues.end();
            options.check().map_err(|error| Error::setting(setting, error))?;
            let spawned = Server::spawn(&options).map_err(|cause| Error::Host {
                action: "start the file server",
                cause: io::Error::other(cause),
            })?;
            (Some(spawned.0), spawned.1)
        };
        let connection =
            Connection::new(stream, queues, self.has_dax()).map_err(|error| refuse(&error))?;
        if let Some(len) = connection
            .window_len()
            .filter(|len| *len > fs::Dax::LARGEST_WINDOW || !len.is_multiple_of(2 * MIB))
        {
            return Err(refuse(&format!(
                "a DAX window of {len} bytes is not a multiple of 2 MiB up to 32 GiB"
            )));
        }
        Ok(OpenShare { tag: self.tag.clone(), connection, dax: self.dax, server })
    }
}

impl fmt::Debug for OpenShare {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("OpenShare").field("tag", &self.tag).finish_non_exhaustive()
    }
}

fn connect(path: &Path) -> io::Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
    let deadline = Instant::now() + SOCKET_WAIT;
    loop {
        // A server that has a client already may never accept another.
        match socket::connect_now(path) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => {
                if Instant::now() >= deadline {
                    return Err(io::Error::other(format!(
                        "no server listened there within {} s: {error}",
                        SOCKET_WAIT.as_secs()
                    )));
                }
                thread::sleep(Duration::from_millis(10));
            }
            result => {
                return result.and_then(|socket| socket.set_nonblocking(false).map(|()| socket));
            }
        }
    }
}

impl DeviceConfig for Share {
    fn id(&self, index: usize) -> String {
        format!("fs{index}")
    }

    fn setting(&self) -> &'static str {
        Share::setting(self)
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        match &mut self.socket {
            Some(path) => Some(HostResource::Socket(path)),
            None => Some(HostResource::Directory(&mut self.options)),
        }
    }
}
