//! One VM, from its first setting to its end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use turnstile_vmm::{Vm, VmBuilder};

use super::action::{Action, Change, Question, Setting, missing};
use super::config::{Config, DriveChange, RateLimiter};
use super::log::{Level, Log, open_sink};
use super::{VERSION, metrics};

/// What the program around the VM provides.
pub trait Surroundings {
    /// A VM with what the flags say. Its console's output is to be `serial`, if there is that.
    fn builder(&mut self, serial: Option<OwnedFd>) -> Result<VmBuilder>;

    /// The guest is running, and its start is yet to be answered.
    fn started(&mut self, vm: &Arc<Vm>) -> Result<()>;
}

/// What the API is about.
pub struct Instance {
    /// Its log.
    pub log: Log,
    id: String,
    config: Config,
    metrics: Option<metrics::Sink>,
    /// The metrics' `api_server`.
    start_up: Value,
    vm: Option<Arc<Vm>>,
    is_paused: bool,
}

impl Instance {
    /// With the microseconds, on the clock and of CPU time, that this process has taken to start.
    pub fn new(id: &str, [real, cpu]: [Option<u64>; 2]) -> Self {
        let start_up =
            json!({ "process_startup_time_us": real, "process_startup_time_cpu_us": cpu });
        let (log, config) = (Log::new(id.into()), Config::default());
        Self { log, id: id.into(), config, metrics: None, start_up, vm: None, is_paused: false }
    }

    /// Once it has started.
    pub fn vm(&self) -> Option<&Arc<Vm>> {
        self.vm.as_ref()
    }

    /// Whether [`flush_metrics`](Self::flush_metrics) has anything to do.
    pub fn has_metrics(&self) -> bool {
        self.metrics.is_some() && self.vm.is_some()
    }

    /// Writes a line of them.
    pub fn flush_metrics(&mut self) -> Result<()> {
        let Some((sink, vm)) = self.metrics.as_mut().zip(self.vm.as_ref()) else { return Ok(()) };
        sink.flush(&vm.stats(), &self.config, &self.start_up).context("cannot write the metrics")
    }

    /// What fails changes nothing.
    pub fn perform(
        &mut self,
        action: Action,
        around: &mut impl Surroundings,
    ) -> Result<Option<Value>> {
        match (action, self.vm.clone()) {
            (Action::Ask(question), _) => return self.answer(question).map(Some),
            (Action::Set(setting), None) => self.set(setting)?,
            (Action::Start, None) => self.start(around)?,
            (Action::Change(change), Some(vm)) => self.change(change, &vm)?,
            (
                Action::Set(Setting::Drive(_) | Setting::Pmem(_) | Setting::Interface(_)),
                Some(_),
            ) => {
                return Err(missing("hot-plug through this API"));
            }
            (Action::Set(_) | Action::Start, Some(_)) => bail!("the VM has started already"),
            (Action::Change(_), None) => bail!("the VM has not started"),
        }
        Ok(None)
    }

    fn answer(&self, question: Question) -> Result<Value> {
        let state = match (&self.vm, self.is_paused) {
            (None, _) => "Not started",
            (_, true) => "Paused",
            (_, false) => "Running",
        };
        Ok(match question {
            Question::Instance => {
                json!({ "id": self.id, "state": state, "vmm_version": VERSION, "app_name": "Turnstile" })
            }
            Question::Version => json!({ "firecracker_version": VERSION }),
            Question::Machine => json!(self.config.machine()),
            Question::Stats => json!(self.vm.as_ref().context("the VM has not started")?.stats()),
            Question::Config => {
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
            Setting::Machine(it) => config.machine_config = Some(it.over(config.machine())),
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
            Setting::Logger(it) => config.logger = Some(self.log.update(it)?.clone()),
            Setting::Metrics(it) => {
                ensure!(self.metrics.is_none(), "the metrics have a path already");
                self.metrics = Some(metrics::Sink::new(open_sink(&it.metrics_path)?));
                config.metrics = Some(it);
            }
        }
        config.check().map(|()| self.config = config)
    }

    fn start(&mut self, around: &mut impl Surroundings) -> Result<()> {
        let serial = self.config.serial.as_ref().and_then(|it| it.serial_out_path.as_deref());
        let builder = around.builder(serial.map(open_sink).transpose()?.map(Into::into))?;
        let prepared = self.config.translate(builder)?.prepare()?;
        prepared.warnings().iter().for_each(|warning| self.log.say(Level::Warn, warning));
        let vm = Arc::new(prepared.start_paused()?);
        self.config.limits().into_iter().try_for_each(|(id, limits)| limits.impose(&vm, &id))?;
        around.started(&vm)?;
        // A guest may have ended by the time that this returns.
        let _ = vm.resume();
        self.log.say(Level::Info, "the VM has started");
        self.vm = Some(vm);
        Ok(())
    }

    fn change(&mut self, change: Change, vm: &Vm) -> Result<()> {
        let config = &mut self.config;
        let limit = |id: String, old: &mut Option<RateLimiter>, change: Option<RateLimiter>| {
            RateLimiter::update(old, change);
            change.and(*old).map_or(Ok(()), |limits| limits.impose(vm, &id))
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

/// In the place of the one with its ID, or else at the end.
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
