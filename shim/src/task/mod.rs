//! containerd's task API, version 2.

mod container;
mod error;
mod events;
mod input;
mod metrics;
mod output;
mod process;
mod stdio;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, RwLock, Weak};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::api::*;
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::ttrpc::Code;
use containerd_shim::{ExitSignal, Task, TtrpcContext as Call, TtrpcResult};
use turnstile_sys::lock;

use container::Container;
use error::StatusError;
pub use events::Events;
pub use process::KILLED;

use crate::pod::Pod;
use crate::spec::Spec;

pub struct Service {
    containers: Mutex<HashMap<String, Arc<Container>>>,
    /// The pod lasts as long as any of its containers. This is locked while one is created.
    pod: Mutex<Weak<Pod>>,
    /// Read-locked by each Delete, which a later Shutdown must not overtake.
    deletions: RwLock<()>,
    events: Events,
    exit: Arc<ExitSignal>,
}

impl Service {
    pub fn new(events: Events, exit: Arc<ExitSignal>) -> Self {
        Self {
            containers: Mutex::default(),
            pod: Mutex::default(),
            deletions: RwLock::default(),
            events,
            exit,
        }
    }

    fn add(&self, request: CreateTaskRequest) -> Result<u32> {
        let id = request.id.clone();
        let mut current = lock(&self.pod);
        ensure!(request.checkpoint.is_empty(), not_implemented());
        let is_new = !lock(&self.containers).contains_key(&id);
        ensure!(is_new, StatusError(Code::ALREADY_EXISTS, format!("there is a container {id}")));
        let spec = Spec::load(Path::new(&request.bundle))?;
        spec.check()?;
        let pod = match (current.upgrade(), spec.sandbox_id()) {
            (Some(pod), _) => {
                pod.check_member(&spec)?;
                pod
            }
            (None, Some(sandbox)) if sandbox != id => {
                bail!("its sandbox {sandbox} is not running")
            }
            (None, _) => Arc::new(Pod::start(&request, &spec)?),
        };
        *current = Arc::downgrade(&pod);
        let container = Container::create(request, &spec, pod, self.events.clone())?;
        let pid = container.pid();
        lock(&self.containers).insert(id, Arc::new(container));
        Ok(pid)
    }

    fn remove(&self, request: &DeleteRequest) -> Result<DeleteResponse> {
        let _under_way = self.deletions.read();
        if request.exec_id.is_empty() {
            // This is how containerd cancels a Create, which must end first.
            drop(lock(&self.pod));
        }
        let container = self.find(&request.id)?;
        let (exit_status, exited_at) = container.delete(&request.exec_id)?;
        let pid = container.pid();
        drop(container);
        if request.exec_id.is_empty() {
            let container = lock(&self.containers).remove(&request.id);
            // The container's devices are gone before another asks for them. The last takes the VM.
            let _no_creation = lock(&self.pod);
            drop(container);
        }
        Ok(DeleteResponse {
            pid,
            exit_status,
            exited_at: Some(exited_at).into(),
            ..Default::default()
        })
    }

    fn exit_if_idle(&self) {
        let _no_deletion = self.deletions.write();
        let _no_creation = lock(&self.pod);
        if lock(&self.containers).is_empty() {
            self.events.flush();
            self.exit.signal();
        }
    }

    fn find(&self, id: &str) -> Result<Arc<Container>> {
        let container = lock(&self.containers).get(id).cloned();
        container
            .with_context(|| StatusError(Code::NOT_FOUND, format!("there is no container {id}")))
    }
}

impl Task for Service {
    fn create(&self, _: &Call, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        let name = format!("Create bundle={} terminal={}", request.bundle, request.terminal);
        serve(&name, &request.id.clone(), "", || {
            Ok(CreateTaskResponse { pid: self.add(request)?, ..Default::default() })
        })
    }

    fn start(&self, _: &Call, request: StartRequest) -> TtrpcResult<StartResponse> {
        serve("Start", &request.id, &request.exec_id, || {
            let container = self.find(&request.id)?;
            container.start(&request.exec_id)?;
            Ok(StartResponse { pid: container.pid(), ..Default::default() })
        })
    }

    fn state(&self, _: &Call, request: StateRequest) -> TtrpcResult<StateResponse> {
        serve("State", &request.id, &request.exec_id, || {
            let container = self.find(&request.id)?;
            let process = container.process(&request.exec_id)?;
            let status = container.status(&process);
            let stdio = process.stdio.clone();
            let (exit_status, exited_at) = process.state().exit.clone().unzip();
            Ok(StateResponse {
                id: process.id.clone(),
                exec_id: request.exec_id.clone(),
                bundle: container.bundle.clone(),
                pid: container.pid(),
                status: status.into(),
                stdin: stdio.stdin,
                stdout: stdio.stdout,
                stderr: stdio.stderr,
                terminal: stdio.terminal,
                exit_status: exit_status.unwrap_or(0),
                exited_at: exited_at.into(),
                ..Default::default()
            })
        })
    }

    fn wait(&self, _: &Call, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        serve("Wait", &request.id, &request.exec_id, || {
            // A waiter must not hold the container, which could then not be dropped.
            let process = self.find(&request.id)?.process(&request.exec_id)?;
            let (exit_status, exited_at) = process.wait();
            Ok(WaitResponse {
                exit_status,
                exited_at: Some(exited_at).into(),
                ..Default::default()
            })
        })
    }

    fn kill(&self, _: &Call, request: KillRequest) -> TtrpcResult<Empty> {
        let KillRequest { id, exec_id, signal, all, .. } = request;
        let name = format!("Kill signal={signal} all={all}");
        perform(&name, &id, &exec_id, || self.find(&id)?.kill(&exec_id, signal, all))
    }

    fn delete(&self, call: &Call, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let outcome = serve("Delete", &request.id, &request.exec_id, || self.remove(&request));
        // containerd 1.6 hangs up without a Shutdown once it has given up on a Delete.
        if call.cancel_rx.try_recv().is_err_and(|error| error.is_disconnected()) {
            self.exit_if_idle();
        }
        outcome
    }

    fn exec(&self, _: &Call, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        perform("Exec", &request.id, &request.exec_id, || {
            self.find(&request.id)?.add_process(request.clone())
        })
    }

    fn close_io(&self, _: &Call, request: CloseIORequest) -> TtrpcResult<Empty> {
        perform("CloseIO", &request.id, &request.exec_id, || {
            let process = self.find(&request.id)?.process(&request.exec_id)?;
            if request.stdin {
                process.close_input();
            }
            Ok(())
        })
    }

    fn resize_pty(&self, _: &Call, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        perform("ResizePty", &request.id, &request.exec_id, || {
            let process = self.find(&request.id)?.process(&request.exec_id)?;
            let clamp = |size: u32| size.try_into().unwrap_or(u16::MAX);
            process.resize(clamp(request.height), clamp(request.width));
            Ok(())
        })
    }

    fn pause(&self, _: &Call, request: PauseRequest) -> TtrpcResult<Empty> {
        perform("Pause", &request.id, "", || self.find(&request.id)?.set_paused(true))
    }

    fn resume(&self, _: &Call, request: ResumeRequest) -> TtrpcResult<Empty> {
        perform("Resume", &request.id, "", || self.find(&request.id)?.set_paused(false))
    }

    fn pids(&self, _: &Call, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        serve("Pids", &request.id, "", || {
            let files = self.find(&request.id)?.read_cgroup(&["cgroup.procs"])?;
            let pids = files.values().flat_map(|text| text.lines()).flat_map(str::parse);
            let processes = pids.map(|pid| ProcessInfo { pid, ..Default::default() }).collect();
            Ok(PidsResponse { processes, ..Default::default() })
        })
    }

    fn stats(&self, _: &Call, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        serve("Stats", &request.id, "", || {
            let files = self.find(&request.id)?.read_cgroup(&metrics::FILES)?;
            let stats = Any {
                type_url: "io.containerd.cgroups.v2.Metrics".into(),
                value: metrics::from_files(&files).write_to_bytes()?,
                ..Default::default()
            };
            Ok(StatsResponse { stats: Some(stats).into(), ..Default::default() })
        })
    }

    fn update(&self, _: &Call, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        perform("Update", &request.id, "", || {
            self.find(&request.id)?.update(serde_json::from_slice(&request.resources.value)?)
        })
    }

    fn checkpoint(&self, _: &Call, request: CheckpointTaskRequest) -> TtrpcResult<Empty> {
        perform("Checkpoint", &request.id, "", || bail!(not_implemented()))
    }

    fn connect(&self, _: &Call, request: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        serve("Connect", &request.id, "", || {
            Ok(ConnectResponse {
                shim_pid: std::process::id(),
                task_pid: self.find(&request.id).map_or(0, |container| container.pid()),
                version: env!("CARGO_PKG_VERSION").into(),
                ..Default::default()
            })
        })
    }

    fn shutdown(&self, _: &Call, request: ShutdownRequest) -> TtrpcResult<Empty> {
        perform("Shutdown", &request.id, "", || {
            self.exit_if_idle();
            Ok(())
        })
    }
}

/// Serves the request `name`, and logs it and its outcome. The request's body is never logged,
/// since it may hold a process's environment.
fn serve<T>(
    name: &str,
    id: &str,
    exec_id: &str,
    work: impl FnOnce() -> Result<T>,
) -> TtrpcResult<T> {
    let request = format_args!("{name} id={id} exec_id={exec_id}");
    log::debug!("request: {request}");
    let outcome = work();
    match &outcome {
        Ok(_) => log::debug!("done: {request}"),
        Err(error) => log::debug!("failed: {request}: {error:#}"),
    }
    outcome.map_err(|error| error::to_ttrpc(&error))
}

/// Serves a request whose response is empty.
fn perform(
    name: &str,
    id: &str,
    exec_id: &str,
    work: impl FnOnce() -> Result<()>,
) -> TtrpcResult<Empty> {
    serve(name, id, exec_id, work).map(|()| Empty::new())
}

fn not_implemented() -> StatusError {
    StatusError(Code::UNIMPLEMENTED, "checkpoints are not implemented".into())
}
