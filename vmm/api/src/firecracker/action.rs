//! What a request or a file asks for. Nothing here touches the host.

#![expect(missing_docs, reason = "each is the route of that name")]

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::*;
use crate::http::Request;

#[derive(Debug)]
pub enum Action {
    Get(Query),
    Set(Setting),
    Start,
    Load(SnapshotLoad),
    Change(Change),
    PutMetadata(Value),
    PatchMetadata(Value),
}

#[derive(Debug)]
pub enum Query {
    Instance,
    Version,
    Config,
    Machine,
    Metadata,
    Balloon,
    BalloonStatistics,
    Hinting,
    Memory,
    Stats,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ActionRequest {
    action_type: ActionType,
}

#[derive(Deserialize)]
enum ActionType {
    InstanceStart,
    SendCtrlAltDel,
    FlushMetrics,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VmStatePatch {
    state: State,
}

#[derive(Deserialize)]
enum State {
    Paused,
    Resumed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonSize {
    amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonInterval {
    stats_polling_interval_s: u16,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct HintingStart {
    acknowledge_on_stop: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MemorySize {
    requested_size_mib: u64,
}

impl Action {
    pub fn of_request(request: &Request) -> Result<Self> {
        let Request { method, path, body } = request;
        let words: Vec<_> = path.trim_start_matches('/').split_terminator('/').collect();
        let action = match (method.as_str(), body.is_empty()) {
            ("GET", true) => get(&words).map(Self::Get),
            ("DELETE", true) => delete(&words).map(|name| Self::Change(Change::Remove(name))),
            ("GET" | "DELETE", false) => bail!("a {method} request cannot have a body"),
            ("PUT", false) => put(&words, body)?,
            ("PUT", true) => bail!("a PUT request needs a body"),
            ("PATCH", _) => patch(&words, body)?,
            _ => None,
        };
        action.with_context(|| format!("there is no {method} {path}"))
    }

    /// All that it takes to start the VM that a configuration file describes.
    pub fn of_file(text: &[u8]) -> Result<Vec<Self>> {
        let config: Config = serde_json::from_slice(without_bom(text))?;
        ensure!(config.boot_source.is_some(), "it has no boot-source");
        let mut settings = Vec::new();
        settings.extend(config.logger.map(Setting::Logger));
        settings.extend(config.metrics.map(Setting::Metrics));
        settings.extend(config.boot_source.map(Setting::BootSource));
        if let Some(machine) = config.machine_config {
            settings.push(whole_machine(machine)?);
        }
        settings.extend(config.cpu_config.map(Setting::Cpu));
        settings.extend(config.vsock.map(Setting::Vsock));
        settings.extend(config.entropy.map(Setting::Entropy));
        settings.extend(config.balloon.map(Setting::Balloon));
        settings.extend(config.memory_hotplug.map(Setting::Memory));
        settings.extend(config.serial.map(Setting::Serial));
        settings.extend(config.drives.into_iter().map(Setting::Drive));
        settings.extend(config.pmem.into_iter().map(Setting::Pmem));
        settings.extend(config.network_interfaces.into_iter().map(Setting::Interface));
        settings.extend(config.mmds_config.map(Setting::Mmds));
        settings.extend(config.shares.into_iter().map(Setting::Share));
        settings.extend(config.devices.into_iter().map(Setting::Device));
        Ok(settings.into_iter().map(Self::Set).chain([Self::Start]).collect())
    }

    /// What the file of `--metadata` asks for.
    pub fn of_metadata_file(text: &[u8]) -> Result<Self> {
        Ok(Self::PutMetadata(serde_json::from_slice(without_bom(text))?))
    }

    pub fn set_logger(logger: Logger) -> Self {
        Self::Set(Setting::Logger(logger))
    }

    pub fn set_metrics(metrics: Metrics) -> Self {
        Self::Set(Setting::Metrics(metrics))
    }

    /// The key in the request that Firecracker has deprecated, if there is one.
    pub(super) fn deprecated_key(&self) -> Option<&'static str> {
        match self {
            Self::Set(Setting::Machine(it) | Setting::MachineChange(it))
                if it.cpu_template.is_some() =>
            {
                Some("cpu_template")
            }
            Self::Set(Setting::Vsock(it)) if it.vsock_id.is_some() => Some("vsock_id"),
            Self::Set(Setting::Mmds(Mmds { version: MmdsVersion::V1, .. })) => Some("version V1"),
            Self::Load(it) if it.mem_file_path.is_some() => Some("mem_file_path"),
            Self::Load(it) if it.enable_diff_snapshots => Some("enable_diff_snapshots"),
            _ => None,
        }
    }
}

/// Some editors start a file with a byte order mark.
pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

fn get(words: &[&str]) -> Option<Query> {
    Some(match words {
        [] => Query::Instance,
        ["version"] => Query::Version,
        ["vm", "config"] => Query::Config,
        ["machine-config"] => Query::Machine,
        ["mmds"] => Query::Metadata,
        ["balloon"] => Query::Balloon,
        ["balloon", "statistics"] => Query::BalloonStatistics,
        ["balloon", "hinting", "status"] => Query::Hinting,
        ["hotplug", "memory"] => Query::Memory,
        ["stats"] => Query::Stats,
        _ => return None,
    })
}

fn delete(words: &[&str]) -> Option<DeviceName> {
    match *words {
        ["drives", id] => Some(DeviceName::Drive(id.into())),
        ["pmem", id] => Some(DeviceName::Pmem(id.into())),
        ["network-interfaces", id] => Some(DeviceName::Interface(id.into())),
        _ => None,
    }
}

fn put(words: &[&str], body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(match words {
        ["actions"] => match read::<ActionRequest>(body)?.action_type {
            ActionType::InstanceStart => Action::Start,
            ActionType::SendCtrlAltDel => Action::Change(Change::CtrlAltDel),
            ActionType::FlushMetrics => Action::Change(Change::FlushMetrics),
        },
        ["mmds"] => Action::PutMetadata(read(body)?),
        ["snapshot", "create"] => Action::Change(Change::Snapshot(read(body)?)),
        ["snapshot", "load"] => Action::Load(read(body)?),
        _ => return Ok(setting(words, body)?.map(Action::Set)),
    }))
}

fn setting(words: &[&str], body: &[u8]) -> Result<Option<Setting>> {
    Ok(Some(match words {
        ["boot-source"] => Setting::BootSource(read(body)?),
        ["machine-config"] => whole_machine(read(body)?)?,
        ["cpu-config"] => Setting::Cpu(CpuConfig::Template(read(body)?)),
        ["drives", id] => Setting::Drive(named(id, body, |it: &Drive| &it.drive_id)?),
        ["pmem", id] => Setting::Pmem(named(id, body, |it: &Pmem| &it.id)?),
        ["network-interfaces", id] => {
            Setting::Interface(named(id, body, |it: &Interface| &it.iface_id)?)
        }
        // Firecracker ignores an ID in this path.
        ["vsock", ..] => Setting::Vsock(read(body)?),
        ["entropy"] => Setting::Entropy(read(body)?),
        ["balloon"] => Setting::Balloon(read(body)?),
        ["hotplug", "memory"] => Setting::Memory(read(body)?),
        ["mmds", "config"] => Setting::Mmds(read(body)?),
        ["serial"] => Setting::Serial(read(body)?),
        ["logger"] => Setting::Logger(read(body)?),
        ["metrics"] => Setting::Metrics(read(body)?),
        ["shares", tag] => Setting::Share(named(tag, body, |it: &Share| &it.tag)?),
        ["devices", id] => Setting::Device(named(id, body, |it: &Device| &it.id)?),
        _ => return Ok(None),
    }))
}

fn patch(words: &[&str], body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(Action::Change(match words {
        ["machine-config"] => {
            let machine = read(body)?;
            ensure!(machine != Machine::default(), "it changes nothing");
            return Ok(Some(Action::Set(Setting::MachineChange(machine))));
        }
        ["mmds"] => return Ok(Some(Action::PatchMetadata(read(body)?))),
        ["vm"] => match read::<VmStatePatch>(body)?.state {
            State::Paused => Change::Pause,
            State::Resumed => Change::Resume,
        },
        ["drives", id] => Change::Drive(named(id, body, |it: &DriveChange| &it.drive_id)?),
        ["pmem", id] => Change::Pmem(named(id, body, |it: &PmemChange| &it.id)?),
        ["network-interfaces", id] => {
            Change::Interface(named(id, body, |it: &InterfaceChange| &it.iface_id)?)
        }
        ["balloon"] => Change::BalloonSize(read::<BalloonSize>(body)?.amount_mib),
        ["balloon", "statistics"] => {
            Change::BalloonInterval(read::<BalloonInterval>(body)?.stats_polling_interval_s)
        }
        ["balloon", "hinting", "start"] => {
            let start = if body.is_empty() { HintingStart::default() } else { read(body)? };
            Change::StartHinting { acknowledge_on_stop: start.acknowledge_on_stop.unwrap_or(true) }
        }
        ["balloon", "hinting", "stop"] => Change::StopHinting,
        ["hotplug", "memory"] => Change::MemorySize(read::<MemorySize>(body)?.requested_size_mib),
        _ => return Ok(None),
    })))
}

fn whole_machine(machine: Machine) -> Result<Setting> {
    let is_complete = machine.vcpu_count.is_some() && machine.mem_size_mib.is_some();
    ensure!(is_complete, "machine-config needs vcpu_count and mem_size_mib");
    Ok(Setting::Machine(machine))
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("the body is wrong")
}

/// Reads a body that must have the same ID as the request's path.
fn named<T: DeserializeOwned>(id: &str, body: &[u8], own_id: fn(&T) -> &String) -> Result<T> {
    let is_valid = !id.is_empty() && id.chars().all(|it| it == '_' || it.is_alphanumeric());
    ensure!(is_valid, "the path needs an ID of letters, digits and `_`");
    let item = read(body)?;
    ensure!(own_id(&item) == id, "the path has the ID {id}, and the body {}", own_id(&item));
    Ok(item)
}
