//! TCP between a sandbox and a namespace beside it.

use anyhow::{Context, Result};
use serde_json::Value;
use turnstile_harness::program::Program;

use crate::claim::{Claim, is_less};
use crate::experiment::{Case, Experiment, WITH_VFIO, many_cpus};
use crate::results::Measurement;
use crate::sandbox::Task;
use crate::stack::Stack::{Gvisor, Host, Runc};
use crate::trial::{Trial, read_figures, serve};

const STREAM: &str = "iperf3";
const RECEIVED: &str = "to the sandbox, Gbit/s";
const REQUESTS: &str = "requests";

pub(super) const SERVER: &str = "iperf3 --server --forceflush --interval 0";
pub(super) const LISTENING: &str = "Server listening";

pub const EXPERIMENT: Experiment = Experiment {
    name: "network",
    title: "TCP bandwidth and request latency",
    method: "The server is in the sandbox, and the client in a network namespace of the study's. A \
             container has a veth and a VM a tap, on a bridge; host has the veth alone, and vfio a NIC on the host's network. A request is \
             one byte each way.",
    programs: &[Program::IPERF3, Program::IP],
    needs_root: true,
    stacks: WITH_VFIO,
    cases: |settings| {
        let rounds = settings.rounds_or(5);
        vec![Case::new(STREAM, rounds, stream), Case::new(REQUESTS, rounds, time_requests)]
    },
    claims: &[
        Claim::of_times("A bridge costs a container some bandwidth", "0.90× host", |run| {
            run.against([&Runc, &Host], [STREAM, RECEIVED], is_less)
        }),
        Claim::of_times(
            "A tap and virtio-net cost more than that bridge",
            "About 0.83× Docker",
            |run| run.against([run.firecracker(), &Runc], [STREAM, RECEIVED], is_less),
        ),
        Claim::of_times("gVisor's bandwidth is far lower", "The outlier", |run| {
            run.against([&Gvisor, &Runc], [STREAM, RECEIVED], |it| it < 0.5)
        }),
        Claim::of_times("gVisor's p90 latency is several times the others'", "3 to 4×", |run| {
            run.against([&Gvisor, &Runc], [REQUESTS, "p90 round trip, µs"], |it| it >= 3.0)
        }),
    ],
    ..Experiment::DEFAULT
};

fn stream(trial: &mut Trial<'_>) -> Result<Measurement> {
    let link = trial.link()?;
    let length = trial.length("--bytes=128M", [3, 10]);
    let task = Task { link: Some(&link), cpus: many_cpus(), ..Task::new(serve(SERVER)) };
    let mut sandbox = trial.start(&task)?;
    let mut measurement = Measurement::default();
    for (name, flag) in [(RECEIVED, ""), ("from the sandbox, Gbit/s", "--reverse")] {
        sandbox.wait_for(LISTENING)?;
        let client = format!("iperf3 --json --client {} {length} {flag}", link.sandbox_address);
        let report: Value = serde_json::from_str(&trial.run_client(&link, &client)?)?;
        let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
        measurement.add(name, rate.with_context(|| format!("iperf3: {}", report["error"]))? / 1e9);
    }
    sandbox.stop()?;
    Ok(measurement)
}

fn time_requests(trial: &mut Trial<'_>) -> Result<Measurement> {
    let link = trial.link()?;
    let address = format!("{}:7007", link.sandbox_address);
    let count = trial.size().of(20, 1000, 100_000);
    let script = serve(&format!("workloads echo {address}"));
    let sandbox =
        trial.start(&Task { link: Some(&link), cpus: many_cpus(), ..Task::new(script) })?;
    let output = trial.run_client(&link, &format!("workloads requests {address} {count}"))?;
    sandbox.stop()?;
    read_figures(&output)
}
