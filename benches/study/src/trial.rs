//! What a case can do in one of its trials.

use std::cell::RefCell;
use std::process::Command;

use anyhow::{Context, Result};
use turnstile_harness::process::{Input, Limits, Process};

use crate::network::{Link, Namespace};
use crate::probe::{ProbeResults, Probes};
use crate::results::Measurement;
use crate::sandbox::{Launcher, Ready, Sandbox, Task};
use crate::settings::Size;
use crate::stack::Stack;
use crate::work_dir::WorkDir;

/// A script prints these just before and after what the probes are to see. Each time it then reads
/// a line.
pub const START: &str = "@@start";
pub const STOP: &str = "@@stop";

pub struct Trial<'a> {
    pub launcher: &'a Launcher<'a>,
    pub probes: &'a mut Probes,
    pub limits: Limits<'a>,
    /// What the first sandbox and its clients have run.
    pub commands: RefCell<Vec<String>>,
}

impl<'a> Trial<'a> {
    pub fn stack(&self) -> &'a Stack {
        &self.launcher.stack
    }

    pub fn work_dir(&self) -> &'a WorkDir<'a> {
        self.launcher.work_dir
    }

    pub fn size(&self) -> Size {
        self.work_dir().settings.size
    }

    /// Whether loads do a small and fixed amount of work. On the instruction clock, more would take
    /// minutes and only repeat the figure.
    pub fn has_short_loads(&self) -> bool {
        self.work_dir().settings.instruction_clock && self.size() != Size::Full
    }

    /// The flags that end a run of sysbench or iperf3: `short`, or else the size's seconds.
    pub fn length(&self, short: &str, [quick, full]: [u32; 2]) -> String {
        if self.has_short_loads() {
            return short.into();
        }
        format!("--time={}", self.size().of(1, quick, full))
    }

    /// Does all that can be done before a start is timed.
    pub fn prepare(&self, task: &Task<'_>) -> Result<Ready> {
        if task.number == 0 {
            self.commands.borrow_mut().push(task.script.clone());
        }
        self.launcher.prepare(task)
    }

    /// Returns once the task's script is running.
    pub fn start(&self, task: &Task<'_>) -> Result<Sandbox<'a>> {
        self.prepare(task)?.start(self.limits)
    }

    /// Returns what the task has printed.
    pub fn run(&self, task: &Task<'_>) -> Result<String> {
        self.start(task)?.finish()
    }

    /// Returns what the task has printed, and what the probes saw between [`START`] and [`STOP`].
    pub fn watch(&mut self, task: &Task<'_>) -> Result<(String, ProbeResults)> {
        let mut sandbox = self.start(task)?;
        let before = sandbox.wait_for(START)?;
        let seen = self.probes.watch(|| {
            sandbox.send("");
            sandbox.wait_for(STOP).map(drop)
        })?;
        sandbox.send("");
        Ok((before + &sandbox.finish()?, seen))
    }

    /// A network for one sandbox.
    pub fn link(&self) -> Result<Link> {
        self.link_to(&self.own_side()?, 0)
    }

    /// Where the study's end of each link is.
    pub fn own_side(&self) -> Result<Namespace> {
        if *self.stack() == Stack::Vfio { Namespace::current() } else { Namespace::new() }
    }

    /// A network for the sandbox `number`.
    pub fn link_to(&self, own_side: &Namespace, number: u16) -> Result<Link> {
        match self.stack() {
            Stack::Vfio => self.work_dir().functions.link(number),
            stack => Link::new(own_side, stack, number),
        }
    }

    /// Runs one of the root's programs outside the sandbox, and returns what it has printed.
    pub fn run_client(&self, link: &Link, words: &str) -> Result<String> {
        self.commands.borrow_mut().push(words.into());
        let (program, args) = words.split_once(' ').unwrap_or((words, ""));
        let mut command = Command::new(self.work_dir().root.bin(program));
        link.own_side.start_inside(command.args(args.split_whitespace()))?;
        Process::start(command, Input::pipe()?, self.limits)?.finish()
    }
}

/// A script that runs `server` until it reads a line.
pub fn serve(server: &str) -> String {
    format!(
        "exec 3<&0; {server} & server=$!; {{ read -r _ <&3; kill $server; }} & wait $server; true"
    )
}

/// The figures that the workloads have printed.
pub fn read_figures(output: &str) -> Result<Measurement> {
    let lines = output.lines().filter_map(|it| it.strip_prefix("@@figure ")?.rsplit_once(" = "));
    let mut measurement = Measurement::default();
    for (name, value) in lines {
        measurement.add(name, value.trim().parse()?);
    }
    Ok(measurement)
}

/// The number that follows `label` in what a program has printed.
pub fn number_after(output: &str, label: &str) -> Result<f64> {
    let word = output.rsplit_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let digits = word.map(|it| it.trim_matches(|it: char| !it.is_ascii_digit()));
    digits.and_then(|it| it.parse().ok()).with_context(|| format!("no `{label}` in:\n{output}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_found_amid_a_consoles_output() {
        let output = "noise\r\n@@figure a, ns @ 4 = 1.5\r\nbench: rtime=0.25s\r\n";
        assert_eq!(read_figures(output).unwrap(), Measurement::default().with("a, ns @ 4", 1.5));
        assert_eq!(number_after(output, "rtime=").unwrap(), 0.25);
        assert!(number_after(output, "utime=").is_err());
    }
}
