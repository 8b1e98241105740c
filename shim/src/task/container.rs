//! One container, and the changes of state that containerd may ask of its processes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, ensure};
use containerd_shim::api::{CreateTaskRequest, ExecProcessRequest, Status};
use containerd_shim::protos::events::task::*;
use containerd_shim::protos::ttrpc::Code;
use serde_json::Value;

use super::process::{Identity, TaskProcess};
use super::stdio::Stdio;
use super::{Events, StatusError};
use crate::guest::{Files, PodRequest};
use crate::lock;
use crate::pod::{ContainerResources, Pod};
use crate::spec::{self, Spec};

pub struct Container {
    pub bundle: String,
    first: Arc<TaskProcess>,
    execs: Mutex<HashMap<String, Arc<TaskProcess>>>,
    events: Events,
    resources: ContainerResources,
    pod: Arc<Pod>,
}

impl Container {
    pub fn create(
        request: CreateTaskRequest,
        spec: &Spec,
        pod: Arc<Pod>,
        events: Events,
    ) -> Result<Self> {
        let resources = pod.admit(&request, spec)?;
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } = request;
        let stdio = Stdio {
            stdin: stdin.clone(),
            stdout: stdout.clone(),
            stderr: stderr.clone(),
            terminal,
        };
        let identity =
            Identity { container_id: id.clone(), exec_id: String::new(), pid: pod.pid() };
        let first = TaskProcess::new(identity, stdio, None, events.clone());

        let turn = lock(&first.turn);
        first.launch(&pod, &resources)?;
        events.send(TaskCreate {
            container_id: id,
            bundle: bundle.clone(),
            rootfs,
            io: Some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into(),
            pid: pod.pid(),
            ..Default::default()
        });
        drop(turn);
        Ok(Self { bundle, first, execs: Mutex::default(), events, resources, pod })
    }

    pub fn pid(&self) -> u32 {
        self.pod.pid()
    }

    /// An empty `exec_id` is the first process's.
    pub fn process(&self, exec_id: &str) -> Result<Arc<TaskProcess>> {
        let process = if exec_id.is_empty() {
            Some(Arc::clone(&self.first))
        } else {
            lock(&self.execs).get(exec_id).cloned()
        };
        process
            .with_context(|| StatusError(Code::NOT_FOUND, format!("there is no process {exec_id}")))
    }

    /// A container pauses with all its processes.
    pub fn status(&self, process: &TaskProcess) -> Status {
        let own = process.state().status;
        let first = self.first.state().status;
        if own == Status::RUNNING && first == Status::PAUSED { first } else { own }
    }

    pub fn add(&self, request: ExecProcessRequest) -> Result<()> {
        let ExecProcessRequest { id, exec_id, stdin, stdout, stderr, terminal, spec, .. } = request;
        let process: Value =
            serde_json::from_slice(&spec.value).context("cannot read the process")?;
        spec::check_process(&process)?;
        expect(&self.first, &[Status::CREATED, Status::RUNNING], "take a new process")?;
        let mut execs = lock(&self.execs);
        let Entry::Vacant(place) = execs.entry(exec_id.clone()) else {
            return Err(
                StatusError(Code::ALREADY_EXISTS, format!("there is a process {exec_id}")).into()
            );
        };
        let identity =
            Identity { container_id: id.clone(), exec_id: exec_id.clone(), pid: self.pid() };
        let stdio = Stdio { stdin, stdout, stderr, terminal };
        place.insert(TaskProcess::new(identity, stdio, Some(process), self.events.clone()));
        self.events.send(TaskExecAdded { container_id: id, exec_id, ..Default::default() });
        Ok(())
    }

    pub fn start(&self, exec_id: &str) -> Result<()> {
        let process = self.process(exec_id)?;
        let _turn = lock(&process.turn);
        expect(&process, &[Status::CREATED], "start")?;
        let (container_id, pid) = (process.identity.container_id.clone(), self.pid());
        if exec_id.is_empty() {
            self.pod.check_network()?;
            process.connect_input()?;
            self.pod.order(&PodRequest::Start(self.name()))?;
            self.events.send(TaskStart { container_id, pid, ..Default::default() });
        } else {
            process.launch(&self.pod, &self.resources)?;
            process.connect_input()?;
            self.events.send(TaskExecStarted {
                container_id,
                exec_id: exec_id.into(),
                pid,
                ..Default::default()
            });
        }
        process.state().status = Status::RUNNING;
        Ok(())
    }

    pub fn kill(&self, exec_id: &str, signal: u32, all: bool) -> Result<()> {
        let process = self.process(exec_id)?;
        let pid = process
            .guest_pid()
            .context(StatusError(Code::FAILED_PRECONDITION, "it has not started".into()))?;
        ensure!(
            process.state().exit.is_none(),
            StatusError(Code::NOT_FOUND, "process already finished".into())
        );
        let signal = signal.cast_signed();
        if signal == libc::SIGKILL {
            process.set_output_deadline();
            if exec_id.is_empty() {
                process.insist_on_exit(self.pod.kill_handle())?;
            }
        }
        let order = if all && exec_id.is_empty() {
            PodRequest::SignalAll { container: self.name(), signal }
        } else if process.state().has_ended {
            return Ok(());
        } else {
            PodRequest::Signal { pid, signal }
        };
        self.pod.order(&order).map(drop)
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        let _turn = lock(&self.first.turn);
        let container_id = self.first.identity.container_id.clone();
        if is_paused {
            expect(&self.first, &[Status::RUNNING], "pause")?;
            self.pod.order(&PodRequest::Pause(self.name()))?;
            self.events.send(TaskPaused { container_id, ..Default::default() });
        } else {
            expect(&self.first, &[Status::PAUSED], "resume")?;
            self.pod.order(&PodRequest::Resume(self.name()))?;
            self.events.send(TaskResumed { container_id, ..Default::default() });
        }
        self.first.state().status = if is_paused { Status::PAUSED } else { Status::RUNNING };
        Ok(())
    }

    pub fn update(&self, mut resources: Value) -> Result<()> {
        spec::resources_in_guest(&mut resources);
        self.pod.order(&PodRequest::Update { container: self.name(), resources }).map(drop)
    }

    pub fn read_cgroup(&self, files: &[&str]) -> Result<Files> {
        let files = files.iter().map(|name| name.to_string()).collect();
        self.pod.order(&PodRequest::ReadCgroup { container: self.name(), files })
    }

    /// Returns the process, which has ended.
    pub fn delete(&self, exec_id: &str) -> Result<Arc<TaskProcess>> {
        let process = self.process(exec_id)?;
        expect(&process, &[Status::CREATED, Status::STOPPED], "be deleted")?;
        if !exec_id.is_empty() {
            process.delete();
            lock(&self.execs).remove(exec_id);
            return Ok(process);
        }
        // With a guest that has died, or that is about to, the container goes all the same.
        if let Err(error) = self.pod.order(&PodRequest::Delete(self.name())) {
            log::warn!("the guest did not delete {}: {error:#}", process.identity.container_id);
        }
        self.delete_execs();
        let (exit_status, exited_at) = process.delete();
        self.events.send(TaskDelete {
            container_id: process.identity.container_id.clone(),
            pid: self.pid(),
            exit_status,
            exited_at: Some(exited_at).into(),
            ..Default::default()
        });
        Ok(process)
    }

    /// All at once, so that the readers' timeouts do not add up.
    fn delete_execs(&self) {
        let execs: Vec<_> = lock(&self.execs).values().cloned().collect();
        thread::scope(|scope| {
            for exec in &execs {
                let delete = || {
                    exec.set_output_deadline();
                    exec.wait_for_client();
                    exec.delete();
                };
                if thread::Builder::new().spawn_scoped(scope, delete).is_err() {
                    delete();
                }
            }
        });
        lock(&self.execs).clear();
    }

    fn name(&self) -> String {
        self.resources.name.clone()
    }
}

fn expect(process: &TaskProcess, allowed: &[Status], action: &str) -> Result<()> {
    let status = process.state().status;
    let problem = format!("a process that is {status:?} cannot {action}").to_lowercase();
    ensure!(allowed.contains(&status), StatusError(Code::FAILED_PRECONDITION, problem));
    Ok(())
}
