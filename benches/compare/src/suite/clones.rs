//! Restored Linux guests: how soon one has run a command, and what many cost at rest.
//!
//! All guests have the same kernel, parameters and root. Each has run `cat` once and been idle for
//! a second when it is saved. `restore-linux` ends when `cat` has printed a line. `clones` takes
//! the proportional set size of all processes of 1, 10 and 100 guests, a second after the last has
//! printed, which leaves out the host's page tables and KVM's. Modes that copy memory stop at 10.

use std::process::{self, Command};
use std::time::Duration;
use std::{fs, path, thread};

use anyhow::{Result, ensure};
use rustix::process::{getpid, set_child_subreaper};
use turnstile_harness::oci;
use turnstile_harness::undo::Undo;
use turnstile_harness::usage::proportional_mib_of_descendants;
use turnstile_harness::vmm::Vmm;

use crate::clock::Clock;
use crate::contender::{Attachment, Contender, Group, Memory, Runtime};
use crate::experiment::{Experiment, Need, Trial};
use crate::guest_files::{AGENT_TREE, GREETING};
use crate::instance::VmDirectory;
use crate::instance::linux::{self, GREET_AND_WAIT};
use crate::meter::{EPT_VIOLATIONS, Meter, Span, USER_EXITS};
use crate::metric::{EXITS, Metric, Readings};
use crate::target::{Rival, Target};
use crate::vm::{MEMORY_MIB, Vm};

const FIRST_OUTPUT: &str = "restore-linux";

/// The numbers of clones at which their memory is read, each with the column for one clone's share.
const COUNTS: [(u32, Metric); 3] = [
    (1, Metric::cost("PSS of 1, MiB")),
    (10, Metric::cost("Each of 10")),
    (100, Metric::cost("Each of 100")),
];
const GROWTH: Metric = Metric::cost("Each of the last 90 over each of the 9 before");

/// What a clone does after its restore is done by then.
const SETTLE: Duration = Duration::from_secs(1);

pub fn suite(clock: Clock) -> Vec<Experiment> {
    let time = clock.milliseconds();
    let first_output = (FIRST_OUTPUT, "`exec` to a command's first output in restored Linux");
    let clones = ("clones", "Idle clones of a Linux guest with 256 MiB");
    let [one, ten, hundred] = COUNTS.map(|(_, metric)| metric);
    vec![
        Experiment {
            targets: vec![
                Target::relative(time, 0.5, Rival::AnyPeer),
                Target::relative(time, 0.05, Rival::Named("turnstile-cold")),
                Target::relative(time, 1.0, Rival::Named("runc")),
                Target::relative(EPT_VIOLATIONS, 0.05, Rival::Firecracker),
                Target::NO_WAITING,
            ],
            needs: vec![Need::Kernel, Need::Root],
            trials_per_round: 3,
            ..Experiment::new(
                first_output,
                Group::Snapshot,
                &[time, EPT_VIOLATIONS, EXITS, USER_EXITS],
                time_first_output,
            )
        },
        Experiment {
            targets: vec![Target::absolute(hundred, 6.0), Target::absolute(GROWTH, 1.05)],
            needs: vec![Need::Kernel, Need::Root],
            admits: Box::new(|contender| max_clones(contender) > 0),
            ..Experiment::new(clones, Group::Snapshot, &[one, ten, hundred, GROWTH], weigh_clones)
        },
    ]
}

fn time_first_output(trial: Trial<'_>) -> Result<Readings> {
    let Trial { bench, contender, .. } = trial;
    let span = match (contender.runtime, contender.attachment) {
        (Runtime::Runc, _) => time_container(trial)?,
        (_, Attachment::Cold) => {
            let machine = linux::machine(trial, MEMORY_MIB)?;
            let mut meter = Meter::new(bench)?;
            let start = meter.start()?;
            let instance = linux::boot(trial, machine, GREET_AND_WAIT)?;
            let span = meter.stop(&start, Some(&instance.vm))?;
            span.print_profile(trial, FIRST_OUTPUT);
            span
        }
        _ => {
            let snapshot = linux::warm_snapshot(trial)?;
            let directory = VmDirectory::create(bench)?;
            let mut meter = Meter::new(bench)?;
            let start = meter.start()?;
            let mut instance = linux::restore(trial, directory, &snapshot)?;
            let span = meter.stop(&start, Some(&instance.vm))?;
            span.print_profile(trial, FIRST_OUTPUT);
            instance.exchange("alive", "alive")?;
            span
        }
    };
    let mut readings = span.readings(1.0);
    readings.push((bench.clock.milliseconds(), span.less_idle(span.time.as_secs_f64() * 1e3)));
    Ok(readings)
}

/// Runs the same command on the same files, in a container that has the runtime's defaults.
fn time_container(Trial { bench, contender, .. }: Trial<'_>) -> Result<Span> {
    let bundle = tempfile::tempdir_in(bench.directory())?;
    // runc refuses a root that lies behind a symbolic link.
    let tree = path::absolute(bench.directory().join(AGENT_TREE))?.canonicalize()?;
    let config = oci::config(&contender.program, bundle.path(), &tree, GREET_AND_WAIT)?;
    fs::write(bundle.path().join(oci::CONFIG_FILE), config.to_string())?;
    let mut command = Command::new(&contender.program);
    command.current_dir(&bundle).arg("run").arg(format!("compare-{}", process::id()));

    let mut meter = Meter::new(bench)?;
    let start = meter.start()?;
    let mut container = Vm::spawn(bench, command)?;
    let line = container.next_line()?;
    let span = meter.stop(&start, None)?;
    container.finish()?;
    ensure!(line == GREETING, "the command said `{line}`");
    Ok(span)
}

/// A clone that copies its snapshot takes too much memory for there to be 100. Of Cloud Hypervisor's
/// modes, the one with a sparse snapshot copies the least.
fn max_clones(contender: &Contender) -> u32 {
    match (contender.runtime, contender.attachment) {
        (_, Attachment::Saved(Memory::Shared)) => 10,
        (Runtime::Vm(Vmm::CloudHypervisor { .. } | Vmm::Firecracker { pci: true, .. }), _) => 0,
        (_, Attachment::Saved(_)) => 100,
        _ => 0,
    }
}

fn weigh_clones(trial: Trial<'_>) -> Result<Readings> {
    let snapshot = linux::warm_snapshot(trial)?;
    let _limit = Undo::raise("/proc/sys/fs/inotify/max_user_instances", 512)?;
    // A helper that leaves its parent is then counted too.
    set_child_subreaper(Some(getpid()))?;
    let before = proportional_mib_of_descendants()?;

    let mut clones = Vec::new();
    let mut totals = Vec::new();
    let mut readings = Vec::new();
    for (count, metric) in COUNTS.into_iter().filter(|it| it.0 <= max_clones(trial.contender)) {
        while clones.len() < count as usize {
            clones.push(linux::restore(trial, VmDirectory::create(trial.bench)?, &snapshot)?);
        }
        thread::sleep(SETTLE);
        let total = proportional_mib_of_descendants()? - before;
        totals.push(total);
        readings.push((metric, total / f64::from(count)));
    }
    if let [one, ten, hundred] = totals[..] {
        readings.push((GROWTH, ((hundred - ten) / 90.0) / ((ten - one) / 9.0)));
    }
    for clone in &mut clones {
        clone.exchange("alive", "alive")?;
    }
    Ok(readings)
}
