//! One process of a container's: its first, or one that was added.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use containerd_shim::api::Status;
use containerd_shim::protos::events::task::{TaskExit, TaskOOM};
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use serde_json::Value;

use super::output::{Output, Progress, READER_TIMEOUT};
use super::stdio::{Sink, Source, Stdio};
use super::{Events, KILLED, SYNC_FAILED};
use crate::guest::{Input, Launch, Report};
use crate::lock;
use crate::pod::{ContainerResources, Pod};
use crate::rpc::{self, Kind};
use crate::vm::{GUEST_TIMEOUT, KillHandle};

const OOM_INTERVAL: Duration = Duration::from_secs(1);

/// How long a client has to delete a process of which it has read the output, before the process
/// goes with its container.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Who a process is to containerd.
pub struct Identity {
    pub container_id: String,
    /// Empty for the first process.
    pub exec_id: String,
    pub pid: u32,
}

pub struct TaskProcess {
    pub identity: Identity,
    pub stdio: Stdio,
    /// The OCI process, unless it is the container's first.
    exec: Option<Value>,
    monitor: OnceLock<Monitor>,
    state: Mutex<State>,
    changed: Condvar,
    /// Held across a change and its event, so that no exit is told before the start.
    pub turn: Mutex<()>,
    events: Events,
}

struct Monitor {
    guest_pid: i32,
    input: Mutex<UnixStream>,
    /// The same socket as `input`, to hang up on while a write has that locked.
    input_copy: UnixStream,
    output: Output,
    reports: UnixStream,
}

pub struct State {
    pub status: Status,
    pub exit: Option<(u32, Timestamp)>,
    /// Whether the process has gone in the guest, where its ID may then be another's. `exit`
    /// follows when its output has been read.
    pub has_ended: bool,
    is_input_closed: bool,
    /// Keeps the input from ending until containerd says that it has.
    input_keeper: Option<File>,
    is_deleted: bool,
}

impl TaskProcess {
    pub fn new(identity: Identity, stdio: Stdio, exec: Option<Value>, events: Events) -> Arc<Self> {
        let state = Mutex::new(State {
            status: Status::CREATED,
            exit: None,
            has_ended: false,
            is_input_closed: false,
            input_keeper: None,
            is_deleted: false,
        });
        let (monitor, changed, turn) = Default::default();
        Arc::new(Self { identity, stdio, exec, monitor, state, changed, turn, events })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn guest_pid(&self) -> Option<i32> {
        self.monitor.get().map(|monitor| monitor.guest_pid)
    }

    /// Creates the container, or adds this process to it.
    pub fn launch(self: &Arc<Self>, pod: &Pod, container: &ContainerResources) -> Result<()> {
        let stdout = Sink::open(&self.stdio.stdout)?;
        let stderr = Sink::open(&self.stdio.stderr)?;
        let (guest_pid, [input, output, reports]) = pod.launch(Launch {
            container: container.name.clone(),
            exec: self.exec.clone(),
            has_stdin: !self.stdio.stdin.is_empty(),
            has_terminal: self.stdio.terminal,
            writable_mounts: match self.exec {
                Some(_) => Vec::new(),
                None => container.writable_mounts.clone(),
            },
        })?;
        let input_copy = input.try_clone()?;
        let input = Mutex::new(input);
        let output = Output::new(output);
        self.monitor.get_or_init(|| Monitor { guest_pid, input, input_copy, output, reports });
        let started = self
            .in_background(move |process| process.deliver(stdout, stderr))
            .and_then(|()| self.in_background(Self::follow));
        if started.is_err() {
            // No thread is there to hear of its exit.
            self.hang_up();
            self.settle(KILLED, Timestamp::now());
        }
        started.context("cannot start a thread for the process")
    }

    /// Not before the start: `ctr` misses the end of an input that is read while it is still creating.
    pub fn connect_input(self: &Arc<Self>) -> Result<()> {
        let name = &self.stdio.stdin;
        let Some(monitor) = self.monitor.get().filter(|_| !name.is_empty()) else { return Ok(()) };
        let (mut source, keeper) =
            Source::open(name).with_context(|| format!("cannot open {name}"))?;
        let reports = monitor.reports.try_clone()?;
        let mut state = self.state();
        state.input_keeper = Some(keeper).filter(|_| !state.is_input_closed);
        Ok(self.in_background(move |process| {
            let mut chunk = vec![0; 64 << 10];
            while let Ok(len @ 1..) = source.read(&mut chunk, &reports)
                && process.tell(|input| rpc::send_frame(input, Kind::Data, &chunk[..len])).is_ok()
            {
            }
            let _ = process.tell(|input| rpc::send(input, &Input::End));
        })?)
    }

    pub fn close_input(&self) {
        let mut state = self.state();
        (state.is_input_closed, state.input_keeper) = (true, None);
    }

    /// It takes its turn behind input that the process has yet to read.
    pub fn resize(&self, rows: u16, columns: u16) {
        // If the process has gone, so has its terminal.
        let _ = self.tell(|input| rpc::send(input, &Input::Resize { rows, columns }));
    }

    pub fn wait(&self) -> (u32, Timestamp) {
        let state = self.changed.wait_while(self.state(), |state| state.exit.is_none());
        state.unwrap_or_else(PoisonError::into_inner).exit.clone().unwrap_or_default()
    }

    /// A hostile guest would say that it has killed a process, and never that it has ended.
    pub fn insist_on_exit(self: &Arc<Self>, vm: KillHandle) -> io::Result<()> {
        self.in_background(move |process| {
            let is_running = |state: &mut State| state.exit.is_none();
            // Its last sync and its output take some of that.
            drop(process.changed.wait_timeout_while(
                process.state(),
                2 * GUEST_TIMEOUT,
                is_running,
            ));
            if is_running(&mut process.state()) {
                vm.pull("a process has outlived SIGKILL");
            }
        })
    }

    /// From now on, a reader that takes no output holds up the exit only for a while.
    pub fn set_output_deadline(&self) {
        if let Some(monitor) = self.monitor.get() {
            monitor.output.set_deadline();
        }
    }

    /// Lets the client of a process that is about to go with its container finish. `ctr` drops the
    /// output that it has yet to print if it cannot delete the process itself.
    pub fn wait_for_client(&self) {
        let Some(monitor) = self.monitor.get() else { return };
        if monitor.output.wait() == Progress::NoReader {
            return;
        }
        let is_running = |state: &mut State| state.exit.is_none();
        drop(self.changed.wait_timeout_while(self.state(), READER_TIMEOUT, is_running));
        if monitor.output.had_reader() {
            drop(
                self.changed.wait_timeout_while(self.state(), CLIENT_TIMEOUT, |it| !it.is_deleted),
            );
        }
    }

    /// Lets a reader that is still there have all the output, and gives up the rest.
    pub fn delete(&self) -> (u32, Timestamp) {
        match self.monitor.get() {
            Some(monitor) => {
                monitor.output.set_deadline();
                monitor.output.wait();
                self.hang_up();
            }
            None => self.settle(0, Timestamp::now()),
        }
        self.close_input();
        self.state().is_deleted = true;
        self.changed.notify_all();
        self.wait()
    }

    fn hang_up(&self) {
        let Some(monitor) = self.monitor.get() else { return };
        monitor.output.abandon();
        for stream in [&monitor.input_copy, &monitor.reports] {
            // It fails only if the VM has hung up already.
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    fn deliver(&self, stdout: Sink, stderr: Sink) {
        let Some(monitor) = self.monitor.get() else { return };
        if let Err(error) = monitor.output.deliver(stdout, stderr) {
            log::warn!("output of {} is lost: {error:#}", self.id());
        }
    }

    /// What events call the process.
    fn id(&self) -> &str {
        let Identity { container_id, exec_id, .. } = &self.identity;
        if exec_id.is_empty() { container_id } else { exec_id }
    }

    fn follow(&self) {
        let Some(monitor) = self.monitor.get() else { return };
        let Identity { container_id, pid, .. } = &self.identity;
        let mut last_oom: Option<Instant> = None;
        let mut status = loop {
            match rpc::receive(&monitor.reports) {
                Ok(Report::Exited(status)) => break status.into(),
                Ok(Report::SyncFailed(cause)) => {
                    log::warn!(
                        "data of {container_id} is lost: {:.1000}",
                        cause.escape_debug().to_string()
                    );
                    break SYNC_FAILED;
                }
                // A guest that says so without end must not flood containerd.
                Ok(Report::OutOfMemory)
                    if last_oom.is_some_and(|at| at.elapsed() < OOM_INTERVAL) => {}
                Ok(Report::OutOfMemory) => {
                    last_oom = Some(Instant::now());
                    self.events
                        .send(TaskOOM { container_id: container_id.clone(), ..Default::default() });
                }
                // The VM has died, and the process with it.
                Err(_) => break KILLED,
            }
        };
        self.state().has_ended = true;
        // Without the buffers on the way, it would still have been writing when it was cut off.
        if monitor.output.wait() == Progress::Lost && status == 0 {
            status = KILLED;
        }
        let _turn = lock(&self.turn);
        let exited_at = Timestamp::now();
        self.events.send(TaskExit {
            container_id: container_id.clone(),
            id: self.id().into(),
            pid: *pid,
            exit_status: status,
            exited_at: Some(exited_at.clone()).into(),
            ..Default::default()
        });
        self.settle(status, exited_at);
    }

    fn settle(&self, status: u32, at: Timestamp) {
        let mut state = self.state();
        state.status = Status::STOPPED;
        state.exit.get_or_insert((status, at));
        self.changed.notify_all();
    }

    fn tell(&self, write: impl FnOnce(&UnixStream) -> io::Result<()>) -> io::Result<()> {
        self.monitor.get().map_or(Ok(()), |monitor| write(&lock(&monitor.input)))
    }

    fn in_background(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> io::Result<()> {
        let process = Arc::clone(self);
        thread::Builder::new().spawn(move || work(&process)).map(drop)
    }
}
