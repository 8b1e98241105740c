//! How much of the host's kernel a sandbox reaches.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Context, Result};
use turnstile_harness::program::Program;
use turnstile_harness::vmm::DiskMode;

use super::network;
use crate::claim::{Claim, is_less, is_more};
use crate::experiment::{Case, Experiment};
use crate::probe::ftrace::{Symbols, TracedFunctions, Tracer};
use crate::results::{Measurement, Skip};
use crate::sandbox::Task;
use crate::scores::Scores;
use crate::settings::Size;
use crate::stack::Stack::{self, CloudHypervisor, Gvisor, Qemu, Runc};
use crate::summary::Summary;
use crate::trial::{Trial, serve};

const CASE: &str = "all workloads";
/// This case leaves out the start and the end, which are over before a guest can do anything, or
/// come after it.
const RUNNING: &str = "while they run";
const UNWEIGHTED: &str = "kernel functions, unweighted";
const WEIGHTED: &str = "kernel functions, weighted";
const LOST: &str = "lost calls";
const UNWEIGHTED_NOTE: &str =
    "These counts are unweighted. The paper weighs each function by how exploitable it is.";

pub const EXPERIMENT: Experiment = Experiment {
    name: "attack-surface",
    title: "The host's system calls and kernel functions that are reached",
    method: "ftrace follows all of a stack's processes from their start to their end, or in the \
             second case only while the workloads run. In one sandbox \
             they run sysbench's cpu, memory and fileio, serve iperf3, and idle. Interrupts that come \
             meanwhile count too. Given --scores, the weighted figure is the sum of the functions' scores.",
    programs: &[Program::SYSBENCH, Program::IPERF3, Program::IP],
    needs_root: true,
    measures_storage: true,
    data_mib: |settings| 2 * file_mib(settings.size) + 32,
    cases: |settings| {
        let symbols = Rc::new(OnceCell::new());
        let case = |name| {
            let symbols = Rc::clone(&symbols);
            let is_whole = name == CASE;
            let case =
                Case::new(name, settings.rounds_or(3), move |it| measure(it, &symbols, is_whole));
            // containerd's daemon starts those processes, so they are no descendants.
            case.only(|it| !matches!(it, Stack::Containerd(_)))
        };
        [CASE, RUNNING].map(case).into()
    },
    findings,
    claims: &[
        Claim::of_counts("Firecracker reaches more than QEMU", "The most of all", |run| {
            run.against([run.firecracker(), &Qemu], [CASE, basis(run)], is_more)
        }),
        Claim::of_counts("Firecracker reaches more than a container", "The most of all", |run| {
            run.against([run.firecracker(), &Runc], [CASE, basis(run)], is_more)
        }),
        Claim::of_counts("gVisor reaches more than a container", "In a chart", |run| {
            run.against([&Gvisor, &Runc], [CASE, basis(run)], is_more)
        }),
        Claim::of_counts("Cloud Hypervisor reaches less than Firecracker", "Very few", |run| {
            run.against([&CloudHypervisor, run.firecracker()], [CASE, basis(run)], is_less)
        }),
    ],
    ..Experiment::DEFAULT
};

fn file_mib(size: Size) -> u64 {
    size.of(1, 8, 1024)
}

fn measure(
    trial: &Trial<'_>,
    symbols: &OnceCell<Result<Symbols>>,
    is_whole: bool,
) -> Result<Measurement> {
    let symbols = symbols.get_or_init(Symbols::read).as_ref();
    let symbols =
        symbols.map_err(|error| Skip(format!("ftrace cannot trace functions here: {error}")))?;
    let (seconds, idle_seconds) = trial.size().of((1, 0), (1, 2), (10, 60));
    let file_mib = file_mib(trial.size());
    trial.work_dir().provide_room(2 * file_mib + 32)?;
    let files = format!("sysbench fileio --file-num=4 --file-total-size={file_mib}M");
    let script = format!(
        "read -r _; sysbench cpu --time={seconds} run && sysbench memory --time={seconds} run && (cd \"$DATA\" && \
         {files} prepare && {files} --file-test-mode=rndrw --time={seconds} run) && \
         sleep {idle_seconds} && {{ {}; }}",
        serve(network::SERVER)
    );
    let link = trial.link()?;
    let task = Task { link: Some(&link), data: Some(DiskMode::Cached), ..Task::new(script) };
    let mut ready = trial.prepare(&task)?;
    let tracer = Tracer::attach(&mut ready.command).context("cannot trace")?;
    tracer.set_recording(is_whole)?;
    let reached = tracer.follow(symbols, || {
        let mut sandbox = ready.start(trial.limits)?;
        tracer.set_recording(true)?;
        sandbox.send("");
        sandbox.wait_for(network::LISTENING)?;
        trial.run_client(
            &link,
            &format!("iperf3 --client {} --time {seconds}", link.sandbox_address),
        )?;
        tracer.set_recording(is_whole)?;
        sandbox.stop()
    })?;
    match &trial.work_dir().settings.scores {
        Some(file) => Ok(count(reached, Some(Scores::load(file)?))),
        None => Ok(count(reached, None)),
    }
}

fn count(
    TracedFunctions { functions, lost_calls }: TracedFunctions,
    scores: Option<Scores>,
) -> Measurement {
    // A call without arguments has its other entry points as aliases.
    let prefixes = ["__x64_sys_", "__ia32_sys_", "__do_sys_"];
    let calls =
        functions.iter().filter_map(|name| prefixes.iter().find_map(|it| name.strip_prefix(it)));
    let calls: BTreeSet<String> =
        calls.filter_map(|it| Some(it.split('.').next()?.into())).collect();
    let mut measurement = Measurement::default()
        .with("system calls", calls.len() as f64)
        .with(UNWEIGHTED, functions.len() as f64);
    if let Some(scores) = scores {
        let scored: Vec<_> = functions.iter().filter_map(|it| scores.of(it)).collect();
        measurement.add(WEIGHTED, scored.iter().sum());
        measurement.counts.insert("functions with a score".into(), scored.len() as u64);
    }
    measurement.counts.insert(LOST.into(), lost_calls);
    let lists = [("system calls", calls), ("kernel functions", functions)];
    measurement.lists = lists.map(|(name, it)| (name.into(), it.into_iter().collect())).into();
    measurement
}

fn basis(run: &Summary<'_>) -> &'static str {
    if run.settings().scores.is_some() { WEIGHTED } else { UNWEIGHTED }
}

fn findings(run: &Summary<'_>) -> Vec<String> {
    let mut findings = Vec::new();
    if run.settings().scores.is_none() {
        findings.push(UNWEIGHTED_NOTE.into());
    }
    for trial in run.trials() {
        if let Some(lost @ 1..) = trial.outcome.measurement().and_then(|it| it.counts.get(LOST)) {
            let stack = &trial.job.stack;
            findings
                .push(format!("{stack}'s counts are lower bounds: the trace lost {lost} calls."));
        }
    }
    findings
}
