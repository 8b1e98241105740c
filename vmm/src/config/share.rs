//! The configuration of one shared directory.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::{Deserialize, Serialize};
use turnstile_devices::GuestRam;
use turnstile_devices::virtio::fs::{self, Connection, Fs, FsOptions, TAG_LEN};
use turnstile_fsd::{DeviceMemory, Options, Report, ReportFile, Server};
use turnstile_init::setup::{Mount, MountSource, Setup};
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::socket;
use vm_memory::{GuestAddress, VolatileSlice};

use super::device::{
    BuildContext, BuiltDevice, DeviceConfig, HostResource, OpenContext, OpenDevice, ServerKind,
    add_mount, check_queues,
};
use super::saved::{SaveContext, Saver};
use crate::MIB;
use crate::end::End;
use crate::error::{Context, Error};
use crate::memory::WindowRequest;
use crate::meter::ShareProbe;

/// How long a server that is started beside the VM may take to listen.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a guest may trust what it has read from a share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ShareCache {
    /// The guest caches nothing: every access goes to the host.
    Never,
    /// The guest keeps data until the file changes or is opened again. What the host has changed is
    /// seen at once.
    #[default]
    Auto,
    /// The guest trusts names and attributes for a second, and keeps data as with `Auto`.
    Timed,
    /// The guest trusts what it has read for a day, which suits a directory that only it changes.
    Always,
}

/// Whether a guest maps a share's files, with the host's pages as its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dax {
    /// The guest reads and writes by requests.
    #[default]
    Off,
    /// Each 2 MiB that the guest maps are read in and mapped at once, and cause no faults.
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

    /// Shares one regular file, and none of those beside it. Turnstile's PID 1 mounts the file itself
    /// [`at`](Self::at) its place. `path` must not be a symbolic link.
    pub fn file(tag: impl Into<String>, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty());
        let mut share = Self::directory(tag, dir.unwrap_or(Path::new(".")));
        share.options.only_file = Some(path.file_name().unwrap_or_default().into());
        share
    }

    /// Connects to any vhost-user virtio-fs server. Of the settings, [`at`](Self::at),
    /// [`dax`](Self::dax) and [`queues`](Self::queues) apply; the others are the server's, and are refused here.
    pub fn socket(tag: impl Into<String>, socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..Self::directory(tag, "") }
    }

    /// The directory, that of a single file, or the socket.
    pub fn path(&self) -> &Path {
        self.socket.as_ref().unwrap_or(&self.options.dir)
    }

    /// Has Turnstile's PID 1 mount the share at this absolute path. The [agent](crate::VmBuilder::agent)
    /// otherwise mounts it at `/mnt/TAG`.
    pub fn at(self, path: impl Into<String>) -> Self {
        Self { target: Some(path.into()), ..self }
    }

    /// Has the host refuse every change.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.options.read_only = read_only;
        self
    }

    /// Shares what the host mounts in the directory later. The directory must be on a mount with
    /// shared propagation. Each new mount is as writable as it was mounted.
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

    /// Makes only what lies at and below `path` in the share [`privileged`](Self::privileged). `*`
    /// stands for any one name. The guest must be unable to change the directories above `path`.
    #[doc(hidden)]
    pub fn privileged_at(mut self, path: impl Into<String>) -> Self {
        self.options.privileged = Some(path.into());
        self
    }

    /// The owner that the guest sees on the files of an ordinary user who shares them, unless it
    /// has given them one itself. The default is root. Root's shares show the host's own owners.
    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.options.owner = (uid, gid);
        self.has_owner = true;
        self
    }

    /// Sets the [`owner`](Self::owner), unless one has been chosen.
    #[doc(hidden)]
    pub fn default_owner(self, uid: u32, gid: u32) -> Self {
        if self.has_owner { self } else { self.owner(uid, gid) }
    }

    /// Offers the guest a window to map files in, which it takes up with `mount -o dax`.
    pub fn dax(self, dax: Dax) -> Self {
        Self { dax, ..self }
    }

    /// The size of the DAX window, a multiple of 2. The default is 1024. Linux keeps 1/64 of it in RAM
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
            ShareCache::Timed => turnstile_fsd::Cache::Timed,
            ShareCache::Always => turnstile_fsd::Cache::Always,
        };
        self
    }

    /// Lets the guest gather writes in its page cache. The host must then leave the files alone.
    pub fn writeback(mut self, writeback: bool) -> Self {
        self.options.writeback = writeback;
        self
    }

    /// Whether the server spins for a moment before it sleeps, as it does by default.
    pub fn poll(mut self, poll: bool) -> Self {
        self.options.poll = poll;
        self
    }

    /// The number of request queues, from 1 to 64. The default is one for each vCPU, up to 8 and
    /// to as many as the server has.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues: Some(queues), ..self }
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

    fn has_dax(&self) -> bool {
        self.dax != Dax::Off
    }

    /// Starts the bundled server. The root's server makes up the mount points that it lacks.
    fn spawn_server(&self, context: &OpenContext<'_>) -> Result<(Server, UnixStream), Error> {
        let mut options = self.options.clone();
        options.dax = self.has_dax();
        options.dax_readahead = self.dax == Dax::Eager;
        options.queues = self.queues.unwrap_or(context.default_queues());
        if context.is_root && !context.setup.ephemeral {
            options.stand_ins = context.setup.stand_ins();
        }
        options.check().map_err(|error| Error::setting(context.setting, error))?;
        Ok(Server::spawn(&options).map_err(io::Error::other).context("start the file server")?)
    }

    /// `session` is what a snapshot has of the server.
    fn build(
        self,
        connection: Connection,
        mut server: Option<Server>,
        session: Option<File>,
        vm: BuildContext<'_>,
    ) -> io::Result<BuiltDevice> {
        if let Some(server) = &mut server {
            server.forward_log(vm.threads).map_err(io::Error::other)?;
            if vm.ram.has_windows() {
                let memory = WindowMemory(vm.ram.clone());
                server.serve_device_memory(memory, vm.threads).map_err(io::Error::other)?;
            }
        }
        let prefault = if self.dax == Dax::Eager { Some(vm.spare_vcpu.prefault()) } else { None };
        let ending = Arc::clone(vm.ending);
        let subject = format!("the server of the share `{}`", self.tag);
        let options = FsOptions {
            name: vm.id,
            tag: self.tag.clone(),
            dax: vm.window.map(|window| fs::Dax::new(window, prefault)),
            trusts_dirty_log: server.is_some(),
            polls: self.options.poll,
            on_failure: Box::new(move |what| {
                ending.declare(End::failed(format!("{subject} {what}")))
            }),
        };
        let saver = ShareSaver {
            tag: self.tag.clone(),
            obstacle: self.obstacle_to_snapshots(&connection),
            report_file: server.as_ref().map(Server::report_file),
        };
        let mut device = Fs::new(connection, vm.ram.clone(), options, vm.threads)?;
        if let Some(session) = session {
            saver.restore(&mut device, &session)?;
        }
        Ok(BuiltDevice {
            probe: Box::new(|counters| Box::new(ShareProbe { tag: self.tag, counters, server })),
            saver: Some(Arc::new(saver)),
            ..BuiltDevice::new(device)
        })
    }

    /// What keeps the share's server from being saved or restored, if anything does.
    fn obstacle_to_snapshots(&self, connection: &Connection) -> Option<&'static str> {
        if !connection.transfers_state() {
            Some("cannot hand its state over (vhost-user's DEVICE_STATE); --share can")
        } else if self.socket.is_some() && self.has_dax() {
            Some("may not map its files again after a restore; drop `,dax`, or use --share")
        } else {
            None
        }
    }
}

impl DeviceConfig for Share {
    fn id(&self, index: usize) -> String {
        format!("fs{index}")
    }

    fn setting(&self) -> &'static str {
        if self.socket.is_some() { "--fs" } else { "--share" }
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtiofs"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &fs::POLICY
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        match &mut self.socket {
            Some(path) => Some(HostResource::Socket(path)),
            None => Some(HostResource::Directory(&mut self.options)),
        }
    }

    fn check(&self, setting: &'static str, taken: &mut BTreeSet<String>) -> Result<(), Error> {
        let refuse = |problem: String| Error::file(setting, self.path(), problem);
        let tag = &self.tag;
        if !(1..=TAG_LEN).contains(&tag.len()) || tag.contains(['\0', '\n']) {
            let len = tag.len();
            return Err(refuse(format!(
                "the tag `{tag}` has {len} bytes; it must be one line of 1 to {TAG_LEN}"
            )));
        }
        if !taken.insert(format!("tag {tag}")) {
            return Err(refuse(format!("the tag `{tag}` is used twice")));
        }
        check_queues(self.queues).map_err(refuse)
    }

    fn tell_pid_1(&self, _index: usize, setup: &mut Setup) -> Result<(), Error> {
        let target = match &self.target {
            Some(target) => PathBuf::from(target),
            None if setup.agent => PathBuf::from(format!("/mnt/{}", self.tag)),
            None => return Ok(()),
        };
        let file = self.options.only_file.clone();
        let source = MountSource::Share { tag: self.tag.clone(), dax: self.has_dax(), file };
        add_mount(setup, Mount { source, target, read_only: self.options.read_only })
            .map_err(|problem| Error::file(self.setting(), self.path(), problem))
    }

    fn open(&self, context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let refuse = |problem: String| Error::file(context.setting, self.path(), problem);
        let mut share = self.clone();
        if context.is_root {
            share = share.for_root(context.setup.ephemeral);
        }
        let session = match &context.saved {
            Some(saved) => Some(saved.open(context.id)?),
            None => None,
        };
        let (kind, server, stream) = match &share.socket {
            Some(_) if share.options != Options::new("") => {
                let problem =
                    "only `dax` and `queues` can be set here; the rest is up to the server";
                return Err(refuse(problem.into()));
            }
            Some(socket) => {
                let stream = connect(socket).map_err(|error| refuse(error.to_string()))?;
                (ServerKind::Foreign, None, stream)
            }
            None => {
                let (server, stream) = share.spawn_server(&context)?;
                (ServerKind::Bundled, Some(server), stream)
            }
        };
        let queues = share.queues.map_or(1..=context.default_queues(), |queues| queues..=queues);
        let connection = Connection::new(stream, queues, share.has_dax())
            .map_err(|error| refuse(error.to_string()))?;
        if session.is_some()
            && let Some(obstacle) = share.obstacle_to_snapshots(&connection)
        {
            return Err(refuse(format!("the server {obstacle}")));
        }
        if let Some(len) = connection.window_len()
            && (len > fs::Dax::LARGEST_WINDOW || !len.is_multiple_of(2 * MIB))
        {
            return Err(refuse(format!(
                "a DAX window of {len} bytes is not a multiple of 2 MiB up to 32 GiB"
            )));
        }
        let root = format!("root={}", share.tag);
        let mut parameters = vec![root.as_str(), "rootfstype=virtiofs"];
        if share.has_dax() {
            parameters.push("rootflags=dax");
        }
        Ok(OpenDevice {
            window: connection.window_len().map(|len| WindowRequest::Dax { len }),
            server: Some(kind),
            root_parameters: context.root_parameters(&parameters, share.options.read_only),
            ..OpenDevice::new(|vm| share.build(connection, server, session, vm))
        })
    }
}

/// Carries the session of a share's server into a snapshot's file, and out of it again.
struct ShareSaver {
    tag: String,
    obstacle: Option<&'static str>,
    /// Only the bundled server says more than whether it has failed.
    report_file: Option<ReportFile>,
}

impl ShareSaver {
    fn restore(&self, device: &mut Fs, session: &File) -> io::Result<()> {
        let restored = device.restore_server(session);
        let report = self.report();
        for warning in report.warnings {
            log::warn!("the share `{}`: {warning}", self.tag);
        }
        restored.map_err(|error| {
            let cause = report.error.unwrap_or_else(|| format!("its server has failed: {error}"));
            io::Error::other(format!("the share `{}` cannot be restored: {cause}", self.tag))
        })
    }

    fn report(&self) -> Report {
        self.report_file.as_ref().map(ReportFile::read).unwrap_or_default()
    }
}

impl Saver for ShareSaver {
    fn refusal(&self) -> Option<String> {
        Some(format!("the server of the share `{}` (--fs) {}", self.tag, self.obstacle?))
    }

    fn needs_file(&self) -> bool {
        true
    }

    fn save(&self, context: &mut SaveContext<'_>) -> io::Result<serde_json::Value> {
        let file = context.file.ok_or(io::ErrorKind::NotFound)?;
        match context.device.update(|device: &mut Fs| device.save_server(file))? {
            Ok(()) => Ok(serde_json::Value::Null),
            // The snapshot's file has failed, and the server knows only that nobody listened.
            Err(error) if error.raw_os_error().is_some() => Err(error),
            Err(error) => {
                let cause = self.report().error.unwrap_or_else(|| error.to_string());
                Err(io::Error::other(format!("the server of the share `{}`: {cause}", self.tag)))
            }
        }
    }
}

/// The guest's windows, for a server whose requests have buffers there.
struct WindowMemory(GuestRam);

impl DeviceMemory for WindowMemory {
    fn slice(&self, address: u64, len: usize) -> Option<VolatileSlice<'_>> {
        let start = self.0.in_window(GuestAddress(address), len)?;
        // SAFETY: `self` keeps the addresses reserved, and the trait lets only system calls touch them.
        Some(unsafe { VolatileSlice::new(start, len) })
    }
}

fn connect(path: &Path) -> io::Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
    let deadline = Instant::now() + LISTEN_TIMEOUT;
    loop {
        // A server that has a client already may never accept another.
        match socket::connect_now(path) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => {
                if Instant::now() >= deadline {
                    return Err(io::Error::other(format!(
                        "no server listened there within {} s: {error}",
                        LISTEN_TIMEOUT.as_secs()
                    )));
                }
                thread::sleep(Duration::from_millis(10));
            }
            result => {
                let socket = result?;
                socket.set_nonblocking(false)?;
                return Ok(socket);
            }
        }
    }
}
