//! One VM, from its first setting to its end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use turnstile_vmm::{Vm, VmBuilder};

use super::action::{Action, Change, Query, Setting, unsupported};
use super::config::{Config, DriveChange, RateLimiter, Serial};
use super::logger::{Log, open_sink};
use super::translate::apply_limiter;
use super::{VERSION, metrics};

/// What the program around the VM provides.
pub trait Environment {
    /// Returns a builder with what the flags say, whose console writes to `serial` if that is given.
    fn builder(&mut self, serial: Option<OwnedFd>) -> Result<VmBuilder>;

    /// Is called once the VM is built, before its guest runs and its start is answered.
    fn started(&mut self, vm: &Arc<Vm>) -> Result<()>;
}

/// The VM that the API configures and runs.
pub struct Instance {
    /// The logger that the API's `/logger` controls.
    pub log: Log,
    id: String,
    config: Config,
    metrics: Option<metrics::Sink>,
    /// The value of `api_server` in the metrics.
    start_up: Value,
    vm: Option<Arc<Vm>>,
    is_paused: bool,
}

impl Instance {
    /// Takes the microseconds, on the clock and of CPU time, that this process has taken to start.
    pub fn new(id: &str, [real, cpu]: [Option<u64>; 2]) -> Self {
        let start_up =
            json!({ "process_startup_time_us": real, "process_startup_time_cpu_us": cpu });
        let log = Log::new(id);
        let config = Config::default();
        Self { log, id: id.into(), config, metrics: None, start_up, vm: None, is_paused: false }
    }

    /// The VM, once it has started.
    pub fn vm(&self) -> Option<&Arc<Vm>> {
        self.vm.as_ref()
    }

    /// Whether [`flush_metrics`](Self::flush_metrics) has anything to do.
    pub fn has_metrics(&self) -> bool {
        self.metrics.is_some() && self.vm.is_some()
    }

    /// Writes a line of metrics.
    pub fn flush_metrics(&mut self) -> Result<()> {
        let Some((sink, vm)) = self.metrics.as_mut().zip(self.vm.as_ref()) else { return Ok(()) };
        sink.flush(&vm.stats(), &self.config, &self.start_up).context("cannot write the metrics")
    }

    /// Carries out `action`. An action that fails changes nothing.
    pub fn perform(
        &mut self,
        action: Action,
        environment: &mut impl Environment,
    ) -> Result<Option<Value>> {
        match (action, self.vm.clone()) {
            (Action::Get(query), _) => return self.answer(query).map(Some),
            (Action::Set(setting), None) => self.set(setting)?,
            (Action::Start, None) => self.start(environment)?,
            (Action::Change(change), Some(vm)) => self.change(change, &vm)?,
            (
                Action::Set(Setting::Drive(_) | Setting::Pmem(_) | Setting::Interface(_)),
                Some(_),
            ) => {
                return Err(unsupported("hot-plug through this API"));
            }
            (Action::Set(_) | Action::Start, Some(_)) => bail!("the VM has started already"),
            (Action::Change(_), None) => bail!("the VM has not started"),
        }
        Ok(None)
    }

    fn answer(&self, query: Query) -> Result<Value> {
        let state = match (&self.vm, self.is_paused) {
            (None, _) => "Not started",
            (_, true) => "Paused",
            (_, false) => "Running",
        };
        Ok(match query {
            Query::Instance => {
                json!({ "id": self.id, "state": state, "vmm_version": VERSION, "app_name": "Turnstile" })
            }
            Query::Version => json!({ "firecracker_version": VERSION }),
            Query::Machine => json!(self.config.machine()),
            Query::Stats => json!(self.vm.as_ref().context("the VM has not started")?.stats()),
            Query::Config => {
                let mut config = self.config.clone();
                config.machine_config = Some(config.machine());
                config.drives.get_or_insert_default();
                config.pmem.get_or_insert_default();
                config.network_interfaces.get_or_insert_default();
                serde_json::to_value(config)?
            }
        })
    }

    fn set(&mut self, setting: Setting) -> Result<()> {
        let mut config = self.config.clone();
        match setting {
            Setting::BootSource(it) => config.boot_source = Some(it),
            Setting::Machine(it) => config.machine_config = Some(it.or(config.machine())),
            Setting::Drive(it) => {
                put(&mut config.drives, it, |it| &it.drive_id).sort_by_key(|it| !it.is_root_device)
            }
            Setting::Pmem(it) => _ = put(&mut config.pmem, it, |it| &it.id),
            Setting::Interface(it) => {
                _ = put(&mut config.network_interfaces, it, |it| &it.iface_id)
            }
            Setting::Share(it) => _ = put(&mut config.shares, it, |it| &it.tag),
            Setting::Device(it) => _ = put(&mut config.devices, it, |it| &it.id),
            Setting::Vsock(it) => config.vsock = Some(it),
            Setting::Entropy(it) => config.entropy = Some(it),
            Setting::Serial(it) => config.serial = Some(it),
            Setting::Logger(it) => config.logger = Some(self.log.update(it)?),
            Setting::Metrics(it) => {
                ensure!(self.metrics.is_none(), "the metrics have a path already");
                self.metrics = Some(metrics::Sink::new(open_sink(&it.metrics_path)?));
                config.metrics = Some(it);
            }
        }
        config.check()?;
        self.config = config;
        Ok(())
    }

    fn start(&mut self, environment: &mut impl Environment) -> Result<()> {
        let serial = match &self.config.serial {
            Some(Serial { serial_out_path: Some(path), .. }) => Some(open_sink(path)?.into()),
            _ => None,
        };
        let builder = environment.builder(serial)?;
        let prepared = self.config.translate(builder)?.prepare()?;
        for warning in prepared.warnings() {
            log::warn!("{warning}");
        }
        let vm = Arc::new(prepared.start_paused()?);
        self.config.apply_limits(&vm)?;
        environment.started(&vm)?;
        // This fails only if the guest has ended already, which the caller learns from the VM.
        let _ = vm.resume();
        log::info!("the VM has started");
        self.vm = Some(vm);
        Ok(())
    }

    fn change(&mut self, change: Change, vm: &Vm) -> Result<()> {
        let config = &mut self.config;
        let limit = |id: String, old: &mut Option<RateLimiter>, change: Option<RateLimiter>| {
            RateLimiter::update(old, change);
            if change.is_some() { apply_limiter(vm, &id, *old) } else { Ok(()) }
        };
        match change {
            Change::Pause => vm.pause().map(|()| self.is_paused = true)?,
            Change::Resume => vm.resume().map(|()| self.is_paused = false)?,
            Change::ShutDown => vm.press_power_button(),
            Change::FlushMetrics => self.flush_metrics()?,
            Change::Drive(DriveChange { drive_id, path_on_host, rate_limiter }) => {
                ensure!(path_on_host.is_some() || rate_limiter.is_some(), "it changes nothing");
                let (index, drive) = find(&mut config.drives, &drive_id, |it| &it.drive_id)?;
                if let Some(path) = path_on_host {
                    let changed = vm.change_image(&format!("disk{index}"), &path);
                    changed.context("cannot change the image; the sandbox opens a new one only in a --drive-dir")?;
                    drive.path_on_host = Some(path);
                }
                limit(format!("disk{index}"), &mut drive.rate_limiter, rate_limiter)?;
            }
            Change::Pmem(change) => {
                let (index, pmem) = find(&mut config.pmem, &change.id, |it| &it.id)?;
                limit(format!("pmem{index}"), &mut pmem.rate_limiter, change.rate_limiter)?;
            }
            Change::Interface(change) => {
                let (index, net) =
                    find(&mut config.network_interfaces, &change.iface_id, |it| &it.iface_id)?;
                limit(format!("net{index}-rx"), &mut net.rx_rate_limiter, change.rx_rate_limiter)?;
                limit(format!("net{index}-tx"), &mut net.tx_rate_limiter, change.tx_rate_limiter)?;
            }
        }
        Ok(())
    }
}

/// Puts `item` in the place of the one with its ID, or else at the end.
fn put<T>(list: &mut Option<Vec<T>>, item: T, id: fn(&T) -> &String) -> &mut Vec<T> {
    let list = list.get_or_insert_default();
    match list.iter().position(|it| id(it) == id(&item)) {
        Some(index) => list[index] = item,
        None => list.push(item),
    }
    list
}

fn find<'a, T>(
    list: &'a mut Option<Vec<T>>,
    wanted: &str,
    id: fn(&T) -> &String,
) -> Result<(usize, &'a mut T)> {
    let found = list.iter_mut().flatten().enumerate().find(|(_, it)| id(it) == wanted);
    found.with_context(|| format!("the VM has no such device: {wanted}"))
}
