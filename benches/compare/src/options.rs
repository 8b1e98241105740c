//! The command line.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Parser;

use crate::clock::Clock;

/// Measures Turnstile beside other VMMs, and prints the results as Markdown.
///
/// The exit status is 1 if a contender failed a trial, and 2 if nothing could be measured. A missed
/// target is a result, not a failure.
#[derive(Debug, Parser)]
pub struct Options {
    /// Turnstile's binary [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    pub turnstile: Option<PathBuf>,
    /// Another build of Turnstile, to see what a change does
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Firecracker's binary [default: `firecracker` on PATH]
    #[arg(long, value_name = "FILE")]
    pub firecracker: Option<PathBuf>,
    /// Cloud Hypervisor's binary [default: `cloud-hypervisor` on PATH]
    #[arg(long, value_name = "FILE")]
    pub cloud_hypervisor: Option<PathBuf>,
    /// QEMU's binary [default: `qemu-system-x86_64` on PATH]
    #[arg(long, value_name = "FILE")]
    pub qemu: Option<PathBuf>,
    /// Turnstile's virtio-fs server [default: the `turnstile-fsd` beside this program]
    #[arg(long, value_name = "FILE")]
    pub fsd: Option<PathBuf>,
    /// QEMU's virtiofsd, written in C [default: /usr/lib/qemu/virtiofsd, if it is that one]
    #[arg(long, value_name = "FILE")]
    pub c_virtiofsd: Option<PathBuf>,
    /// A release build of the `virtiofsd` crate [default: `virtiofsd` on PATH]
    #[arg(long, value_name = "FILE")]
    pub rust_virtiofsd: Option<PathBuf>,
    /// runc's binary [default: `runc` on PATH]
    #[arg(long, value_name = "FILE")]
    pub runc: Option<PathBuf>,
    /// gVisor's binary [default: `runsc` on PATH]
    #[arg(long, value_name = "FILE")]
    pub runsc: Option<PathBuf>,

    /// A Linux kernel with a PVH note, for the loads that have a Linux guest
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Run the Linux loads on an emulated host with one CPU, whose clock counts instructions
    #[arg(long, requires = "kernel", conflicts_with = "keep_awake")]
    pub instruction_clock: bool,
    /// Show where each load's instructions go, by layer and by symbol. This adds to the figures
    #[arg(long, requires = "instruction_clock")]
    pub profile: bool,
    /// A root directory that has `true`, for the load `command`
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub rootfs: Option<PathBuf>,

    /// Run only these; a trailing `*` matches any ending
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub loads: Vec<String>,
    /// Measure only these; a trailing `*` matches any ending
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub contenders: Vec<String>,
    /// Measure although this program or Turnstile is a debug build. Every table is then marked
    #[arg(long)]
    pub allow_debug_build: bool,
    /// Write the main figures to this file
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// End with the main figures beside those that --record wrote to this file
    #[arg(long, value_name = "FILE")]
    pub beside: Option<PathBuf>,
    /// Print the names of the loads and the contenders
    #[arg(long)]
    pub list: bool,

    /// How often each contender runs each load; once on the instruction clock
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = positive::<usize>)]
    #[arg(default_value_if("instruction_clock", "true", "1"))]
    pub rounds: usize,
    /// Try up to N times for a trial in which no hypervisor below this host steals CPU time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive::<usize>)]
    pub attempts: usize,
    /// The timed part of a trial; 60 on the instruction clock, and twice as long if paced or idle
    #[arg(long, value_name = "N", default_value_t = 150, value_parser = positive::<u64>)]
    #[arg(default_value_if("instruction_clock", "true", "60"))]
    pub millis: u64,
    /// The size of the tree that `share-walk` and `share-unpack` use; 500 on the instruction clock
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = positive::<usize>)]
    #[arg(default_value_if("instruction_clock", "true", "500"))]
    pub files: usize,
    /// Keep idle CPUs from halting meanwhile, so that a wake-up never waits for a hypervisor below
    #[arg(long)]
    pub keep_awake: bool,
    /// Where the image goes, which should be a real file system [default: beside this program]
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// Create the image with writes of this size, which sets the size of its folios
    #[arg(long, value_name = "KIB", default_value_t = 4, value_parser = folio_kib)]
    pub folio_kib: u32,

    /// This process is on the emulated host, and its files are in this directory
    #[arg(long, hide = true, value_name = "DIR")]
    pub staged: Option<PathBuf>,
    /// This process is the init of a Linux guest
    #[arg(long, hide = true)]
    pub guest: bool,
    /// This process is the init of a peer's Linux guest, and runs the commands that it is sent
    #[arg(long, hide = true)]
    pub agent: bool,
}

impl Options {
    /// The directory that the run writes to.
    pub fn record_dir(&self) -> Option<&Path> {
        self.record.as_deref()?.parent()
    }

    pub fn clock(&self) -> Clock {
        if self.instruction_clock { Clock::Instructions } else { Clock::Real }
    }
}

fn positive<T: std::str::FromStr + Default + PartialEq>(text: &str) -> Result<T, &'static str> {
    text.parse().ok().filter(|number| *number != T::default()).ok_or("not a positive number")
}

fn folio_kib(text: &str) -> Result<u32, &'static str> {
    let valid = |kib: &u32| kib.is_power_of_two() && (4..=2048).contains(kib);
    text.parse().ok().filter(valid).ok_or("not a power of two from 4 to 2048")
}

/// The items that some pattern names, or all of them if there are no patterns.
pub fn choose<T>(items: Vec<T>, name: impl Fn(&T) -> &str, patterns: &[String]) -> Result<Vec<T>> {
    let matches = |pattern: &str, item: &T| match pattern.strip_suffix('*') {
        Some(start) => name(item).starts_with(start),
        None => name(item) == pattern,
    };
    for pattern in patterns {
        if !items.iter().any(|item| matches(pattern, item)) {
            bail!("nothing is called `{pattern}`; `--list` shows the names");
        }
    }
    let wanted = |item: &T| patterns.is_empty() || patterns.iter().any(|p| matches(p, item));
    Ok(items.into_iter().filter(wanted).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_instruction_clock_has_shorter_defaults() {
        let lengths = |flags: &str| {
            let options = Options::parse_from(format!("compare --kernel k{flags}").split(' '));
            (options.rounds, options.millis)
        };
        assert_eq!(lengths(""), (5, 150));
        assert_eq!(lengths(" --instruction-clock"), (1, 60));
        assert_eq!(lengths(" --instruction-clock --rounds 3"), (3, 60));
    }

    #[test]
    fn a_name_is_exact_unless_it_ends_in_a_star() {
        let chosen = |patterns: &[&str]| {
            let patterns: Vec<_> = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
            choose(vec!["a", "a-b", "c"], |name| name, &patterns)
        };
        assert_eq!(chosen(&[]).unwrap(), ["a", "a-b", "c"]);
        assert_eq!(chosen(&["c", "a"]).unwrap(), ["a", "c"]);
        assert_eq!(chosen(&["a*"]).unwrap(), ["a", "a-b"]);
        assert!(chosen(&["a", "b"]).unwrap_err().to_string().contains("`b`"));
    }
}
