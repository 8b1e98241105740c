//! containerd's task API, version 2.

mod container;
mod events;
mod metrics;
mod output;
mod process;
mod stdio;

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, RwLock, Weak};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::*;
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::ttrpc::{self, Code};
use containerd_shim::{ExitSignal, Task, TtrpcContext as Call, TtrpcResult};

use container::Container;
pub use events::Events;

use crate::lock;
use crate::pod::Pod;
use crate::spec::Spec;

/// The status of a process whose VM or shim has died, or whose output was cut short.
pub const KILLED: u32 = 128 + 9;

/// The status of a container whose data did not all reach the host, as for `turnstile` itself.
const SYNC_FAILED: u32 = 125;

/// An error that containerd tells from others by its code.
#[derive(Debug)]
struct StatusError(Code, String);

pub struct Service {
    containers: Mutex<HashMap<String, Arc<Container>>>,
    /// It lasts as long as any of its containers. Locked while one is created.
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
        let (id, mut current) = (request.id.clone(), lock(&self.pod));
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
                anyhow::bail!("its sandbox {sandbox} is not running")
            }
            (None, _) => Arc::new(Pod::start(&request, &spec)?),
        };
        *current = Arc::downgrade(&pod);
        let container = Container::create(request, &spec, pod, self.events.clone())?;
        let pid = container.pid();
        lock(&self.containers).insert(id, Arc::new(container));
        Ok(pid)
    }

    fn remove(&self, request: &DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let _under_way = self.deletions.read();
        if request.exec_id.is_empty() {
            // This is how containerd cancels a Create, which must end first.
            drop(lock(&self.pod));
        }
        let process = self.with(&request.id, |container| container.delete(&request.exec_id))?;
        if request.exec_id.is_empty() {
            let container = lock(&self.containers).remove(&request.id);
            // Its devices are gone before another container asks for them. The last one takes the VM.
            let _no_creation = lock(&self.pod);
            drop(container);
        }
        let (pid, (exit_status, exited_at)) = (process.identity.pid, process.wait());
        Ok(DeleteResponse {
            pid,
            exit_status,
            exited_at: Some(exited_at).into(),
            ..Default::default()
        })
    }

    fn exit_if_idle(&self) {
        let (_no_deletion, _no_creation) = (self.deletions.write(), lock(&self.pod));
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

    fn with<T>(&self, id: &str, work: impl FnOnce(&Container) -> Result<T>) -> TtrpcResult<T> {
        reply(self.find(id).and_then(|container| work(&container)))
    }

    fn perform(&self, id: &str, work: impl FnOnce(&Container) -> Result<()>) -> TtrpcResult<Empty> {
        self.with(id, work).map(|()| Empty::new())
    }
}

impl Task for Service {
    fn create(&self, _: &Call, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        reply(self.add(request)).map(|pid| CreateTaskResponse { pid, ..Default::default() })
    }

    fn start(&self, _: &Call, request: StartRequest) -> TtrpcResult<StartResponse> {
        self.with(&request.id, |container| {
            container.start(&request.exec_id)?;
            Ok(StartResponse { pid: container.pid(), ..Default::default() })
        })
    }

    fn state(&self, _: &Call, request: StateRequest) -> TtrpcResult<StateResponse> {
        self.with(&request.id, |container| {
            let process = container.process(&request.exec_id)?;
            let (status, stdio) = (container.status(&process), process.stdio.clone());
            let (exit_status, exited_at) = process.state().exit.clone().unzip();
            Ok(StateResponse {
                id: if request.exec_id.is_empty() { &request.id } else { &request.exec_id }.clone(),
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
        // Without the container, which a waiter must not keep from going.
        let process = self.with(&request.id, |container| container.process(&request.exec_id))?;
        let (exit_status, exited_at) = process.wait();
        Ok(WaitResponse { exit_status, exited_at: Some(exited_at).into(), ..Default::default() })
    }

    fn kill(&self, _: &Call, request: KillRequest) -> TtrpcResult<Empty> {
        self.perform(&request.id, |container| {
            container.kill(&request.exec_id, request.signal, request.all)
        })
    }

    fn delete(&self, call: &Call, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let outcome = self.remove(&request);
        // containerd 1.6 hangs up without a Shutdown once it has given up on a Delete.
        if call.cancel_rx.try_recv().is_err_and(|error| error.is_disconnected()) {
            self.exit_if_idle();
        }
        outcome
    }

    fn exec(&self, _: &Call, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        self.perform(&request.id.clone(), |container| container.add(request))
    }

    fn close_io(&self, _: &Call, request: CloseIORequest) -> TtrpcResult<Empty> {
        self.perform(&request.id, |container| {
            let process = container.process(&request.exec_id)?;
            request.stdin.then(|| process.close_input());
            Ok(())
        })
    }

    fn resize_pty(&self, _: &Call, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        let process = self.with(&request.id, |container| container.process(&request.exec_id))?;
        let [rows, columns] =
            [request.height, request.width].map(|it| it.try_into().unwrap_or(u16::MAX));
        process.resize(rows, columns);
        Ok(Empty::new())
    }

    fn pause(&self, _: &Call, request: PauseRequest) -> TtrpcResult<Empty> {
        self.perform(&request.id, |container| container.set_paused(true))
    }

    fn resume(&self, _: &Call, request: ResumeRequest) -> TtrpcResult<Empty> {
        self.perform(&request.id, |container| container.set_paused(false))
    }

    fn pids(&self, _: &Call, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        let files = self.with(&request.id, |container| container.read_cgroup(&["cgroup.procs"]))?;
        let pids = files.values().flat_map(|text| text.lines()).filter_map(|pid| pid.parse().ok());
        let processes = pids.map(|pid| ProcessInfo { pid, ..Default::default() }).collect();
        Ok(PidsResponse { processes, ..Default::default() })
    }

    fn stats(&self, _: &Call, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        self.with(&request.id, |container| {
            let value =
                metrics::from_files(&container.read_cgroup(&metrics::FILES)?).write_to_bytes()?;
            let stats = Any {
                type_url: "io.containerd.cgroups.v2.Metrics".into(),
                value,
                ..Default::default()
            };
            Ok(StatsResponse { stats: Some(stats).into(), ..Default::default() })
        })
    }

    fn update(&self, _: &Call, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        self.perform(&request.id, |container| {
            container.update(serde_json::from_slice(&request.resources.value)?)
        })
    }

    fn checkpoint(&self, _: &Call, _: CheckpointTaskRequest) -> TtrpcResult<Empty> {
        reply(Err(not_implemented().into()))
    }

    fn connect(&self, _: &Call, request: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.find(&request.id).map_or(0, |container| container.pid()),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    fn shutdown(&self, _: &Call, _: ShutdownRequest) -> TtrpcResult<Empty> {
        self.exit_if_idle();
        Ok(Empty::new())
    }
}

fn not_implemented() -> StatusError {
    StatusError(Code::UNIMPLEMENTED, "checkpoints are not implemented".into())
}

fn reply<T>(result: Result<T>) -> TtrpcResult<T> {
    result.map_err(|error| {
        let code = error.downcast_ref().map_or(Code::UNKNOWN, |StatusError(code, _)| *code);
        ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
    })
}

impl fmt::Display for StatusError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.1)
    }
}

impl std::error::Error for StatusError {}
