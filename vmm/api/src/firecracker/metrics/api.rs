//! Counts the API's own requests, and times the slow ones.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Counts;
use crate::firecracker::Action;
use crate::firecracker::config::{Change, DeviceName, SnapshotCreate, SnapshotType};
use crate::http::Request;

/// Each counted method, with the routes that Firecracker counts for it and their names in its keys.
const ROUTES: [(&str, &[(&str, &str)]); 3] = [
    ("GET", &[("", "instance_info"), MACHINE, MMDS, ("version", "vmm_version"), MEMORY]),
    ("PATCH", &[DRIVE, NETWORK, MACHINE, MMDS, MEMORY, PMEM]),
    (
        "PUT",
        &[
            ("actions", "actions"),
            ("boot-source", "boot_source"),
            ("cpu-config", "cpu_cfg"),
            ("logger", "logger"),
            ("metrics", "metrics"),
            ("serial", "serial"),
            ("vsock", "vsock"),
            DRIVE,
            NETWORK,
            MACHINE,
            MMDS,
            MEMORY,
            PMEM,
        ],
    ),
];
const DRIVE: (&str, &str) = ("drives", "drive");
const NETWORK: (&str, &str) = ("network-interfaces", "network");
const MACHINE: (&str, &str) = ("machine-config", "machine_cfg");
const MMDS: (&str, &str) = ("mmds", "mmds");
const MEMORY: (&str, &str) = ("hotplug", "hotplug_memory");
const PMEM: (&str, &str) = ("pmem", "pmem");

const TIMED: [&str; 5] =
    ["full_create_snapshot", "diff_create_snapshot", "load_snapshot", "pause_vm", "resume_vm"];

/// How long this process took to start, from when the jailer says that it did.
#[derive(Clone, Copy, Debug)]
pub struct StartUp {
    /// The microseconds on the clock.
    pub real_us: u64,
    /// The microseconds of CPU time.
    pub cpu_us: u64,
}

pub struct ApiCounts {
    pub(super) start_up: StartUp,
    /// The totals so far, by group.
    pub(super) requests: BTreeMap<String, Counts>,
    /// The microseconds that the latest request of each timed kind took.
    pub(super) latencies: Counts,
    /// How often each drive has got a new image, and how often that has failed.
    pub(super) updates: BTreeMap<DeviceName, [u64; 2]>,
}

/// What is to be counted of a request once its outcome is known.
pub struct Ticket {
    /// The group, and the route's name in it.
    route: Option<(String, &'static str)>,
    timed_as: Option<&'static str>,
    updated_drive: Option<DeviceName>,
}

impl ApiCounts {
    pub fn new(start_up: StartUp) -> Self {
        let mut counts = Self {
            start_up,
            requests: BTreeMap::new(),
            latencies: Counts::new(),
            updates: BTreeMap::new(),
        };
        for (method, routes) in ROUTES {
            for (_, name) in routes {
                counts.add(&group_of(method), format!("{name}_count"), 0);
                if method != "GET" {
                    counts.add(&group_of(method), format!("{name}_fails"), 0);
                }
            }
        }
        counts.count_deprecated(0);
        for name in TIMED {
            counts.set_latency(name, Duration::ZERO);
        }
        counts
    }

    /// `action` is `None` for a request that could not be read.
    pub fn count_request(&mut self, request: &Request, action: Option<&Action>) -> Ticket {
        let first_word = request.path.trim_start_matches('/').split('/').next();
        let mut route = None;
        if let Some((method, routes)) = ROUTES.iter().find(|(it, _)| *it == request.method)
            && let Some((_, name)) = routes.iter().find(|(it, _)| Some(*it) == first_word)
        {
            self.add(&group_of(method), format!("{name}_count"), 1);
            if *method != "GET" {
                route = Some((group_of(method), *name));
            }
        }
        self.count_deprecated(action.and_then(Action::deprecated_key).is_some().into());
        let updated_drive = match action {
            Some(Action::Change(Change::Drive(it))) if it.path_on_host.is_some() => {
                Some(DeviceName::Drive(it.drive_id.clone()))
            }
            _ => None,
        };
        Ticket { route, timed_as: action.and_then(timed_as), updated_drive }
    }

    pub fn count_outcome(&mut self, ticket: Ticket, has_succeeded: bool, time: Duration) {
        if let Some((group, name)) = ticket.route {
            self.add(&group, format!("{name}_fails"), (!has_succeeded).into());
        }
        if has_succeeded && let Some(name) = ticket.timed_as {
            self.set_latency(name, time);
        }
        if let Some(drive) = ticket.updated_drive {
            self.updates.entry(drive).or_default()[usize::from(!has_succeeded)] += 1;
        }
    }

    fn add(&mut self, group: &str, key: String, count: u64) {
        *self.requests.entry(group.into()).or_default().entry(key).or_default() += count;
    }

    fn count_deprecated(&mut self, count: u64) {
        self.add("deprecated_api", "deprecated_http_api_calls".into(), count);
    }

    /// Firecracker times a request in two threads. Here the VM's process times it for both keys.
    fn set_latency(&mut self, name: &str, time: Duration) {
        let micros = time.as_micros().try_into().unwrap_or(u64::MAX);
        self.latencies.insert(name.into(), micros);
        self.latencies.insert(format!("vmm_{name}"), micros);
    }
}

fn group_of(method: &str) -> String {
    format!("{}_api_requests", method.to_lowercase())
}

fn timed_as(action: &Action) -> Option<&'static str> {
    let [full, diff, load, pause, resume] = TIMED;
    match action {
        Action::Change(Change::Snapshot(SnapshotCreate { snapshot_type, .. })) => {
            Some(if *snapshot_type == SnapshotType::Full { full } else { diff })
        }
        Action::Load(_) => Some(load),
        Action::Change(Change::Pause) => Some(pause),
        Action::Change(Change::Resume) => Some(resume),
        _ => None,
    }
}
