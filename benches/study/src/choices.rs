//! The user's choices, as flags or in a file, and the settings that come of them.

use std::fs;
use std::hash::Hash;
use std::net::Ipv4Addr;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use serde::Deserialize;

use crate::experiments;
use crate::scores::Scores;
use crate::settings::file_io::{self, MIN_GUEST_MIB, Mode, Operation, Profile};
use crate::settings::{Settings, Size};
use crate::stack::Stack;

const VERSION: u32 = 1;
const MAX_FILE_MIB: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Args, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Choices {
    #[arg(skip)]
    version: Option<u32>,

    /// What the other settings start from [default: full]
    #[arg(long)]
    pub size: Option<Size>,

    /// host, runc, gvisor, turnstile, firecracker-like, kata-like, blk, blk-small-pages, fs, fs-dax,
    /// pmem, vfio, firecracker, cloud-hypervisor, qemu, containerd:RUNTIME [default: each study's own]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    stacks: Option<Vec<Stack>>,

    /// Only the cases whose names hold this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    case: Option<Vec<String>>,

    /// Trials of each case. A verdict takes 5, and more can be added later [default: the study's]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,

    /// Run on an emulated host whose clock counts instructions, so that times repeat
    #[arg(long)]
    #[serde(default)]
    instruction_clock: bool,

    /// Run Turnstile's VMs without their sandbox. Every figure is then marked
    #[arg(long)]
    #[serde(default)]
    no_sandbox: bool,

    /// How many sandboxes startup starts at once. Its ablation takes the most [default: the size's]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    crowd: Option<Vec<u16>>,

    /// The guests' kernel, a vmlinux [default: the one that `turnstile kernel` cached]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// NVMe drives and NICs that are bound to vfio-pci, for the stack vfio. startup takes one for each VM
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',')]
    device: Option<Vec<String>>,

    /// This host's own address on the network of those NICs. Guests take the ones after it
    #[arg(long, value_name = "IPV4")]
    device_host: Option<Ipv4Addr>,

    /// Lines of FUNCTION,SCORE, by which attack-surface weighs the kernel's functions
    #[arg(long, value_name = "FILE")]
    scores: Option<PathBuf>,

    /// Firecracker's binary [default: on the PATH]
    #[arg(long, value_name = "FILE")]
    firecracker: Option<PathBuf>,

    /// Cloud Hypervisor's binary [default: on the PATH]
    #[arg(long, value_name = "FILE")]
    cloud_hypervisor: Option<PathBuf>,

    /// QEMU's binary [default: qemu-system-x86_64 on the PATH]
    #[arg(long, value_name = "FILE")]
    qemu: Option<PathBuf>,

    /// [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', help_heading = "file-io")]
    operations: Option<Vec<Operation>>,

    /// Block sizes [default: 4,16,64,256,1024]
    #[arg(long, value_name = "N,...", value_delimiter = ',', help_heading = "file-io")]
    block_kib: Option<Vec<u32>>,

    /// [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', help_heading = "file-io")]
    modes: Option<Vec<Mode>>,

    /// The file's size [default: 1024]
    #[arg(long, value_name = "N", help_heading = "file-io")]
    file_mib: Option<u64>,

    /// How long each trial runs fio [default: 10]
    #[arg(long, value_name = "N", help_heading = "file-io")]
    seconds: Option<f64>,

    /// Where perf takes symbol profiles [default: both]
    #[arg(long, value_name = "WHERE", help_heading = "file-io")]
    profile: Option<Profile>,
}

impl Choices {
    /// The settings of `studies`. These choices outrank those in the file `config`.
    pub fn settings(self, studies: Vec<String>, config: Option<&Path>) -> Result<Settings> {
        let mut in_file = Self::default();
        if let Some(file) = config {
            let read = || Self::parse(&fs::read_to_string(file)?);
            in_file = read().with_context(|| format!("--config {}", file.display()))?;
        }
        let file = path::absolute(config.unwrap_or(".".as_ref()))?;
        let defaults = Settings::new(studies, self.size.or(in_file.size).unwrap_or_default());
        let settings = in_file.apply(defaults.clone(), file.parent().unwrap_or(&file))?;
        let settings = self.apply(settings, &path::absolute(".")?)?;
        let has = |name| settings.has(name);
        ensure!(
            has("file-io") || settings.file_io == defaults.file_io,
            "a setting is only file-io's"
        );
        ensure!(has("startup") || settings.crowds.is_empty(), "--crowd is startup's");
        ensure!(has("attack-surface") || settings.scores.is_none(), "--scores is attack-surface's");
        check(&settings)?;
        Ok(settings)
    }

    fn parse(text: &str) -> Result<Self> {
        let choices: Self = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        let version = choices.version.unwrap_or(VERSION);
        ensure!(version == VERSION, "version {version} is for a newer Turnstile");
        Ok(choices)
    }

    /// Paths start at `base`.
    fn apply(self, old: Settings, base: &Path) -> Result<Settings> {
        let path = |chosen: Option<PathBuf>, old| chosen.map(|it| base.join(it)).or(old);
        let mut block_kib = list("block-kib", self.block_kib, old.file_io.block_kib)?;
        block_kib.sort_unstable();
        let mut crowds = list("crowd", self.crowd, old.crowds)?;
        crowds.sort_unstable();
        Ok(Settings {
            instruction_clock: self.instruction_clock || old.instruction_clock,
            no_sandbox: self.no_sandbox || old.no_sandbox,
            crowds,
            stacks: list("stacks", self.stacks, old.stacks)?,
            cases: list("case", self.case, old.cases)?,
            rounds: self.rounds.or(old.rounds),
            kernel: path(self.kernel, old.kernel),
            devices: list("device", self.device, old.devices)?,
            device_host: self.device_host.or(old.device_host),
            scores: path(self.scores, old.scores),
            firecracker: path(self.firecracker, old.firecracker),
            cloud_hypervisor: path(self.cloud_hypervisor, old.cloud_hypervisor),
            qemu: path(self.qemu, old.qemu),
            file_io: file_io::Settings {
                operations: list("operations", self.operations, old.file_io.operations)?,
                block_kib,
                modes: list("modes", self.modes, old.file_io.modes)?,
                file_mib: self.file_mib.unwrap_or(old.file_io.file_mib),
                seconds: self.seconds.unwrap_or(old.file_io.seconds),
                profile: self.profile.unwrap_or(old.file_io.profile),
            },
            ..old
        })
    }
}

fn list<T: Clone + Eq + Hash>(name: &str, chosen: Option<Vec<T>>, old: Vec<T>) -> Result<Vec<T>> {
    let Some(chosen) = chosen else { return Ok(old) };
    ensure!(!chosen.is_empty(), "--{name}: the list is empty");
    Ok(chosen.into_iter().unique().collect())
}

fn check(settings: &Settings) -> Result<()> {
    let file_io = &settings.file_io;
    check_range("rounds", settings.rounds.unwrap_or(1).into(), 1000)?;
    check_range("file-mib", file_io.file_mib, MAX_FILE_MIB)?;
    let seconds = file_io.seconds;
    ensure!((0.1..=3600.0).contains(&seconds), "--seconds: {seconds} is not from 0.1 to 3600");
    for &count in &settings.crowds {
        check_range("crowd", count.into(), 1000)?;
    }
    for &kib in &file_io.block_kib {
        check_range("block-kib", kib.into(), file_io.file_mib << 10)?;
    }
    ensure!(
        !file_io.modes.contains(&Mode::SmallGuest) || file_io.file_mib > MIN_GUEST_MIB,
        "--modes: small-guest needs a --file-mib over {MIN_GUEST_MIB}, the least that a guest has"
    );
    if let Some(file) = &settings.scores {
        Scores::load(file)?;
    }
    let cases = experiments::chosen(settings).flat_map(|it| (it.cases)(settings));
    let names: Vec<_> = cases.map(|it| it.name).collect();
    for text in &settings.cases {
        let is_found = names.iter().any(|name| name.contains(text));
        ensure!(is_found, "--case: `{text}` is in none of:\n  {}", names.join("\n  "));
    }
    Ok(())
}

fn check_range(name: &str, value: u64, max: u64) -> Result<()> {
    ensure!((1..=max).contains(&value), "--{name}: {value} is not from 1 to {max}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn defaults() -> Settings {
        Settings::new(experiments::ALL.map(|it| it.name.into()).into(), Size::Full)
    }

    fn from_file(text: &str) -> Result<Settings, String> {
        let settings = Choices::parse(text).and_then(|it| it.apply(defaults(), "/etc".as_ref()));
        settings.and_then(|it| check(&it).map(|()| it)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_selects_a_subset_whatever_an_editor_does_to_it() {
        let text =
            "\u{feff}version = 1\r\nstacks = ['blk', 'blk']\r\nblock-kib = [64, 4]\r\nkernel = 'k'";
        let mut expected =
            Settings { stacks: vec![Stack::Blk], kernel: Some("/etc/k".into()), ..defaults() };
        expected.file_io.block_kib = vec![4, 64];
        assert_eq!(from_file(text), Ok(expected));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, words) in [
            ("file_mib = 1", "`file-mib`"),
            ("stacks = ['kata']", "containerd:RUNTIME"),
            ("stacks = []", "--stacks"),
            ("rounds = 0", "--rounds"),
            ("seconds = nan", "--seconds"),
            ("crowd = [0]", "--crowd"),
            ("block-kib = [0]", "--block-kib"),
            ("file-mib = 64", "small-guest"),
            ("case = ['nothing']", "\n  growth\n"),
            ("scores = 'none'", "--scores /etc/none"),
            ("version = 2", "newer"),
            ("destroy-device-contents = true", "unknown field"),
        ] {
            assert!(from_file(text).unwrap_err().contains(words), "{text}");
        }
    }
}
