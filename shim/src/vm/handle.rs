//! The shim's handle on the VM's process.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, ensure};
use containerd_shim::logger::LOG_ENV;
use rustix::process::{Signal, pidfd_send_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::de::DeserializeOwned;
use turnstile_sys::{ChildGuard, Context, descriptors, frame, lock};
use turnstile_vmm::VmConfig;

use super::ROLE;
use super::protocol::{BootRequest, Booted, FirstRequest, TemplateRequest, VmRequest};
use crate::{logging, rpc};

/// The time for a boot, and for each reply of the guest's. Only a hang should use it up.
pub const GUEST_TIMEOUT: Duration = Duration::from_mins(2);

/// Dropping the handle stops the VM, and waits until all that the VM had is free.
pub struct VmProcess {
    child: ChildGuard,
    socket: Mutex<UnixStream>,
    pub kill_handle: KillHandle,
}

/// Ends a VM whose guest no longer does as it is told, whatever is waiting for that guest.
#[derive(Clone)]
pub struct KillHandle(Arc<OwnedFd>);

impl KillHandle {
    pub fn kill(&self, why: &str) {
        if pidfd_send_signal(&*self.0, Signal::KILL).is_ok() {
            log::warn!("the VM is ended, because {why}");
        }
    }
}

impl VmProcess {
    /// Starts the process in the caller's mount namespace, and in the network namespace `network` or
    /// a new one. The calling thread moves there too. The process does nothing until [`Self::boot`].
    pub fn spawn(network: Option<&Path>) -> io::Result<Self> {
        if let Some(path) = network {
            let enter = || {
                let kind = Some(LinkNameSpaceType::Network);
                io::Result::Ok(move_into_link_name_space(File::open(path)?.as_fd(), kind)?)
            };
            enter().context(format_args!("enter the network namespace {}", path.display()))?;
        } else {
            // SAFETY: the table of descriptors is not what is unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        }
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(GUEST_TIMEOUT))?;
        let (log, stderr) = io::pipe()?;
        thread::Builder::new().spawn(|| logging::forward(log))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("turnstile-vm").arg(ROLE).env(LOG_ENV, log::max_level().as_str());
        command.stdin(OwnedFd::from(far_end)).stdout(Stdio::null()).stderr(stderr);
        let child = ChildGuard::from(command.spawn()?);
        let kill_handle = KillHandle(Arc::new(child.pidfd()?));
        Ok(Self { child, socket: Mutex::new(socket), kill_handle })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns `None` if `template` cannot be opened. The process then waits for another call.
    pub fn boot(
        &self,
        name: &str,
        profile: Option<&str>,
        config: &VmConfig,
        template: Option<PathBuf>,
    ) -> Result<Option<Booted>> {
        let config = serde_json::to_string(config)?;
        log::debug!("process {} boots the VM {name} with {config}, from {template:?}", self.pid());
        let apparmor_profile = profile.map(str::to_owned);
        let request = BootRequest { name: name.into(), apparmor_profile, config, template };
        let socket = lock(&self.socket);
        rpc::call(&socket, &socket, &FirstRequest::Boot(request))
    }

    /// Boots a guest, has it copy `programs` into its memory, and saves it.
    pub fn save_template(
        self,
        config: &VmConfig,
        programs: Vec<PathBuf>,
        snapshot: PathBuf,
    ) -> Result<()> {
        log::debug!("process {} saves the template {}", self.pid(), snapshot.display());
        let request =
            TemplateRequest { config: serde_json::to_string(config)?, programs, snapshot };
        let socket = lock(&self.socket);
        rpc::call(&socket, &socket, &FirstRequest::SaveTemplate(request))
    }

    /// If no reply comes, the connection is closed, which ends the VM.
    pub fn request<T: DeserializeOwned>(&self, request: &VmRequest) -> Result<T> {
        let socket = lock(&self.socket);
        rpc::call(&socket, &socket, request)
    }

    /// Adds a device whose file the VM's process may not open itself, and returns the device's ID.
    pub fn add_with(&self, request: &VmRequest, file: impl AsFd) -> Result<String> {
        let socket = lock(&self.socket);
        let sent = frame::send(&*socket, request)
            .and_then(|()| descriptors::send(&socket, &[0], &[file.as_fd()]));
        rpc::wait_for_reply(sent, &socket, &socket)
    }

    /// Returns a further PID that leads to the process.
    pub fn add_pid(&self) -> Result<u32> {
        let pid = self.request(&VmRequest::AddPid)?;
        // A guest that has taken the process over must not make containerd name another.
        let is_its_own = Path::new(&format!("/proc/{}/task/{pid}", self.pid())).exists();
        ensure!(is_its_own, "the VM's process has no thread {pid}");
        Ok(pid)
    }

    /// Starts a copy of the shim in the guest, and returns its stdin, stdout and stderr.
    pub fn spawn_agent(&self) -> Result<[UnixStream; 3]> {
        let socket = lock(&self.socket);
        rpc::call::<()>(&socket, &socket, &VmRequest::SpawnAgent)?;
        Ok(descriptors::receive_exactly(&socket)?.map(UnixStream::from))
    }
}

impl Drop for VmProcess {
    fn drop(&mut self) {
        rpc::hang_up(&lock(&self.socket));
        match self.child.wait() {
            Ok(status) if status.success() => return log::debug!("the VM's process has ended"),
            Ok(status) => log::debug!("the VM's process has ended with {status}"),
            Err(error) => log::warn!("cannot wait for the VM's process: {error}"),
        }
        // The process may have left its control socket.
        turnstile_api::control::remove_stale_sockets();
    }
}
