//! What a run measures: the papers' choices, and the user's over them.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::Run;
use crate::experiments::file_io::{self, Mode, Operation, Profile};
use crate::experiments::{ALL, Experiment, Scores};
use crate::options::EVERY;
use crate::stack::Stack;

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Size {
    /// Only shows that it runs
    Tiny,
    /// Minutes
    Quick,
    /// The paper's, which takes hours
    #[default]
    Full,
}

/// As flags or in a file.
#[derive(Clone, Debug, Default, Args, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Choices {
    #[arg(skip)]
    version: Option<u32>,

    /// What the other settings start from [default: full]
    #[arg(long)]
    size: Option<Size>,

    /// host, runc, gvisor, turnstile, firecracker-like, kata-like, blk, fs, fs-dax, pmem, vfio,
    /// firecracker, cloud-hypervisor, qemu, containerd:RUNTIME [default: each study's own]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    stacks: Option<Vec<Stack>>,

    /// Only the cases whose names hold this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    case: Option<Vec<String>>,

    /// Trials of each case [default: the study's]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,

    /// The guests' kernel, a vmlinux [default: the one that `turnstile kernel` cached]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Functions that are bound to vfio-pci, for the stack vfio. startup takes one for each VM
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',')]
    device: Option<Vec<String>>,

    /// If those are NICs, this host's own address on their network. Guests take the ones after it
    #[arg(long, value_name = "IPV4")]
    device_host: Option<Ipv4Addr>,

    /// Lines of FUNCTION,SCORE, by which attack-surface weighs the kernel's functions
    #[arg(long, value_name = "FILE")]
    scores: Option<PathBuf>,

    /// Its binary [default: on the PATH]
    #[arg(long, value_name = "FILE")]
    firecracker: Option<PathBuf>,

    /// Its binary [default: on the PATH]
    #[arg(long, value_name = "FILE")]
    cloud_hypervisor: Option<PathBuf>,

    /// Its binary [default: qemu-system-x86_64 on the PATH]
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
    seconds: Option<u32>,

    /// Where perf takes symbol profiles [default: both]
    #[arg(long, value_name = "WHERE", help_heading = "file-io")]
    profile: Option<Profile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub studies: Vec<String>,
    pub size: Size,
    /// Without any, each study's own.
    pub stacks: Vec<Stack>,
    /// Without any, all.
    pub cases: Vec<String>,
    pub rounds: Option<u32>,
    pub kernel: Option<PathBuf>,
    pub devices: Vec<String>,
    pub device_host: Option<Ipv4Addr>,
    pub scores: Option<PathBuf>,
    pub firecracker: Option<PathBuf>,
    pub cloud_hypervisor: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
    pub file_io: file_io::Settings,
}

impl Size {
    /// The one for this size.
    pub fn of<T>(self, tiny: T, quick: T, full: T) -> T {
        match self {
            Self::Tiny => tiny,
            Self::Quick => quick,
            Self::Full => full,
        }
    }
}

impl Choices {
    fn parse(text: &str) -> Result<Self> {
        let choices: Self = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        let version = choices.version.unwrap_or(VERSION);
        ensure!(version == VERSION, "version {version} is for a newer Turnstile");
        Ok(choices)
    }
}

impl Settings {
    pub fn choose(options: &Run) -> Result<Self> {
        let read = |file: &Path| Choices::parse(&fs::read_to_string(file)?);
        let read = |file| read(file).with_context(|| format!("--config {}", file.display()));
        let in_file = options.config.as_deref().map(read).transpose()?.unwrap_or_default();
        let file = path::absolute(options.config.as_deref().unwrap_or(".".as_ref()))?;
        let size = options.quick.then_some(Size::Quick).or(options.choices.size).or(in_file.size);

        let usual = Self::new(&options.studies, size.unwrap_or_default());
        let settings = usual.clone().with(in_file, file.parent().unwrap_or(&file))?;
        let settings = settings.with(options.choices.clone(), &path::absolute(".")?)?;
        let has = |name| settings.has(name);
        ensure!(has("file-io") || settings.file_io == usual.file_io, "a setting is only file-io's");
        ensure!(has("attack-surface") || settings.scores.is_none(), "--scores is attack-surface's");
        if let Some(device) = settings.devices.first().filter(|_| settings.overwrites_device()) {
            ensure!(
                options.destroy_device_contents,
                "the study overwrites all that is on {device}; confirm with --destroy-device-contents"
            );
        }
        settings.check().map(|()| settings)
    }

    /// With none of the user's choices.
    pub fn new(names: &[String], size: Size) -> Self {
        let is_named = |name: &&str| names.iter().any(|it| it == name || it == EVERY);
        let studies = ALL.iter().map(|it| it.name).filter(is_named).map(String::from).collect();
        Self { studies, size, file_io: file_io::Settings::of(size), ..Self::default() }
    }

    pub fn has(&self, study: &str) -> bool {
        self.studies.iter().any(|it| it == study)
    }

    pub fn experiments(&self) -> impl Iterator<Item = &'static Experiment> {
        ALL.into_iter().filter(|it| self.has(it.name))
    }

    pub fn stacks_of<'a>(&'a self, experiment: &Experiment) -> &'a [Stack] {
        if self.stacks.is_empty() { experiment.stacks } else { &self.stacks }
    }

    /// Those of all its studies.
    pub fn all_stacks(&self) -> Vec<Stack> {
        without_repeats(self.experiments().flat_map(|it| self.stacks_of(it)).cloned().collect())
    }

    /// The user's choice, or else the paper's at the full size.
    pub fn rounds_or(&self, of_the_paper: u32) -> u32 {
        self.rounds.unwrap_or(self.size.of(1, 1, of_the_paper))
    }

    /// Whether the user has had to confirm that the first device is written to.
    pub fn overwrites_device(&self) -> bool {
        self.experiments()
            .any(|it| it.measures_storage && self.stacks_of(it).contains(&Stack::Vfio))
    }

    /// Paths start at `base`.
    fn with(self, choices: Choices, base: &Path) -> Result<Self> {
        let path = |chosen: Option<PathBuf>, old| chosen.map(|it| base.join(it)).or(old);
        let old = self.file_io;
        let mut block_kib = list("block-kib", choices.block_kib, old.block_kib)?;
        block_kib.sort_unstable();
        Ok(Self {
            studies: self.studies,
            size: self.size,
            stacks: list("stacks", choices.stacks, self.stacks)?,
            cases: list("case", choices.case, self.cases)?,
            rounds: choices.rounds.or(self.rounds),
            kernel: path(choices.kernel, self.kernel),
            devices: list("device", choices.device, self.devices)?,
            device_host: choices.device_host.or(self.device_host),
            scores: path(choices.scores, self.scores),
            firecracker: path(choices.firecracker, self.firecracker),
            cloud_hypervisor: path(choices.cloud_hypervisor, self.cloud_hypervisor),
            qemu: path(choices.qemu, self.qemu),
            file_io: file_io::Settings {
                operations: list("operations", choices.operations, old.operations)?,
                block_kib,
                modes: list("modes", choices.modes, old.modes)?,
                file_mib: choices.file_mib.unwrap_or(old.file_mib),
                seconds: choices.seconds.unwrap_or(old.seconds),
                profile: choices.profile.unwrap_or(old.profile),
            },
        })
    }

    fn check(&self) -> Result<()> {
        check_range("rounds", self.rounds.unwrap_or(1).into(), 1000)?;
        self.file_io.check()?;
        self.scores.as_deref().map(Scores::load).transpose()?;
        let cases = self.experiments().flat_map(|it| (it.cases)(self));
        let names: Vec<_> = cases.map(|it| it.name).collect();
        for text in &self.cases {
            let is_found = names.iter().any(|name| name.contains(text));
            ensure!(is_found, "--case: `{text}` is in none of:\n  {}", names.join("\n  "));
        }
        Ok(())
    }
}

pub fn check_range(name: &str, value: u64, most: u64) -> Result<()> {
    ensure!((1..=most).contains(&value), "--{name}: {value} is not from 1 to {most}");
    Ok(())
}

/// As on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
}

fn list<T: PartialEq>(name: &str, chosen: Option<Vec<T>>, old: Vec<T>) -> Result<Vec<T>> {
    ensure!(chosen.as_ref().is_none_or(|it| !it.is_empty()), "--{name}: the list is empty");
    Ok(chosen.map_or(old, without_repeats))
}

pub fn without_repeats<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    items.into_iter().fold(Vec::new(), |mut kept, item| {
        kept.extend((!kept.contains(&item)).then_some(item));
        kept
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usual() -> Settings {
        Settings::new(&[EVERY.into()], Size::Full)
    }

    fn from_file(text: &str) -> Result<Settings, String> {
        let settings = Choices::parse(text).and_then(|it| usual().with(it, "/etc".as_ref()));
        settings.and_then(|it| it.check().map(|()| it)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_selects_a_subset_whatever_an_editor_does_to_it() {
        let text =
            "\u{feff}version = 1\r\nstacks = ['blk', 'blk']\r\nblock-kib = [64, 4]\r\nkernel = 'k'";
        let mut expected =
            Settings { stacks: vec![Stack::Blk], kernel: Some("/etc/k".into()), ..usual() };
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
