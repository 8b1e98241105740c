//! The `start` and `delete` commands, by which containerd makes a shim and clears up after one.

use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use containerd_shim::publisher::RemotePublisher;
use containerd_shim::util::{read_address, timestamp, write_address};
use containerd_shim::{
    Config, DeleteResponse, Error, ExitSignal, Flags, Result, Shim, StartOpts, socket_address,
};
use turnstile_sys::socket::remove_if_abandoned;

use crate::logging;
use crate::pod::{self, Cgroup};
use crate::spec::Spec;
use crate::task::{Events, Hooks, KILLED, Service};

pub struct Lifecycle {
    id: String,
    namespace: String,
    socket: String,
    exit: Arc<ExitSignal>,
}

impl Shim for Lifecycle {
    type T = Service;

    fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        let Flags { id, namespace, socket, action, debug, .. } = flags;
        // `start` and `delete` have no log, and the FIFO's open would wait for a reader.
        if action.is_empty()
            && let Err(error) = logging::start_in_shim(*debug)
        {
            eprintln!("cannot open containerd's log: {error:#}");
        }
        Self {
            id: id.clone(),
            namespace: namespace.clone(),
            socket: socket.clone(),
            exit: Arc::default(),
        }
    }

    /// The containers of one pod get the same address, and so the same shim.
    fn start_shim(&mut self, options: StartOpts) -> Result<String> {
        let spec =
            Spec::load(Path::new(".")).map_err(|error| Error::Other(format!("{error:#}")))?;
        let group = spec.sandbox_id().unwrap_or(&self.id);
        // The crate would replace a dead shim's socket too, but two shims could both do so.
        remove_if_dead(&socket_address(&options.address, &options.namespace, group))?;
        let (_, address) = containerd_shim::spawn(options, group, Vec::new())?;
        write_address(&address)?;
        Ok(address)
    }

    /// The VM and the mounts end with the shim. This removes its cgroup, its taps and its sockets.
    fn delete_shim(&mut self) -> Result<DeleteResponse> {
        let spec = Spec::load(Path::new("."));
        if let Ok(spec) = &spec
            && spec.sandbox_id().is_none_or(|id| id == self.id)
        {
            // The cgroup's removal comes first, since it waits for the VM to release the rest.
            if let Some(Ok(cgroup)) = spec.cgroup().map(Cgroup::named) {
                drop(cgroup);
            }
            // containerd logs this command's stderr.
            if let Some(Err(error)) = spec.network_namespace().map(turnstile_pod_network::clear) {
                eprintln!("cannot remove the pod's taps: {error}");
            }
            pod::remove_stale();
            remove_if_dead(&read_address().unwrap_or_default())?;
        }
        // This runs `poststop`, unless the shim has.
        drop(spec.and_then(|spec| Hooks::new(&self.id, &spec)));
        Ok(DeleteResponse {
            exit_status: KILLED,
            exited_at: Some(timestamp()?).into(),
            ..Default::default()
        })
    }

    fn wait(&mut self) {
        self.exit.wait();
        // The crate would look its name up in the bundle, which may have gone by now.
        if let Some(path) = socket_path(&self.socket)
            && let Err(error) = fs::remove_file(path)
        {
            log::warn!("cannot remove {}: {error}", path.display());
        }
    }

    fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        let address = env::var("TTRPC_ADDRESS").unwrap_or_default();
        Service::new(
            Events::start(publisher, address, self.namespace.clone()),
            Arc::clone(&self.exit),
        )
    }
}

fn socket_path(address: &str) -> Option<&Path> {
    address.strip_prefix("unix://").map(Path::new)
}

/// Leaves the socket of a shim that still serves other containers, or that has taken the name since.
fn remove_if_dead(address: &str) -> Result<()> {
    let Some(path) = socket_path(address) else { return Ok(()) };
    remove_if_abandoned(path)
        .map_err(|error| Error::Other(format!("cannot remove {}: {error}", path.display())))
}
