//! The shim's containers and their pod: they are made and removed here, and the shim ends with the last.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::ExitSignal;
use containerd_shim::api::{CreateTaskRequest, DeleteRequest, DeleteResponse};
use containerd_shim::protos::ttrpc::Code;
use turnstile_sys::lock;

use super::container::Container;
use super::error::{StatusError, not_implemented};
use super::events::Events;
use super::hooks::Hooks;
use crate::pod::Pod;
use crate::spec::Spec;

const WATCH_INTERVAL: Duration = Duration::from_secs(20);

pub struct Registry {
    containers: Mutex<HashMap<String, Arc<Container>>>,
    /// The pod lasts as long as any of its containers. This is locked while one is created.
    pod: Mutex<Weak<Pod>>,
    /// Read-locked by each Delete, which a later Shutdown must not overtake.
    deletions: RwLock<()>,
    events: Events,
    exit: Arc<ExitSignal>,
}

impl Registry {
    pub fn start(events: Events, exit: Arc<ExitSignal>) -> Arc<Self> {
        let registry = Arc::new(Self {
            containers: Mutex::default(),
            pod: Mutex::default(),
            deletions: RwLock::default(),
            events,
            exit,
        });
        let watched = Arc::clone(&registry);
        thread::spawn(move || watched.watch());
        registry
    }

    /// containerd sends no Delete or no Shutdown if it has given up on an earlier call, or was killed
    /// at the wrong moment. So a container goes with its bundle, and a shim that stays empty ends.
    fn watch(&self) {
        let mut was_empty = false;
        loop {
            thread::sleep(WATCH_INTERVAL);
            let mut abandoned = Vec::new();
            for (id, container) in &*lock(&self.containers) {
                if fs::exists(&container.bundle).is_ok_and(|exists| !exists) {
                    abandoned.push(id.clone());
                }
            }
            for id in abandoned {
                self.discard(&id);
            }
            let is_empty = lock(&self.containers).is_empty();
            if was_empty && is_empty {
                self.exit_if_idle();
            }
            was_empty = is_empty;
        }
    }

    /// Removes a container that containerd has forgotten, and ends the shim if it was the last.
    pub fn discard(&self, id: &str) {
        if let Ok(container) = self.find(id) {
            log::warn!("{id} is removed, because containerd has given it up");
            // This fails if the process has ended already, or its VM has.
            if container.kill("", libc::SIGKILL.cast_unsigned(), true).is_ok()
                && let Ok(process) = container.process("")
            {
                process.wait();
            }
        }
        if let Err(error) = self.remove(&DeleteRequest { id: id.into(), ..Default::default() }) {
            log::debug!("cannot remove {id}: {error:#}");
        }
        self.exit_if_idle();
    }

    pub fn add(&self, request: CreateTaskRequest) -> Result<u32> {
        let id = request.id.clone();
        let mut current = lock(&self.pod);
        ensure!(request.checkpoint.is_empty(), not_implemented());
        let is_new = !lock(&self.containers).contains_key(&id);
        ensure!(is_new, StatusError(Code::ALREADY_EXISTS, format!("there is a container {id}")));
        let spec = Spec::load(Path::new(&request.bundle))?;
        spec.check()?;
        let hooks = Hooks::new(&id, &spec)?;
        let pod = match (current.upgrade(), spec.sandbox_id()) {
            (Some(pod), _) => {
                pod.check_member(&spec)?;
                hooks.run_at_creation(pod.pid())?;
                pod
            }
            (None, Some(sandbox)) if sandbox != id => {
                bail!("its sandbox {sandbox} is not running")
            }
            (None, _) => Arc::new(Pod::start(&request, &spec, |pid| hooks.run_at_creation(pid))?),
        };
        *current = Arc::downgrade(&pod);
        let container = Container::create(request, &spec, hooks, pod, self.events.clone())?;
        let pid = container.pid();
        lock(&self.containers).insert(id, Arc::new(container));
        Ok(pid)
    }

    pub fn remove(&self, request: &DeleteRequest) -> Result<DeleteResponse> {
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

    pub fn exit_if_idle(&self) {
        let _no_deletion = self.deletions.write();
        let _no_creation = lock(&self.pod);
        if lock(&self.containers).is_empty() {
            self.events.flush();
            self.exit.signal();
        }
    }

    pub fn find(&self, id: &str) -> Result<Arc<Container>> {
        let container = lock(&self.containers).get(id).cloned();
        container
            .with_context(|| StatusError(Code::NOT_FOUND, format!("there is no container {id}")))
    }
}
