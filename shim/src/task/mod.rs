//! containerd's task API, version 2.

mod container;
mod error;
mod events;
mod hooks;
mod input;
mod logger;
mod metrics;
mod output;
mod process;
mod registry;
mod stdio;

use std::sync::Arc;

use anyhow::{Result, bail};
use containerd_shim::api::*;
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::{ExitSignal, Task, TtrpcContext as Call, TtrpcResult};

use error::not_implemented;
pub use events::Events;
pub use hooks::Hooks;
pub use process::KILLED;
use registry::Registry;

pub struct Service {
    containers: Arc<Registry>,
}

impl Service {
    pub fn new(events: Events, exit: Arc<ExitSignal>) -> Self {
        Self { containers: Registry::start(events, exit) }
    }
}

impl Task for Service {
    fn create(&self, call: &Call, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        let name = format!("Create bundle={} terminal={}", request.bundle, request.terminal);
        let id = request.id.clone();
        let outcome = serve(&name, &id, "", || {
            Ok(CreateTaskResponse { pid: self.containers.add(request)?, ..Default::default() })
        });
        // containerd knows of no task whose Create it has given up on.
        if has_hung_up(call) {
            self.containers.discard(&id);
        }
        outcome
    }

    fn start(&self, _: &Call, request: StartRequest) -> TtrpcResult<StartResponse> {
        serve("Start", &request.id, &request.exec_id, || {
            let container = self.containers.find(&request.id)?;
            container.start(&request.exec_id)?;
            Ok(StartResponse { pid: container.pid(), ..Default::default() })
        })
    }

    fn state(&self, _: &Call, request: StateRequest) -> TtrpcResult<StateResponse> {
        serve("State", &request.id, &request.exec_id, || {
            let container = self.containers.find(&request.id)?;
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
            let process = self.containers.find(&request.id)?.process(&request.exec_id)?;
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
        perform(&name, &id, &exec_id, || self.containers.find(&id)?.kill(&exec_id, signal, all))
    }

    fn delete(&self, call: &Call, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let outcome =
            serve("Delete", &request.id, &request.exec_id, || self.containers.remove(&request));
        // containerd 1.6 hangs up without a Shutdown once it has given up on a Delete.
        if has_hung_up(call) {
            self.containers.exit_if_idle();
        }
        outcome
    }

    fn exec(&self, _: &Call, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        perform("Exec", &request.id, &request.exec_id, || {
            self.containers.find(&request.id)?.add_process(request.clone())
        })
    }

    fn close_io(&self, _: &Call, request: CloseIORequest) -> TtrpcResult<Empty> {
        perform("CloseIO", &request.id, &request.exec_id, || {
            let process = self.containers.find(&request.id)?.process(&request.exec_id)?;
            if request.stdin {
                process.close_input();
            }
            Ok(())
        })
    }

    fn resize_pty(&self, _: &Call, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        perform("ResizePty", &request.id, &request.exec_id, || {
            let process = self.containers.find(&request.id)?.process(&request.exec_id)?;
            let clamp = |size: u32| size.try_into().unwrap_or(u16::MAX);
            process.resize(clamp(request.height), clamp(request.width));
            Ok(())
        })
    }

    fn pause(&self, _: &Call, request: PauseRequest) -> TtrpcResult<Empty> {
        perform("Pause", &request.id, "", || self.containers.find(&request.id)?.set_paused(true))
    }

    fn resume(&self, _: &Call, request: ResumeRequest) -> TtrpcResult<Empty> {
        perform("Resume", &request.id, "", || self.containers.find(&request.id)?.set_paused(false))
    }

    fn pids(&self, _: &Call, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        serve("Pids", &request.id, "", || {
            let pids = self.containers.find(&request.id)?.pids()?.into_iter();
            let processes = pids.map(|pid| ProcessInfo { pid, ..Default::default() }).collect();
            Ok(PidsResponse { processes, ..Default::default() })
        })
    }

    fn stats(&self, _: &Call, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        serve("Stats", &request.id, "", || {
            let files = self.containers.find(&request.id)?.read_cgroup(&metrics::FILES)?;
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
            self.containers
                .find(&request.id)?
                .update(serde_json::from_slice(&request.resources.value)?)
        })
    }

    fn checkpoint(&self, _: &Call, request: CheckpointTaskRequest) -> TtrpcResult<Empty> {
        perform("Checkpoint", &request.id, "", || bail!(not_implemented()))
    }

    fn connect(&self, _: &Call, request: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        serve("Connect", &request.id, "", || {
            Ok(ConnectResponse {
                shim_pid: std::process::id(),
                task_pid: self.containers.find(&request.id).map_or(0, |container| container.pid()),
                version: env!("CARGO_PKG_VERSION").into(),
                ..Default::default()
            })
        })
    }

    fn shutdown(&self, _: &Call, request: ShutdownRequest) -> TtrpcResult<Empty> {
        perform("Shutdown", &request.id, "", || {
            self.containers.exit_if_idle();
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

fn has_hung_up(call: &Call) -> bool {
    call.cancel_rx.try_recv().is_err_and(|error| error.is_disconnected())
}
