//! Short tasks like FastIOV's four, which fetch their input and then compute.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fmt::Write, thread};

use anyhow::{Result, ensure};
use turnstile_harness::process::{Input, Process};
use turnstile_harness::program::{Program, output_of};

use super::crowd::{self, Crowd};
use crate::experiment::Case;
use crate::network::Namespace;
use crate::results::Measurement;
use crate::root::Root;
use crate::settings::{Settings, Size};
use crate::stack::Stack;
use crate::trial::Trial;
use crate::work_dir::write_noise;

const PORT: u16 = 18_080;

/// A task's input has its name.
pub const NAMES: [&str; 4] = ["image", "compression", "scientific", "inference"];

/// How many times smaller than the paper's the inputs are.
fn divisor(size: Size) -> u64 {
    size.of(100, 20, 1)
}

pub fn make_inputs(root: &Root, size: Size) -> Result<()> {
    let [image, text, edges, weights] = NAMES.map(|it| root.inputs().join(it));
    let picture = format!("testsrc2=s={}", size.of("160x120", "640x480", "1920x1080"));
    let mut ffmpeg = Program::FFMPEG.command()?;
    output_of(
        ffmpeg.args(["-f", "lavfi", "-i", &picture, "-frames:v", "1", "-f", "mjpeg"]).arg(image),
    )?;
    let mut lines = String::new();
    while (lines.len() as u64) < 9_700_000 / divisor(size) {
        writeln!(lines, "line {} of {}", lines.len(), lines.len() % 977)?;
    }
    fs::write(text, lines)?;
    // Ten edges a node, and 25.6 million weights.
    write_noise(&edges, 8_000_000 / divisor(size))?;
    write_noise(&weights, (98 << 20) / divisor(size).min(98))
}

pub fn case_name(task: &str) -> String {
    format!("task {task}")
}

pub fn cases(settings: &Settings) -> [Case; 4] {
    NAMES.map(|task| Case::new(case_name(task), settings.rounds_or(3), move |it| measure(it, task)))
}

fn measure(trial: &Trial<'_>, task: &str) -> Result<Measurement> {
    let size = trial.size();
    let work = match task {
        "image" => "ffmpeg -v error -f mjpeg -i - -s 100x100 -f mjpeg - > /dev/null".into(),
        "compression" => "gzip > /dev/null".into(),
        "scientific" => format!("workloads graph {}", 100_000 / divisor(size)),
        _ => format!("workloads infer {}", 160 / divisor(size)),
    };
    let own_side = trial.own_side()?;
    // The host's own network may reach far, so only the NICs' side of it gets the server.
    let address = match trial.stack() {
        Stack::Vfio => trial.link()?.own_address,
        _ => Ipv4Addr::UNSPECIFIED,
    };
    let _server = serve_inputs(trial, &own_side, address)?;
    let crowd = Crowd { count: size.of(1, 1, 10), memory_mib: crowd::DEFAULT_MIB };
    let (measurement, _) = crowd.run(trial, Some(&own_side), |link| {
        let server = link.map_or(address, |it| it.own_address);
        format!("set -o pipefail; wget -q -Y off -O - http://{server}:{PORT}/{task} | {work}")
    })?;
    Ok(measurement)
}

/// Returns once the server listens.
fn serve_inputs<'a>(trial: &Trial<'a>, side: &Namespace, address: Ipv4Addr) -> Result<Process<'a>> {
    let root = &trial.work_dir().root;
    let mut httpd = Command::new(root.bin("httpd"));
    side.start_inside(
        httpd.args(["-f", "-p", &format!("{address}:{PORT}"), "-h"]).arg(root.inputs()),
    )?;
    let mut server = Process::start(httpd, Input::pipe()?, trial.limits)?;
    let start = Instant::now();
    while side.run_inside(|| Ok(TcpStream::connect((address, PORT))?)).is_err() {
        ensure!(start.elapsed() < Duration::from_mins(1), server.explain("httpd does not listen"));
        thread::sleep(Duration::from_millis(20));
    }
    Ok(server)
}
