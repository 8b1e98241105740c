//! Work that needs only the processor.

use anyhow::Result;
use turnstile_harness::program::{Program, output_of};

use crate::claim::{Claim, is_level};
use crate::experiment::{Case, Experiment, many_cpus};
use crate::results::Measurement;
use crate::root::Root;
use crate::sandbox::Task;
use crate::settings::Size;
use crate::stack::Stack::{Gvisor, Host, Runc};
use crate::trial::{Trial, number_after};

const PRIMES: [&str; 2] = ["sysbench", "events/s"];
const ENCODE: [&str; 2] = ["ffmpeg", "encode, s"];

pub const EXPERIMENT: Experiment = Experiment {
    name: "cpu",
    title: "Computing, in sysbench and ffmpeg",
    method: "sysbench tests primes on one thread. ffmpeg encodes a generated H.264 clip as H.265 with \
             the preset slower, on half of the host's processors and at most 16.",
    programs: &[Program::SYSBENCH, Program::FFMPEG],
    make_inputs,
    cases: |settings| {
        let rounds = settings.rounds_or(10);
        vec![Case::new(PRIMES[0], rounds, test_primes), Case::new(ENCODE[0], rounds, encode)]
    },
    claims: &[
        Claim::of_times("A container encodes as fast as the host", "About 65 s each", |run| {
            run.against([&Runc, &Host], ENCODE, is_level)
        })
        .at_full_size(),
        Claim::of_times("Firecracker encodes as fast as the host", "About 65 s each", |run| {
            run.against([run.firecracker(), &Host], ENCODE, is_level)
        })
        .at_full_size(),
        Claim::of_times("gVisor adds nothing to one thread's computing", "In words", |run| {
            run.against([&Gvisor, &Host], PRIMES, is_level)
        }),
        Claim::of_times("Firecracker adds nothing to one thread's computing", "In words", |run| {
            run.against([run.firecracker(), &Host], PRIMES, is_level)
        }),
    ],
    ..Experiment::DEFAULT
};

fn make_inputs(root: &Root, size: Size) -> Result<()> {
    let clip = size.of("64x64:d=0.08", "160x96:d=0.4", "1920x1080:d=30");
    let mut ffmpeg = Program::FFMPEG.command()?;
    ffmpeg.args(["-f", "lavfi", "-i", &format!("testsrc2=s={clip}"), "-c:v", "libx264"]);
    output_of(ffmpeg.arg(root.inputs().join("clip.mp4"))).map(drop)
}

fn test_primes(trial: &mut Trial<'_>) -> Result<Measurement> {
    let length = trial.length("--time=0 --events=100", [3, 10]);
    let output = trial.run(&Task::new(format!("sysbench cpu {length} run")))?;
    Ok(Measurement::default().with(PRIMES[1], number_after(&output, "events per second:")?))
}

fn encode(trial: &mut Trial<'_>) -> Result<Measurement> {
    let cpus = many_cpus();
    let script = format!(
        "ffmpeg -nostdin -hide_banner -nostats -benchmark -threads {cpus} -i \"$INPUTS/clip.mp4\" \
         -c:v libx265 -preset slower -x265-params pools={cpus}:log-level=error -f null -"
    );
    let memory_mib = trial.size().of(512, 512, 4096);
    let output = trial.run(&Task { cpus, memory_mib, ..Task::new(script) })?;
    Ok(Measurement::default().with(ENCODE[1], number_after(&output, "rtime=")?))
}
