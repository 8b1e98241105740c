//! One container, and the changes of state that containerd may ask of its processes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::api::{CreateTaskRequest, ExecProcessRequest, Status};
use containerd_shim::protos::events::task::*;
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use containerd_shim::protos::ttrpc::Code;
use serde_json::Value;
use turnstile_sys::lock;

use super::error::StatusError;
use super::events::Events;
use super::hooks::Hooks;
use super::process::TaskProcess;
use crate::guest::protocol::{CgroupFiles, PodRequest, ProcessEntry};
use crate::pod::{ContainerResources, Pod};
use crate::spec::{self, ProcessDefaults, Spec};
use crate::stand_in;

pub struct Container {
    pub bundle: String,
    first: Arc<TaskProcess>,
    execs: Mutex<HashMap<String, Arc<TaskProcess>>>,
    events: Events,
    resources: ContainerResources,
    pod: Arc<Pod>,
    defaults: ProcessDefaults,
    /// Whether its client looks the PIDs of its processes up on the host.
    needs_stand_ins: bool,
    /// This is last, since `poststop` follows the end of all the rest.
    hooks: Hooks,
}

impl Container {
    pub fn create(
        request: CreateTaskRequest,
        spec: &Spec,
        hooks: Hooks,
        pod: Arc<Pod>,
        events: Events,
    ) -> Result<Self> {
        let resources = pod.add_container(&request, spec)?;
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } = request;
        let stdio = TaskIO { stdin, stdout, stderr, terminal, ..Default::default() };
        let first = TaskProcess::new(&id, &id, stdio.clone(), None, events.clone());

        let transition = lock(&first.transition);
        let defaults = spec.process_defaults();
        first.launch(&pod, &resources, defaults.oom_score_adj)?;
        if let Some(pid) = first.guest_pid() {
            resources.member.set_guest_pid(pid);
        }
        events.send(TaskCreate {
            container_id: id,
            bundle: bundle.clone(),
            rootfs,
            io: Some(stdio).into(),
            pid: resources.member.pid,
            ..Default::default()
        });
        drop(transition);
        let needs_stand_ins = &*events.namespace == "moby"
            || spec.annotations().keys().any(|key| key.starts_with("nerdctl/"));
        let execs = Mutex::default();
        Ok(Self { bundle, first, execs, events, resources, pod, defaults, needs_stand_ins, hooks })
    }

    pub fn pid(&self) -> u32 {
        self.resources.member.pid
    }

    /// An empty `exec_id` names the first process.
    pub fn process(&self, exec_id: &str) -> Result<Arc<TaskProcess>> {
        if exec_id.is_empty() {
            return Ok(Arc::clone(&self.first));
        }
        let process = lock(&self.execs).get(exec_id).cloned();
        process
            .with_context(|| StatusError(Code::NOT_FOUND, format!("there is no process {exec_id}")))
    }

    /// A container pauses with all its processes.
    pub fn status(&self, process: &TaskProcess) -> Status {
        let own = process.state().status;
        let first = self.first.state().status;
        if own == Status::RUNNING && first == Status::PAUSED { first } else { own }
    }

    pub fn add_process(&self, request: ExecProcessRequest) -> Result<()> {
        let ExecProcessRequest { id, exec_id, stdin, stdout, stderr, terminal, spec, .. } = request;
        let mut process: Value =
            serde_json::from_slice(&spec.value).context("cannot read the process")?;
        spec::check_process(&process)?;
        self.defaults.apply(&mut process);
        require_status(&self.first, &[Status::CREATED, Status::RUNNING], "take a new process")?;
        let mut execs = lock(&self.execs);
        let Entry::Vacant(place) = execs.entry(exec_id.clone()) else {
            bail!(StatusError(Code::ALREADY_EXISTS, format!("there is a process {exec_id}")));
        };
        let stdio = TaskIO { stdin, stdout, stderr, terminal, ..Default::default() };
        let process = Some(process.to_string());
        place.insert(TaskProcess::new(&id, &exec_id, stdio, process, self.events.clone()));
        self.events.send(TaskExecAdded { container_id: id, exec_id, ..Default::default() });
        Ok(())
    }

    pub fn start(&self, exec_id: &str) -> Result<()> {
        let process = self.process(exec_id)?;
        let _transition = lock(&process.transition);
        require_status(&process, &[Status::CREATED], "start")?;
        let container_id = process.container_id.clone();
        let pid = self.pid();
        if exec_id.is_empty() {
            self.pod.network.refresh()?;
            process.connect_input()?;
            self.pod.client.request(&PodRequest::Start(self.name()))?;
            self.hooks.run_after_start(pid);
            self.events.send(TaskStart { container_id, pid, ..Default::default() });
        } else {
            process.launch(&self.pod, &self.resources, self.defaults.oom_score_adj)?;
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
        let pid = process.guest_pid().context(StatusError(
            Code::FAILED_PRECONDITION,
            "the process has not started".into(),
        ))?;
        ensure!(
            process.state().exit.is_none(),
            StatusError(Code::NOT_FOUND, "process already finished".into())
        );
        let signal = signal.cast_signed();
        if signal == libc::SIGKILL {
            process.set_output_deadline();
            if exec_id.is_empty() {
                process.enforce_exit(self.pod.client.vm.kill_handle.clone())?;
            }
        }
        let request = if all && exec_id.is_empty() {
            PodRequest::SignalAll { container: self.name(), signal }
        } else if process.state().has_ended {
            return Ok(());
        } else {
            PodRequest::Signal { pid, signal }
        };
        self.pod.client.request(&request)
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        let _transition = lock(&self.first.transition);
        let container_id = self.first.container_id.clone();
        if is_paused {
            require_status(&self.first, &[Status::RUNNING], "pause")?;
            self.pod.client.request(&PodRequest::Pause(self.name()))?;
            self.events.send(TaskPaused { container_id, ..Default::default() });
        } else {
            require_status(&self.first, &[Status::PAUSED], "resume")?;
            self.pod.client.request(&PodRequest::Resume(self.name()))?;
            self.events.send(TaskResumed { container_id, ..Default::default() });
        }
        self.first.state().status = if is_paused { Status::PAUSED } else { Status::RUNNING };
        Ok(())
    }

    pub fn update(&self, mut resources: Value) -> Result<()> {
        spec::resources_in_guest(&mut resources);
        let Pod { client, sizer, .. } = &*self.pod;
        let name = self.name();
        let old = sizer.demand_of(&name);
        let new = old.updated(&resources);
        let resize = |demand| if new == old { Ok(()) } else { sizer.set(client, &name, demand) };
        let request =
            PodRequest::Update { container: self.name(), resources: resources.to_string() };
        let outcome = resize(new).and_then(|()| client.request(&request));
        if outcome.is_err() {
            // The first error is the one that explains.
            let _ = resize(old);
        }
        outcome
    }

    /// The guest's PIDs of its processes, or those of their stand-ins.
    pub fn pids(&self) -> Result<Vec<u32>> {
        let processes: Vec<ProcessEntry> =
            self.pod.client.query(&PodRequest::ListProcesses(self.name()))?;
        if self.needs_stand_ins {
            return stand_in::start(&processes);
        }
        Ok(processes.iter().map(|process| process.pid).collect())
    }

    pub fn read_cgroup(&self, files: &[&str]) -> Result<CgroupFiles> {
        let files = files.iter().map(|name| name.to_string()).collect();
        self.pod.client.query(&PodRequest::ReadCgroup { container: self.name(), files })
    }

    /// Returns the status and the time of the exit.
    pub fn delete(&self, exec_id: &str) -> Result<(u32, Timestamp)> {
        let process = self.process(exec_id)?;
        require_status(&process, &[Status::CREATED, Status::STOPPED], "be deleted")?;
        if !exec_id.is_empty() {
            let exit = process.delete();
            lock(&self.execs).remove(exec_id);
            return Ok(exit);
        }
        // The container goes even if its guest has died, or is about to.
        if let Err(error) = self.pod.client.request(&PodRequest::Delete(self.name())) {
            log::warn!("the guest did not delete {}: {error:#}", process.container_id);
        }
        self.delete_execs();
        let (exit_status, exited_at) = process.delete();
        self.events.send(TaskDelete {
            container_id: process.container_id.clone(),
            pid: self.pid(),
            exit_status,
            exited_at: Some(exited_at.clone()).into(),
            ..Default::default()
        });
        Ok((exit_status, exited_at))
    }

    /// Deletes all at once, so that the readers' timeouts do not add up.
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
        self.resources.member.name.clone()
    }
}

fn require_status(process: &TaskProcess, allowed: &[Status], action: &str) -> Result<()> {
    let status = process.state().status;
    let problem = format!("a process that is {status:?} cannot {action}").to_lowercase();
    ensure!(allowed.contains(&status), StatusError(Code::FAILED_PRECONDITION, problem));
    Ok(())
}
