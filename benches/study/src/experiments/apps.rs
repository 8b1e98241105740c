//! A cache and a database, under load from outside the sandbox.

use anyhow::{Context, Result};
use turnstile_harness::program::Program;
use turnstile_harness::vmm::DiskMode;

use crate::chart::Chart;
use crate::claim::{Claim, Evidence, is_less};
use crate::experiment::{Case, Experiment, many_cpus};
use crate::results::{Measurement, point};
use crate::rounds::Rounds;
use crate::sandbox::Task;
use crate::settings::Size;
use crate::stack::Stack::{self, Gvisor, Runc};
use crate::summary::Summary;
use crate::trial::{Trial, number_after, read_figures, serve};

const CACHE: [&str; 2] = ["memcached", "operations/s"];
const DATABASE: &str = "mariadb";
const TRANSACTIONS: &str = "transactions/s";

pub const EXPERIMENT: Experiment = Experiment {
    name: "apps",
    title: "memcached and MariaDB",
    method: "The clients are outside the sandbox, linked as in the study network. memcached gets YCSB's \
             workload A: half reads and half updates, with keys by Zipf's law. MariaDB stands in for \
             the paper's MySQL, under sysbench's oltp_read_write, with its tables on the stack's storage.",
    programs: &[Program::MEMCACHED, Program::MARIADB, Program::SYSBENCH, Program::IP],
    needs_root: true,
    measures_storage: true,
    data_mib: |settings| database_mib(settings.size),
    cases: |settings| {
        let rounds = settings.rounds_or(3);
        vec![Case::new(CACHE[0], rounds, load_cache), Case::new(DATABASE, rounds, load_database)]
    },
    charts: |run| {
        vec![Chart::of_case(run, CACHE[0]), Chart::of_curves(run, DATABASE, DATABASE, "threads")]
    },
    claims: &[
        Claim::of_times(
            "memcached is slower in Firecracker than in a container",
            "In a chart",
            |run| run.against([run.firecracker(), &Runc], CACHE, is_less),
        ),
        Claim::of_times("memcached is slower in gVisor than in a container", "In a chart", |run| {
            run.against([&Gvisor, &Runc], CACHE, is_less)
        }),
        Claim::of_times(
            "The database does about half as much in Firecracker",
            "About 0.5×",
            |run| does_half(run, run.firecracker()),
        )
        .at_full_size(),
        Claim::of_times("The database does about half as much in gVisor", "About 0.5×", |run| {
            does_half(run, &Gvisor)
        })
        .at_full_size(),
        Claim::of_times(
            "In a container the database is at its best near 50 threads",
            "About 50",
            |run| {
                let points = run.points(&Runc, DATABASE, TRANSACTIONS);
                let (near, far): (Vec<_>, _) =
                    points.into_iter().partition(|(threads, _)| (30..=70).contains(threads));
                Ok(Evidence::ratio(TRANSACTIONS, &best(near)?, &best(far)?, |it| it >= 1.0))
            },
        )
        .needs("many cores")
        .at_full_size(),
    ],
    ..Experiment::DEFAULT
};

fn load_cache(trial: &mut Trial<'_>) -> Result<Measurement> {
    let link = trial.link()?;
    let cpus = many_cpus();
    let script =
        serve(&format!("memcached -u root -m 256 -c 256 -t {cpus} -l {}", link.sandbox_address));
    let sandbox = trial.start(&Task { link: Some(&link), cpus, ..Task::new(script) })?;
    let (records, clients) = trial.size().of((20, 2), (500, 4), (100_000, 32));
    let millis = if trial.has_short_loads() { 150 } else { trial.size().of(1000, 3000, 60_000) };
    let address = link.sandbox_address;
    let client = format!("workloads cache-load {address}:11211 {records} {millis} {clients}");
    let output = trial.run_client(&link, &client)?;
    sandbox.stop()?;
    read_figures(&output)
}

fn load_database(trial: &mut Trial<'_>) -> Result<Measurement> {
    let link = trial.link()?;
    let size = trial.size();
    let (pool_mib, log_mib) = size.of((16, 4), (64, 16), (2048, 96));
    trial.work_dir().provide_room(database_mib(size))?;
    let server = format!(
        "mariadbd --no-defaults --user=root --datadir=\"$DATA/db\" --tmpdir=\"$DATA\" --socket= \
         --bind-address={} --skip-grant-tables --skip-name-resolve --max-connections=200 \
         --innodb-buffer-pool-size={pool_mib}M --innodb-log-file-size={log_mib}M",
        link.sandbox_address
    );
    let task = Task::new(format!("mkdir -p \"$DATA/db/sbtest\"; {}", serve(&server)));
    let cpus = many_cpus();
    let memory_mib = 512 + 2 * pool_mib;
    let task = Task { link: Some(&link), data: Some(DiskMode::Cached), cpus, memory_mib, ..task };
    let mut sandbox = trial.start(&task)?;
    sandbox.wait_for("ready for connections")?;

    let (tables, rows) = size.of((1, 100), (1, 2000), (3, 1_000_000));
    let length = trial.length("--time=0 --events=32", [4, 60]);
    let sysbench = |words: &str| {
        let target =
            format!("--mysql-host={} --tables={tables} --table-size={rows}", link.sandbox_address);
        trial.run_client(&link, &format!("sysbench oltp_read_write {target} {words}"))
    };
    sysbench("prepare")?;
    let mut measurement = Measurement::default();
    for threads in size.of(&[1][..], &[1, 8], &[10, 30, 50, 70, 100, 130, 160]) {
        let output = sysbench(&format!("--threads={threads} {length} run"))?;
        let rate = number_after(&output, "transactions:")? / number_after(&output, "total time:")?;
        measurement.add(point(TRANSACTIONS, threads), rate);
    }
    sandbox.stop()?;
    Ok(measurement)
}

fn database_mib(size: Size) -> u64 {
    size.of(128, 256, 8192)
}

/// The number of threads that does the most.
fn best(points: Vec<(u32, Rounds)>) -> Result<Rounds> {
    let named = points.into_iter().map(|(threads, it)| it.with(format!("with threads={threads}")));
    named
        .reduce(Rounds::higher)
        .context("The database has no result for a stack or a number of threads.")
}

fn does_half(run: &Summary<'_>, stack: &Stack) -> Result<Evidence> {
    let [one, base] = [stack, &Runc].map(|it| best(run.points(it, DATABASE, TRANSACTIONS)));
    Ok(Evidence::ratio(TRANSACTIONS, &one?, &base?, |it| (0.35..0.65).contains(&it)))
}
