//! One VM, from its first setting to its end.
//!
//! `launch` takes it up to its start or its restore, `running` makes the changes that follow, and
//! `queries` says how it stands.

mod launch;
mod queries;
mod running;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use running::Running;
use serde_json::Value;
use turnstile_mmds::Store;
use turnstile_sys::sandbox::Policy;
use turnstile_vmm::{Vm, VmBuilder};

use super::action::Action;
use super::broker::BrokerLink;
use super::config::{Change, Config};
use super::errors::in_api_terms;
use super::logger::Log;
use super::metrics::{self, ApiCounts};
use super::{Answer, StartUp};

const NOT_STARTED: &str = "the VM has not started";

/// What the program around the VM provides.
pub trait Environment {
    /// Returns a builder with what the flags say, whose console writes to `serial` if that is given.
    fn builder(&mut self, serial: Option<OwnedFd>) -> Result<VmBuilder>;

    /// Is called once the VM is built, before its guest runs and its start is answered. `policy` has
    /// the devices that the VM has or may get.
    fn started(&mut self, vm: &Arc<Vm>, policy: Policy) -> Result<()>;
}

/// The VM that the API configures and runs.
pub struct Instance {
    /// The logger that the API's `/logger` controls.
    pub log: Log,
    id: String,
    config: Config,
    metadata: Store,
    metrics: Option<metrics::Sink>,
    counts: ApiCounts,
    /// The taps that have been created for interfaces, by their IDs. Each would go with its file.
    new_taps: BTreeMap<String, File>,
    /// `None` without the API.
    broker: Option<BrokerLink>,
    running: Option<Running>,
}

impl Instance {
    /// `metadata_limit` is the most bytes that MMDS may hold.
    pub fn new(
        id: &str,
        start_up: StartUp,
        metadata_limit: usize,
        broker: Option<BrokerLink>,
    ) -> Self {
        Self {
            log: Log::new(id),
            id: id.into(),
            config: Config::default(),
            metadata: Store::new(metadata_limit),
            metrics: None,
            counts: ApiCounts::new(start_up),
            new_taps: BTreeMap::new(),
            broker,
            running: None,
        }
    }

    /// The VM, once it has started.
    pub fn vm(&self) -> Option<&Arc<Vm>> {
        self.running.as_ref().map(|running| &running.vm)
    }

    /// Whether [`Self::flush_metrics_or_warn`] has anything to do.
    pub fn has_metrics(&self) -> bool {
        self.metrics.is_some() && self.running.is_some()
    }

    /// Writes a line of metrics that no client has asked for.
    pub fn flush_metrics_or_warn(&mut self) {
        if let Err(error) = self.flush_metrics() {
            log::warn!("{error:#}");
        }
    }

    fn flush_metrics(&mut self) -> Result<()> {
        let (Some(sink), Some(running)) = (&mut self.metrics, &self.running) else { return Ok(()) };
        let sources = metrics::Sources {
            vm: &running.vm,
            device_ids: &running.device_ids,
            api: &self.counts,
            metadata: &self.metadata,
            log: &self.log,
        };
        sink.flush(&sources).context("cannot write the metrics")
    }

    /// Waits for the broker's next request, and answers it. Fails if the broker has gone.
    pub fn serve_request(&mut self, environment: &mut impl Environment) -> io::Result<()> {
        let request = self.broker()?.next_request()?;
        let began = Instant::now();
        log::debug!("the API is asked {} {:?}", request.method, request.path);
        let action = Action::of_request(&request);
        let ticket = self.counts.count_request(&request, action.as_ref().ok());
        if let Some(key) = action.as_ref().ok().and_then(Action::deprecated_key) {
            log::info!("{} {}: Firecracker has deprecated {key}", request.method, request.path);
        }
        let outcome = action.and_then(|action| self.perform(action, environment));
        if let Err(error) = &outcome {
            log::info!("a request has failed: {error:#}");
        }
        self.counts.count_outcome(ticket, outcome.is_ok(), began.elapsed());
        self.broker()?.answer(Answer::of(outcome))
    }

    /// Carries out `action`. An action that fails changes nothing.
    pub fn perform(
        &mut self,
        action: Action,
        environment: &mut impl Environment,
    ) -> Result<Option<Value>> {
        self.dispatch(action, environment).map_err(in_api_terms)
    }

    fn dispatch(
        &mut self,
        action: Action,
        environment: &mut impl Environment,
    ) -> Result<Option<Value>> {
        match (action, &mut self.running) {
            (Action::Get(query), _) => return self.answer(query).map(Some),
            (Action::PutMetadata(document), _) => self.metadata.put(document)?,
            (Action::PatchMetadata(patch), _) => self.metadata.patch(patch)?,
            (Action::Set(setting), None) => self.set(setting)?,
            (Action::Start, None) => self.start(environment)?,
            (Action::Load(load), None) => self.load(&load, environment)?,
            (Action::Change(_), None) => bail!(NOT_STARTED),
            (Action::Start | Action::Load(_), Some(_)) => bail!(running::HAS_STARTED),
            (Action::Change(Change::FlushMetrics), Some(_)) => self.flush_metrics()?,
            (Action::Set(setting), Some(running)) => {
                self.config = running.add(&self.config, &setting, link(&self.broker)?)?;
            }
            (Action::Change(change), Some(running)) => {
                self.config = running.change(&self.config, &change, link(&self.broker)?)?;
            }
        }
        Ok(None)
    }

    fn broker(&self) -> io::Result<&BrokerLink> {
        link(&self.broker)
    }
}

fn link(broker: &Option<BrokerLink>) -> io::Result<&BrokerLink> {
    broker.as_ref().ok_or_else(|| io::Error::other("no API is served"))
}
