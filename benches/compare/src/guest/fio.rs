//! fio's jobs on the disk. One fio runs them all, since it takes long to start.
//!
//! A window lies within a job's steady state, and the block layer's statistics count its requests.

use std::fs::{self, File};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::mount::{MountFlags, mount};
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::Operation;
use turnstile_harness::fio::{Job, Report};

use super::window;
use crate::scheduling;
use crate::task::{BLOCK_BYTES, FioJob, NEW_BYTE, Window};

pub const DISK: &str = "/dev/vdb";
const STATISTICS: &str = "/sys/block/vdb/stat";

/// A job starts once it has read a line from this pipe.
const GATE: &str = "/tmp/gate";
const REPORT: &str = "/tmp/report";

const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub fn run(jobs: &[FioJob], length: Duration) -> Result<Vec<Window>> {
    mount("tmpfs", "/tmp", "tmpfs", MountFlags::empty(), c"")?;
    mkfifoat(CWD, GATE, Mode::RWXU)?;
    let mut fio = Command::new("/bin/fio");
    fio.args("--eta=never --max-jobs=32 --thread --disk_util=0 --invalidate=0".split(' '));
    fio.args("--clat_percentiles=0 --lat_percentiles=1 --percentile_list=99".split(' '));
    fio.arg(format!("--buffer_pattern={NEW_BYTE:#x}"));
    for &job in jobs {
        fio.args(flags(job, length)?.split(' ')).arg(format!("--exec_prerun=read line <{GATE}"));
    }
    let mut fio = fio.current_dir("/tmp").stdout(File::create(REPORT)?).spawn()?;

    // fio must stand still while the counts are read.
    scheduling::run_first()?;
    let mut windows: Vec<_> =
        jobs.iter().map(|&job| measure(job, length)).collect::<Result<_>>()?;
    let status = fio.wait()?;
    ensure!(status.success(), "fio: {status}");
    let reports = Report::parse_all(&fs::read_to_string(REPORT)?)?;
    ensure!(reports.len() == jobs.len(), "fio has left out jobs");
    for (window, report) in windows.iter_mut().zip(reports) {
        window.p99_ns = Some(report.latency_ns(99.0)?);
    }
    Ok(windows)
}

fn flags(job: FioJob, length: Duration) -> Result<String> {
    let common = Job {
        file: DISK,
        operation: if job.operation == Operation::Read { "randread" } else { "randwrite" },
        block_kib: (BLOCK_BYTES >> 10).try_into()?,
        engine: "libaio",
        depth: job.depth,
        direct: true,
        millis: Some((length + slack(length)).as_millis().try_into()?),
    };
    let batch = if job.is_batched { job.depth } else { 1 };
    Ok(format!(
        "{common} --stonewall --ramp_time={}us --iodepth_batch_submit={batch} \
         --iodepth_batch_complete_min={batch}",
        window::warm_up(length).as_micros()
    ))
}

/// How much longer a job runs than its warm-up and its window.
fn slack(length: Duration) -> Duration {
    (length / 5).max(Duration::from_millis(12))
}

fn measure(job: FioJob, length: Duration) -> Result<Window> {
    let job_length = window::warm_up(length) + length + slack(length);
    // This returns once the last job has ended, and fio waits before this one.
    fs::write(GATE, "\n")?;
    let at_gate = blocks_done(job.operation)?;
    let mut last_at_rest = Instant::now();
    while blocks_done(job.operation)? == at_gate {
        last_at_rest = Instant::now();
        thread::sleep(POLL_INTERVAL);
    }
    let mut spinner = None;
    if job.is_beside_spinner {
        let end = Instant::now() + job_length;
        spinner = Some(thread::spawn(move || spin_until(end)));
    }
    thread::sleep(window::warm_up(length));
    let window = window::measure(|| {
        let before = blocks_done(job.operation)?;
        thread::sleep(length);
        ensure!(last_at_rest.elapsed() < job_length, "fio's job ended within its window");
        Ok(blocks_done(job.operation)? - before)
    })?;
    if let Some(spinner) = spinner {
        spinner.join().expect("the spinner does not panic")?;
    }
    Ok(window)
}

/// The spinner gives way to fio at once, so that any delay is the host's and not the guest's own.
fn spin_until(end: Instant) -> Result<()> {
    scheduling::run_last()?;
    while Instant::now() < end {}
    Ok(())
}

/// Goes by sectors, since Linux may merge requests (its Documentation/block/stat.rst).
fn blocks_done(operation: Operation) -> Result<usize> {
    let field = if operation == Operation::Read { 2 } else { 6 };
    let statistics = fs::read_to_string(STATISTICS)?;
    let sectors = statistics.split_whitespace().nth(field).context("the disk has no statistics")?;
    Ok(sectors.parse::<usize>()? * SECTOR_BYTES as usize / BLOCK_BYTES)
}
