//! `turnstile ps`: lists this user's VMs, and for root those of every user.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use turnstile_api::control::{ask_all, fetch_stats};
use turnstile_sys::Context;

use crate::control::Session;
use crate::detach::{self, LogReader};
use crate::failure::Failure;
use crate::output;
use crate::units::bytes;

const TITLES: [&str; 6] = ["ID", "STATUS", "PID", "CPUS", "MEMORY", "COMMAND"];

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// Also list the detached VMs that have ended, as long as their logs are kept
    #[arg(short, long)]
    all: bool,

    /// Print only the IDs of your own VMs
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,

    /// Print an array with an object for each VM
    #[arg(long)]
    json: bool,
}

/// A VM as `--json` gives it. What is not known is null.
#[derive(Default, Serialize)]
struct Row {
    id: String,
    state: State,
    exit_status: Option<u8>,
    pid: Option<u32>,
    uptime_seconds: Option<u64>,
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    command: Vec<String>,
    detached: Option<bool>,
    emulated: Option<bool>,
    agent: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    #[default]
    Unresponsive,
    Exited,
}

pub fn run(options: Options) -> Result<u8, Failure> {
    turnstile_sys::descriptors::allow_all();
    let mut vms = ask_all(describe);
    if options.all {
        for id in detach::logged_ids() {
            vms.entry(id).or_insert_with_key(|id| Some(describe_ended(id)));
        }
    }
    let rows: Vec<_> =
        vms.into_iter().map(|(id, row)| Row { id, ..row.unwrap_or_default() }).collect();
    output::print(if options.json {
        serde_json::to_string_pretty(&rows).context("list the VMs")? + "\n"
    } else if options.quiet {
        rows.into_iter().filter(|row| !row.id.contains('/')).map(|row| row.id + "\n").collect()
    } else {
        output::table(TITLES, rows.iter().map(cells))
    })
}

fn describe(socket: &Path) -> io::Result<Row> {
    match Session::describe(socket) {
        Ok(vm) => Ok(Row {
            state: State::Running,
            pid: Some(vm.pid),
            uptime_seconds: Some(vm.started.elapsed().unwrap_or_default().as_secs()),
            cpus: Some(vm.cpus),
            memory_bytes: Some(vm.memory_mib << 20),
            command: vm.command,
            detached: Some(vm.is_detached),
            emulated: Some(vm.is_emulated),
            agent: Some(vm.has_agent),
            ..Row::default()
        }),
        Err(error) if error.kind() == io::ErrorKind::Unsupported => describe_by_stats(socket),
        Err(error) => Err(error),
    }
}

/// A container's VM, and one that Firecracker's API drives, serve only their statistics.
fn describe_by_stats(socket: &Path) -> io::Result<Row> {
    let answer = fetch_stats(socket)?;
    Ok(Row {
        state: State::Running,
        pid: answer.process.map(|pid| pid.as_raw_nonzero().get().cast_unsigned()),
        uptime_seconds: Some(Duration::from_nanos(answer.stats.elapsed_ns).as_secs()),
        cpus: answer.stats.vcpus.len().try_into().ok(),
        memory_bytes: Some(answer.stats.memory_bytes),
        emulated: Some(answer.stats.host.emulated),
        ..Row::default()
    })
}

fn describe_ended(id: &str) -> Row {
    let mut row = Row { state: State::Exited, detached: Some(true), ..Row::default() };
    if let Ok(Some(log)) = LogReader::open(id) {
        row.exit_status = log.final_status().unwrap_or_default();
    }
    row
}

fn cells(row: &Row) -> [String; TITLES.len()] {
    let status = match (row.state, row.exit_status) {
        (State::Running, _) => format!("Up {}", age(row.uptime_seconds.unwrap_or(0))),
        (State::Unresponsive, _) => "Not answering".into(),
        (State::Exited, Some(status)) => format!("Exited ({status})"),
        (State::Exited, None) => "Exited".into(),
    };
    let number = |number: Option<u32>| number.map_or("-".into(), |number| number.to_string());
    let memory = row.memory_bytes.map_or("-".into(), bytes);
    let command = row.command.join(" ").chars().take(40).collect();
    [row.id.clone(), status, number(row.pid), number(row.cpus), memory, command]
}

fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}
