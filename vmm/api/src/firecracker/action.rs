//! What a request or a file asks for. Nothing here touches the host.

#![expect(missing_docs, reason = "each is the route of that name")]

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::config::*;
use crate::http::Request;

/// Each route and key that Turnstile lacks, with its name in words.
const UNSUPPORTED: [(&str, &str, &str); 5] = [
    ("balloon", "balloon", "the balloon"),
    ("cpu-config", "cpu-config", "CPU templates"),
    ("hotplug", "memory-hotplug", "memory hotplug"),
    ("mmds", "mmds-config", "MMDS"),
    ("snapshot", "", "snapshots"),
];

#[derive(Debug)]
pub enum Action {
    Get(Query),
    /// A setting, which comes before the start.
    Set(Setting),
    Start,
    /// A change to a VM that has started.
    Change(Change),
}

#[derive(Debug)]
pub enum Query {
    Instance,
    Version,
    Config,
    Machine,
    Stats,
}

#[derive(Debug)]
pub enum Setting {
    BootSource(BootSource),
    Machine(Machine),
    Drive(Drive),
    Pmem(Pmem),
    Interface(Interface),
    Vsock(Vsock),
    Entropy(Entropy),
    Serial(Serial),
    Logger(Logger),
    Metrics(Metrics),
    Share(Share),
    Device(Device),
}

#[derive(Debug)]
pub enum Change {
    Pause,
    Resume,
    ShutDown,
    FlushMetrics,
    Drive(DriveChange),
    Pmem(PmemChange),
    Interface(InterfaceChange),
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

impl Action {
    pub fn of_request(request: &Request) -> Result<Self> {
        let Request { method, path, body } = request;
        let mut words = path.trim_start_matches('/').split_terminator('/');
        let route = words.next().unwrap_or_default();
        let id = words.next().unwrap_or_default();
        if let Some((.., feature)) = UNSUPPORTED.iter().find(|(it, ..)| *it == route) {
            return Err(unsupported(feature));
        }
        let action = match (method.as_str(), body.is_empty()) {
            ("GET", true) => get(route, id).map(Self::Get),
            ("PUT", false) => put(route, id, body)?,
            ("PATCH", false) => patch(route, id, body)?,
            ("GET", false) => bail!("a GET request cannot have a body"),
            ("PUT" | "PATCH", true) => bail!("a {method} request needs a body"),
            ("DELETE", _) => return Err(unsupported("hot-plug through this API")),
            _ => None,
        };
        action.with_context(|| format!("there is no {method} {path}"))
    }

    /// All that it takes to start the VM that a configuration file describes.
    pub fn of_file(text: &[u8]) -> Result<Vec<Self>> {
        let config: Config =
            serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text))?;
        let values =
            [&config.balloon, &config.cpu_config, &config.memory_hotplug, &config.mmds_config];
        if let Some(((_, key, feature), _)) =
            UNSUPPORTED.iter().zip(values).find(|(_, it)| !it.is_null())
        {
            return Err(unsupported(feature).context(*key));
        }
        ensure!(config.boot_source.is_some(), "it has no boot-source");
        let mut machine = None;
        if let Some(given) = config.machine_config {
            machine = Some(Setting::Machine(complete(given)?));
        }
        let singles = [
            config.logger.map(Setting::Logger),
            config.metrics.map(Setting::Metrics),
            config.boot_source.map(Setting::BootSource),
            machine,
            config.vsock.map(Setting::Vsock),
            config.entropy.map(Setting::Entropy),
            config.serial.map(Setting::Serial),
        ];
        let settings = (singles.into_iter().flatten())
            .chain(config.drives.into_iter().flatten().map(Setting::Drive))
            .chain(config.pmem.into_iter().flatten().map(Setting::Pmem))
            .chain(config.network_interfaces.into_iter().flatten().map(Setting::Interface))
            .chain(config.shares.into_iter().flatten().map(Setting::Share))
            .chain(config.devices.into_iter().flatten().map(Setting::Device));
        Ok(settings.map(Self::Set).chain([Self::Start]).collect())
    }

    pub fn set_logger(logger: Logger) -> Self {
        Self::Set(Setting::Logger(logger))
    }

    pub fn set_metrics(metrics: Metrics) -> Self {
        Self::Set(Setting::Metrics(metrics))
    }
}

pub fn unsupported(feature: &str) -> anyhow::Error {
    anyhow::anyhow!("Turnstile does not support {feature}")
}

fn get(route: &str, id: &str) -> Option<Query> {
    Some(match (route, id) {
        ("", _) => Query::Instance,
        ("version", _) => Query::Version,
        ("vm", "config") => Query::Config,
        ("machine-config", _) => Query::Machine,
        ("stats", _) => Query::Stats,
        _ => return None,
    })
}

fn put(route: &str, id: &str, body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(Action::Set(match route {
        "actions" => {
            return Ok(Some(match read::<ActionRequest>(body)?.action_type {
                ActionType::InstanceStart => Action::Start,
                ActionType::SendCtrlAltDel => Action::Change(Change::ShutDown),
                ActionType::FlushMetrics => Action::Change(Change::FlushMetrics),
            }));
        }
        "boot-source" => Setting::BootSource(read(body)?),
        "machine-config" => Setting::Machine(complete(read(body)?)?),
        "drives" => Setting::Drive(named(id, body, |it: &Drive| &it.drive_id)?),
        "pmem" => Setting::Pmem(named(id, body, |it: &Pmem| &it.id)?),
        "network-interfaces" => Setting::Interface(named(id, body, |it: &Interface| &it.iface_id)?),
        "vsock" => Setting::Vsock(read(body)?),
        "entropy" => Setting::Entropy(read(body)?),
        "serial" => Setting::Serial(read(body)?),
        "logger" => Setting::Logger(read(body)?),
        "metrics" => Setting::Metrics(read(body)?),
        "shares" => Setting::Share(named(id, body, |it: &Share| &it.tag)?),
        "devices" => Setting::Device(named(id, body, |it: &Device| &it.id)?),
        _ => return Ok(None),
    })))
}

fn patch(route: &str, id: &str, body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(Action::Change(match route {
        "machine-config" => {
            let machine = read(body)?;
            ensure!(machine != Machine::default(), "it changes nothing");
            return Ok(Some(Action::Set(Setting::Machine(machine))));
        }
        "vm" => match read::<VmStatePatch>(body)?.state {
            State::Paused => Change::Pause,
            State::Resumed => Change::Resume,
        },
        "drives" => Change::Drive(named(id, body, |it: &DriveChange| &it.drive_id)?),
        "pmem" => Change::Pmem(named(id, body, |it: &PmemChange| &it.id)?),
        "network-interfaces" => {
            Change::Interface(named(id, body, |it: &InterfaceChange| &it.iface_id)?)
        }
        _ => return Ok(None),
    })))
}

/// Checks a whole `machine-config`, and fills in its defaults.
fn complete(machine: Machine) -> Result<Machine> {
    let is_complete = machine.vcpu_count.is_some() && machine.mem_size_mib.is_some();
    ensure!(is_complete, "machine-config needs vcpu_count and mem_size_mib");
    Ok(machine.or(Machine::DEFAULT))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_have_nulls_and_a_mark_but_nothing_that_would_be_ignored() {
        let read = |more: &str| {
            let text = format!(
                "\u{feff}{{\r\n\"boot-source\": {{\"kernel_image_path\": \"k\"}}, {more}}}"
            );
            Action::of_file(text.as_bytes())
                .map(|it| it.len())
                .map_err(|error| format!("{error:#}"))
        };
        assert_eq!(read(r#""balloon": null, "drives": null, "pmem": [], "entropy": {}"#), Ok(3));
        assert_eq!(
            read(r#""mmds-config": {}"#).unwrap_err(),
            "mmds-config: Turnstile does not support MMDS"
        );
        assert!(read(r#""machine_config": {}"#).unwrap_err().contains("`machine-config`"));
        assert!(read(r#""machine-config": {"smt": false}"#).unwrap_err().contains("vcpu_count"));
    }
}
