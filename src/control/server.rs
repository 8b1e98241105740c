//! The side of a session that the VM's process has.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::process::{Signal, getpid, kill_process};
use turnstile::{Process, VmConfig};
use turnstile_api::control::SessionHandler;
use turnstile_sys::descriptors::send_message;
use turnstile_sys::{frame, lock};

use super::protocol::{
    self, Description, Exec, MAX_MESSAGE_BYTES, NamedFiles, Reply, Request, SaveOptions,
};
use crate::args::RunArgs;
use crate::failure::Failure;

/// What sessions do with a VM, which is on this host's KVM or on the emulated host.
pub trait Backend: Send + Sync {
    /// Starts a process. The call waits for a guest that is booting or being saved.
    fn spawn(&self, exec: Exec) -> Result<Process, Failure>;

    /// Kills the COMMAND, or cuts the power of a guest that has none.
    fn kill(&self);

    /// The files that [`save`](Self::save) needs. This refuses a VM that cannot be saved.
    fn snapshot_file_names(&self) -> Result<Vec<String>, Failure>;

    /// Writes a snapshot to `files`, and returns the further files that belong in its folder. With
    /// `options.stop` the guest stays paused.
    fn save(&self, files: NamedFiles, options: SaveOptions) -> Result<NamedFiles, Failure>;

    /// Lets a guest run on that [`save`](Self::save) may have left paused.
    fn resume(&self);

    /// Ends the run with status 0, since the guest lives on in a snapshot.
    fn end_as_saved(&self);
}

pub struct Server {
    backend: Arc<dyn Backend>,
    description: Description,
    args: RunArgs,
    /// The sealed configuration, without which the VM cannot be saved.
    origin: io::Result<File>,
    is_stopping: AtomicBool,
    /// Held for a whole snapshot, so that one which fails cannot resume the guest under another.
    saving: Mutex<()>,
}

impl Server {
    pub fn handler(
        backend: Arc<dyn Backend>,
        args: &RunArgs,
        config: &VmConfig,
        origin: io::Result<File>,
        is_emulated: bool,
    ) -> SessionHandler {
        let description = Description {
            pid: std::process::id(),
            started: SystemTime::now(),
            cpus: config.cpus,
            memory_mib: config.memory_mib,
            command: args.command.words(),
            is_detached: args.detach,
            is_emulated,
            has_agent: config.agent,
        };
        let server = Self {
            backend,
            description,
            args: args.clone(),
            origin,
            is_stopping: AtomicBool::new(false),
            saving: Mutex::default(),
        };
        Box::new(move |client| {
            if let Err(error) = server.serve(&client) {
                log::debug!("a session on the control socket has ended early: {error}");
            }
        })
    }

    fn serve(&self, client: &UnixStream) -> io::Result<()> {
        match frame::receive(client, MAX_MESSAGE_BYTES)? {
            Request::Describe => frame::send(client, &Reply::Ok(&self.description)),
            Request::Exec(exec) => self.exec(client, exec),
            Request::Stop { timeout } => self.stop(timeout),
            Request::Snapshot(options) => self.snapshot(client, options),
        }
    }

    fn exec(&self, client: &UnixStream, mut exec: Exec) -> io::Result<()> {
        if !self.description.has_agent {
            let problem = "the guest has no agent; start a Linux guest with a root, and with \
                           --detach or a COMMAND";
            return refuse(client, Failure::host("run a command", problem));
        }
        exec.args.inherit(&self.args.command);
        let process = match self.backend.spawn(exec) {
            Ok(process) => process,
            Err(failure) => return refuse(client, failure),
        };
        let handed_over = frame::send(client, &Reply::Ok(()))
            .and_then(|()| protocol::send_process(client, &process));
        if handed_over.is_err() {
            // The client gave up before the start. This fails only if the VM has ended.
            let _ = process.signal_group(libc::SIGKILL);
        }
        handed_over
    }

    /// The signal reaches the same code as a user's, on KVM and through the emulated host.
    fn stop(&self, timeout: Option<Duration>) -> io::Result<()> {
        log::debug!("`turnstile stop` asks for the end");
        // A second signal would cut the power.
        if !self.is_stopping.swap(true, Ordering::Relaxed) {
            kill_process(getpid(), Signal::TERM)?;
        }
        // A guest without a COMMAND is held to its --stop-timeout anyway.
        if timeout.is_some() || self.args.command.is_given() {
            thread::sleep(timeout.unwrap_or(self.args.stop_timeout));
            self.backend.kill();
        }
        wait_for_exit()
    }

    fn snapshot(&self, client: &UnixStream, options: SaveOptions) -> io::Result<()> {
        let _saving = lock(&self.saving);
        let is_in_place = self.save(client, options);
        if options.stop {
            if let Ok(true) = is_in_place {
                self.backend.end_as_saved();
                wait_for_exit();
            }
            self.backend.resume();
        }
        is_in_place.map(drop)
    }

    /// Returns whether the client has put the snapshot in place.
    fn save(&self, client: &UnixStream, options: SaveOptions) -> io::Result<bool> {
        let origin = match &self.origin {
            Ok(origin) => origin,
            Err(error) => {
                return refuse(client, Failure::host("save the VM", error)).map(|()| false);
            }
        };
        match self.backend.snapshot_file_names() {
            Ok(names) => frame::send(client, &Reply::Ok(names))?,
            Err(failure) => return refuse(client, failure).map(|()| false),
        }
        send_message(client, &(), &[origin.as_fd()])?;
        let files = protocol::receive_files(client)?;
        let kept = match self.backend.save(files, options) {
            Ok(kept) => kept,
            Err(failure) => return refuse(client, failure).map(|()| false),
        };
        frame::send(client, &Reply::Ok(()))?;
        protocol::send_files(client, &kept)?;
        frame::receive::<()>(client, 0)?;
        Ok(true)
    }
}

fn refuse(client: &UnixStream, failure: Failure) -> io::Result<()> {
    frame::send(client, &Reply::<()>::Err(failure))
}

/// Keeps the session open, so that its client learns of this process's exit by the hang-up.
fn wait_for_exit() -> ! {
    loop {
        thread::park();
    }
}
