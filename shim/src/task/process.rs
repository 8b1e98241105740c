//! One process of a container's: its first, or one that was added.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use containerd_shim::api::Status;
use containerd_shim::protos::events::task::{TaskExit, TaskIO, TaskOOM};
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use turnstile_sys::lock;

use super::events::Events;
use super::input::Input;
use super::logger::{self, Logger};
use super::output::{Output, Progress, READER_TIMEOUT};
use super::stdio::Sink;
use crate::guest::protocol::{ProcessConfig, ProcessEvent};
use crate::pod::{ContainerResources, Pod};
use crate::rpc;
use crate::vm::{GUEST_TIMEOUT, KillHandle};

/// The status of a process whose VM or shim has died, or whose output was cut short.
pub const KILLED: u32 = 128 + 9;

/// The status of a container whose data did not all reach the host, as for `turnstile` itself.
const SYNC_FAILED: u32 = 125;

/// The least time between two OOM events, so that a guest cannot flood containerd with them.
const OOM_INTERVAL: Duration = Duration::from_secs(1);

/// How long a client has to delete a process of which it has read the output, before the process
/// goes with its container.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct TaskProcess {
    pub container_id: String,
    /// The ID in events: the exec's, or the container's for the first process.
    pub id: String,
    pub stdio: TaskIO,
    /// The OCI process as JSON, unless this is the container's first.
    exec: Option<String>,
    agent: OnceLock<Agent>,
    state: Mutex<State>,
    changed: Condvar,
    /// Held across a change and its event, so that no exit is published before the start.
    pub transition: Mutex<()>,
    events: Events,
}

/// The connections to the process's agent in the guest.
struct Agent {
    guest_pid: i32,
    input: Arc<Input>,
    output: Output,
    events: UnixStream,
}

#[derive(Default)]
pub struct State {
    pub status: Status,
    pub exit: Option<(u32, Timestamp)>,
    /// Whether the process has gone in the guest, where its ID may then be another's. `exit`
    /// follows when its output has been read.
    pub has_ended: bool,
    is_input_closed: bool,
    /// Keeps the input from ending until containerd says that it has.
    input_writer: Option<File>,
    is_deleted: bool,
}

impl TaskProcess {
    pub fn new(
        container_id: &str,
        id: &str,
        stdio: TaskIO,
        exec: Option<String>,
        events: Events,
    ) -> Arc<Self> {
        Arc::new(Self {
            container_id: container_id.into(),
            id: id.into(),
            stdio,
            exec,
            agent: OnceLock::new(),
            state: Mutex::new(State { status: Status::CREATED, ..State::default() }),
            changed: Condvar::new(),
            transition: Mutex::default(),
            events,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn guest_pid(&self) -> Option<i32> {
        self.agent.get().map(|agent| agent.guest_pid)
    }

    /// Creates the container, or adds this process to it.
    pub fn launch(
        self: &Arc<Self>,
        pod: &Pod,
        container: &ContainerResources,
        oom_score_adj: i64,
    ) -> Result<()> {
        let (logger, [stdout, stderr]) = self.open_sinks()?;
        let (guest_pid, [input, output, events]) = pod.client.start_process(ProcessConfig {
            container: container.member.name.clone(),
            exec: self.exec.clone(),
            oom_score_adj,
            has_stdin: !self.stdio.stdin.is_empty(),
            has_terminal: self.stdio.terminal,
            writable_mounts: match self.exec {
                Some(_) => Vec::new(),
                None => container.writable_mounts.clone(),
            },
        })?;
        log::debug!("{} is process {guest_pid} of the guest", self.id);
        let agent =
            Agent { guest_pid, input: Input::new(input), output: Output::new(output), events };
        self.agent.get_or_init(|| agent);
        let vm_pid = container.member.pid;
        let started = self
            .in_background(move |process, agent| {
                if let Err(error) = agent.output.deliver(stdout, stderr) {
                    log::warn!("output of {} is lost: {error:#}", process.id);
                }
                drop(logger);
            })
            .and_then(|()| self.in_background(move |process, agent| process.follow(agent, vm_pid)));
        if started.is_err() {
            // No thread is there to hear of the exit.
            self.hang_up();
            self.set_exit(KILLED, Timestamp::now());
        }
        started.context("cannot start a thread for the process")
    }

    fn open_sinks(&self) -> Result<(Option<Logger>, [Sink; 2])> {
        let TaskIO { stdout, stderr, .. } = &self.stdio;
        if !stdout.starts_with(logger::SCHEME) {
            return Ok((None, [Sink::open(stdout)?, Sink::open(stderr)?]));
        }
        let (logger, sinks) = Logger::start(stdout, &self.events.namespace, &self.container_id)?;
        Ok((Some(logger), sinks))
    }

    /// This must wait for the start: `ctr` misses the end of an input that is read during Create.
    pub fn connect_input(&self) -> Result<()> {
        let name = &self.stdio.stdin;
        if let Some(agent) = self.agent.get()
            && !name.is_empty()
        {
            let writer = Arc::clone(&agent.input).forward(name, agent.events.try_clone()?);
            let writer = writer.with_context(|| format!("cannot open {name}"))?;
            let mut state = self.state();
            if !state.is_input_closed {
                state.input_writer = Some(writer);
            }
        }
        Ok(())
    }

    pub fn close_input(&self) {
        let mut state = self.state();
        state.is_input_closed = true;
        state.input_writer = None;
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        if let Some(agent) = self.agent.get() {
            agent.input.resize(rows, columns);
        }
    }

    pub fn wait(&self) -> (u32, Timestamp) {
        let state = self.changed.wait_while(self.state(), |state| state.exit.is_none());
        state.unwrap_or_else(PoisonError::into_inner).exit.clone().unwrap_or_default()
    }

    /// Ends the VM unless the process exits in time. A hostile guest would say that it has killed a
    /// process, and never that the process has ended.
    pub fn enforce_exit(self: &Arc<Self>, vm: KillHandle) -> io::Result<()> {
        self.in_background(move |process, _| {
            // The last sync and the output take some of this time.
            if !process.wait_until(2 * GUEST_TIMEOUT, |state| state.exit.is_some()) {
                vm.kill("a process has outlived SIGKILL");
            }
        })
    }

    /// From now on, a reader that takes no output holds up the exit only for a while.
    pub fn set_output_deadline(&self) {
        if let Some(agent) = self.agent.get() {
            agent.output.set_deadline();
        }
    }

    /// Lets the client of a process that is about to go with its container finish. `ctr` drops the
    /// output that it has yet to print if it cannot delete the process itself.
    pub fn wait_for_client(&self) {
        let Some(agent) = self.agent.get() else { return };
        if agent.output.wait() == Progress::NoReader {
            return;
        }
        self.wait_until(READER_TIMEOUT, |state| state.exit.is_some());
        if agent.output.had_reader() {
            self.wait_until(CLIENT_TIMEOUT, |state| state.is_deleted);
        }
    }

    /// Lets a reader that is still there have all the output, and gives up the rest.
    pub fn delete(&self) -> (u32, Timestamp) {
        match self.agent.get() {
            Some(agent) => {
                agent.output.set_deadline();
                agent.output.wait();
                self.hang_up();
            }
            None => self.set_exit(0, Timestamp::now()),
        }
        self.close_input();
        self.state().is_deleted = true;
        self.changed.notify_all();
        self.wait()
    }

    fn hang_up(&self) {
        if let Some(agent) = self.agent.get() {
            agent.output.abandon();
            agent.input.hang_up();
            rpc::hang_up(&agent.events);
        }
    }

    /// Waits for the process's end and for its output, and then publishes the exit.
    fn follow(&self, agent: &Agent, vm_pid: u32) {
        let mut status = self.receive_status(agent);
        log::debug!("{} has ended in the guest with status {status}", self.id);
        self.state().has_ended = true;
        // Without the buffers on the way, the process would have been cut off while it wrote.
        if agent.output.wait() == Progress::Lost && status == 0 {
            status = KILLED;
        }
        let _transition = lock(&self.transition);
        let exited_at = Timestamp::now();
        self.events.send(TaskExit {
            container_id: self.container_id.clone(),
            id: self.id.clone(),
            pid: vm_pid,
            exit_status: status,
            exited_at: Some(exited_at.clone()).into(),
            ..Default::default()
        });
        self.set_exit(status, exited_at);
    }

    /// Publishes the OOM kills that come before the status.
    fn receive_status(&self, agent: &Agent) -> u32 {
        let mut last_oom: Option<Instant> = None;
        loop {
            match rpc::receive(&agent.events) {
                Ok(ProcessEvent::Exited(status)) => return status.into(),
                Ok(ProcessEvent::SyncFailed(cause)) => {
                    log::warn!("data of {} is lost: {cause}", self.container_id);
                    return SYNC_FAILED;
                }
                Ok(ProcessEvent::OutOfMemory) => {
                    if last_oom.is_none_or(|at| at.elapsed() >= OOM_INTERVAL) {
                        last_oom = Some(Instant::now());
                        let container_id = self.container_id.clone();
                        self.events.send(TaskOOM { container_id, ..Default::default() });
                    }
                }
                // The VM has died, and the process with it.
                Err(_) => return KILLED,
            }
        }
    }

    fn set_exit(&self, status: u32, at: Timestamp) {
        let mut state = self.state();
        state.status = Status::STOPPED;
        state.exit.get_or_insert((status, at));
        self.changed.notify_all();
    }

    /// Returns whether `is_done` has come true within `timeout`.
    fn wait_until(&self, timeout: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.state(), timeout, |it| !is_done(it));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Runs `work` on a thread of its own. The process must have been launched.
    fn in_background(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Agent) + Send + 'static,
    ) -> io::Result<()> {
        let process = Arc::clone(self);
        thread::Builder::new().spawn(move || work(&process, process.agent.wait()))?;
        Ok(())
    }
}
