//! The time of `true` in an image, and the memory of idle VMs of one image.

use std::fs::{self, File};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};
use turnstile_harness::host::first_cpu_busy_time;
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::program::{self, output_of};
use turnstile_harness::rounds::{Series, in_turn};
use turnstile_harness::stats::figure;
use turnstile_harness::usage::proportional_mib_of_descendants;
use turnstile_image::testing::{ImageBuilder, LayerBuilder};

use crate::Bench;

const LAYOUT: &str = "./layout";

/// The ways to run Turnstile, each with its further flags.
const MODES: [&[&str]; 4] = [&[], &["--net", "user"], &["-v", "tree:/src"], &["--no-boot-cache"]];

/// What a run leaves to the background is done by then.
const SETTLE: Duration = Duration::from_millis(500);
const DAEMON_TIMEOUT: Duration = Duration::from_mins(10);
/// With a volume, it takes two runs to save the boot, and a third to record the working set.
const WARM_UP_RUNS: usize = 3;
const IDLE_VMS: u32 = 10;

pub fn make_image(bench: &Bench<'_>) -> Result<()> {
    ImageBuilder::new()
        .layer(LayerBuilder::new().host_path("", &bench.tree))
        .write_layout(bench.dir.join(LAYOUT));
    Ok(())
}

fn name_of(flags: &[&str]) -> String {
    format!("turnstile {}", flags.join(" ")).trim().into()
}

pub fn time(bench: &Bench<'_>) -> Result<String> {
    let docker = Docker::start(bench)?;
    let mut contenders = vec![("docker run --rm --network none".to_owned(), docker.run_true())];
    for flags in MODES {
        let mut command = bench.turnstile();
        command.args(["--image", LAYOUT]).args(flags).args(["--", "true"]);
        contenders.push((name_of(flags), command));
    }
    let mut series = Vec::new();
    for (name, mut command) in contenders {
        for _ in 0..WARM_UP_RUNS {
            output_of(&mut command)?;
        }
        series.push((Series::new(name), command));
    }
    for round in 0..bench.options.rounds {
        for (series, command) in in_turn(round, &mut series) {
            series.measure(|_| time_once(command));
        }
    }
    let mut rows = Vec::new();
    for (series, _) in series {
        ensure!(series.failure.is_none(), "{}: {:?}", series.contender, series.failure);
        let [elapsed, busy] = [0, 1].map(|index| cell(series.spread(|it| Some(it[index]))));
        rows.push(vec![series.contender, elapsed, busy]);
    }
    Ok(table(&["Running `true`", "ms", "Of those, with the first CPU busy"], 1, rows))
}

fn time_once(command: &mut Command) -> Result<[f64; 2]> {
    thread::sleep(SETTLE);
    let busy_before = first_cpu_busy_time()?;
    let started = Instant::now();
    output_of(command)?;
    Ok([started.elapsed(), first_cpu_busy_time()? - busy_before].map(|it| it.as_secs_f64() * 1e3))
}

pub fn weigh(bench: &Bench<'_>) -> Result<String> {
    // A detached VM leaves its parent.
    set_child_subreaper(Some(getpid()))?;
    let mut rows = Vec::new();
    for flags in MODES {
        let run = |more: &[&str]| {
            output_of(bench.turnstile().args(["--image", LAYOUT]).args(flags).args(more))
        };
        for _ in 0..WARM_UP_RUNS {
            run(&["--", "true"])?;
        }
        let before = proportional_mib_of_descendants()?;
        let mut ids = Vec::new();
        let mut totals = Vec::new();
        for count in [1, IDLE_VMS] {
            while ids.len() < count as usize {
                ids.push(run(&["--detach", "--", "sleep", "100000"])?.trim().to_owned());
            }
            thread::sleep(SETTLE);
            totals.push(proportional_mib_of_descendants()? - before);
        }
        output_of(bench.turnstile().arg("stop").args(ids))?;
        let further = (totals[1] - totals[0]) / f64::from(IDLE_VMS - 1);
        rows.push(vec![name_of(flags), figure(totals[0]), figure(further)]);
    }
    Ok(table(&["Idle VMs", "PSS of the first, MiB", "Of each further one"], 1, rows))
}

/// A daemon of the benchmark's own, which has the same files as an image.
struct Docker {
    daemon: std::process::Child,
    host: String,
}

impl Docker {
    fn start(bench: &Bench<'_>) -> Result<Self> {
        let dir = bench.dir.join("docker");
        fs::create_dir(&dir)?;
        let host = format!("unix://{}", dir.join("socket").display());
        let log = File::create(dir.join("log"))?;
        let mut command = Command::new(program::find("dockerd")?);
        command.args(["--host", &host, "--bridge=none", "--iptables=false", "--ip-forward=false"]);
        for name in ["data-root", "exec-root", "pidfile"] {
            command.arg(format!("--{name}")).arg(dir.join(name));
        }
        let daemon = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        let mut docker = Self { daemon, host };

        let started = Instant::now();
        while !dir.join("socket").exists() || output_of(docker.client().arg("version")).is_err() {
            let is_starting =
                docker.daemon.try_wait()?.is_none() && started.elapsed() < DAEMON_TIMEOUT;
            ensure!(
                is_starting,
                "dockerd has not started: {}",
                fs::read_to_string(dir.join("log"))?
            );
            thread::sleep(SETTLE);
        }
        let archive = dir.join("tree.tar");
        output_of(
            Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(&bench.tree).arg("."),
        )?;
        output_of(docker.client().arg("import").arg(&archive).arg("bench"))
            .context("docker import")?;
        Ok(docker)
    }

    fn client(&self) -> Command {
        let mut command = Command::new("docker");
        command.args(["--host", &self.host]);
        command
    }

    fn run_true(&self) -> Command {
        let mut command = self.client();
        command.args(["run", "--rm", "--network", "none", "bench", "true"]);
        command
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        // SIGTERM lets the daemon end its containerd. Both calls fail only if it has gone already.
        let _ = kill_process(Pid::from_child(&self.daemon), Signal::TERM);
        let _ = self.daemon.wait();
    }
}
