//! The host's configuration file, and what a pod may change of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use turnstile_vmm::Counting;

const PATH_VARIABLE: &str = "TURNSTILE_SHIM_CONFIG";
const DEFAULT_PATH: &str = "/etc/turnstile/shim.toml";
const VERSION: u32 = 1;

pub const PREFIX: &str = "io.turnstile.";
const ANNOTATIONS: [&str; 3] = ["cpus", "memory-mib", "rootfs"];

/// How a container's root reaches the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rootfs {
    Fs,
    FsDax,
    Blk,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    version: u32,
    pub kernel: Option<PathBuf>,
    pub cmdline: String,
    pub runtime: PathBuf,
    pub pool: Option<PathBuf>,
    pub cpus: u32,
    pub spare_cpus: u32,
    pub memory_mib: u64,
    pub overhead_mib: u64,
    pub templates: usize,
    pub rootfs: Rootfs,
    allowed_rootfs: Vec<Rootfs>,
    pub disk_mib: u64,
    pub counters: Counting,
    pub max_cpus: u32,
    pub max_memory_mib: u64,
    annotations: Vec<String>,
}

/// What a pod's limits add up to, as far as it has any.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpus: Option<u64>,
    pub requested_cpus: u64,
    pub memory_bytes: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            kernel: None,
            cmdline: String::new(),
            runtime: "/usr/bin/crun".into(),
            pool: None,
            cpus: 1,
            spare_cpus: 3,
            memory_mib: 512,
            overhead_mib: 160,
            templates: 8,
            rootfs: Rootfs::Fs,
            allowed_rootfs: vec![Rootfs::Fs, Rootfs::FsDax],
            disk_mib: 10 << 10,
            counters: Counting::Basic,
            max_cpus: 64,
            max_memory_mib: 64 << 10,
            annotations: ANNOTATIONS.map(String::from).into(),
        }
    }
}

impl Config {
    /// Reads the file. A host without one gets the defaults.
    pub fn load() -> Result<Self> {
        let named = env::var_os(PATH_VARIABLE).map(PathBuf::from);
        let path = named.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
        let config = match fs::read_to_string(path) {
            Ok(text) => Self::parse(&text),
            Err(error) if error.kind() == io::ErrorKind::NotFound && named.is_none() => {
                Ok(Self::default())
            }
            Err(error) => Err(error.into()),
        };
        config.with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(config.version == VERSION, "version {} is for a newer Turnstile", config.version);
        if let Some(name) = config.annotations.iter().find(|it| !ANNOTATIONS.contains(&it.as_str()))
        {
            bail!("annotations: `{name}` is not one of {}", ANNOTATIONS.join(", "));
        }
        let paths = config.kernel.iter().chain(&config.pool).chain([&config.runtime]);
        for path in paths {
            ensure!(path.is_absolute(), "{} is not an absolute path", path.display());
        }
        Ok(config)
    }

    /// The configuration of one pod's VM. Its annotations outrank its limits.
    pub fn for_pod(
        mut self,
        limits: Limits,
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let cpus = limits.cpus.unwrap_or(self.cpus.into()).max(limits.requested_cpus);
        self.cpus = cpus.try_into().unwrap_or(u32::MAX);
        if let Some(bytes) = limits.memory_bytes {
            self.memory_mib = bytes.div_ceil(1 << 20).saturating_add(self.overhead_mib);
        }
        for (key, value) in annotations {
            if let Some(name) = key.strip_prefix(PREFIX) {
                self.annotate(name, value)
                    .with_context(|| format!("the annotation {key}={value}"))?;
            }
        }
        let Self { cpus, max_cpus, memory_mib, max_memory_mib, .. } = self;
        ensure!(cpus <= max_cpus, "{cpus} vCPUs are over this host's max-cpus of {max_cpus}");
        ensure!(
            memory_mib <= max_memory_mib,
            "{memory_mib} MiB are over this host's max-memory-mib of {max_memory_mib}"
        );
        Ok(self)
    }

    fn annotate(&mut self, name: &str, value: &str) -> Result<()> {
        let allowed = &self.annotations;
        ensure!(
            allowed.iter().any(|it| it == name),
            "this host allows only [{}]",
            allowed.join(", ")
        );
        match name {
            "cpus" => self.cpus = value.parse().context("expected a number")?,
            "memory-mib" => self.memory_mib = value.parse().context("expected a number")?,
            _ => {
                let rootfs = serde_json::from_value(value.into())?;
                ensure!(
                    rootfs == self.rootfs || self.allowed_rootfs.contains(&rootfs),
                    "`{value}` is not in this host's allowed-rootfs"
                );
                self.rootfs = rootfs;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_pod(file: &str, limits: Limits, annotation: (&str, &str)) -> Result<Config, String> {
        let annotations = [(format!("{PREFIX}{}", annotation.0), annotation.1.into())].into();
        Config::parse(file)
            .and_then(|it| it.for_pod(limits, &annotations))
            .map_err(|it| format!("{it:#}"))
    }

    #[test]
    fn the_shipped_file_states_the_defaults_whatever_an_editor_does_to_it() {
        let text = include_str!("../deploy/shim.toml");
        for text in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")), String::new()]
        {
            assert_eq!(Config::parse(&text).unwrap(), Config::default());
        }
    }

    #[test]
    fn mistakes_in_the_file_are_named() {
        let error = |text| format!("{:#}", Config::parse(text).unwrap_err());
        let misspelt = error("\nmemory_mib = 1");
        assert!(misspelt.contains("line 2") && misspelt.contains("`memory-mib`"), "{misspelt}");
        assert!(error("version = 2").contains("newer"));
        assert!(error("kernel = 'vmlinux'").contains("absolute"));
        assert!(error("annotations = ['kernel']").contains("`kernel` is not one of"));
    }

    #[test]
    fn limits_size_the_vm_and_annotations_outrank_them() {
        let limits = Limits { cpus: Some(3), requested_cpus: 1, memory_bytes: Some(100 << 20) };
        let vm = for_pod("", limits, ("rootfs", "fs-dax")).unwrap();
        assert_eq!((vm.cpus, vm.memory_mib, vm.rootfs), (3, 260, Rootfs::FsDax));
        assert_eq!(for_pod("", limits, ("cpus", "2")).unwrap().cpus, 2);
        let requests = Limits { requested_cpus: 4, ..limits };
        assert_eq!(for_pod("", requests, ("rootfs", "fs")).unwrap().cpus, 4);
    }

    #[test]
    fn only_the_operator_can_choose_a_disk_as_the_root() {
        let choose_blk = |file| for_pod(file, Limits::default(), ("rootfs", "blk"));
        let released = "version = 1\nrootfs = 'fs'\nannotations = ['cpus', 'memory-mib', 'rootfs']";
        for file in ["", released] {
            assert!(choose_blk(file).unwrap_err().contains("allowed-rootfs"));
        }
        for file in ["allowed-rootfs = ['blk']", "rootfs = 'blk'"] {
            assert_eq!(choose_blk(file).unwrap().rootfs, Rootfs::Blk);
        }
    }

    #[test]
    fn annotations_stay_within_what_the_host_allows() {
        let error = |file, annotation| for_pod(file, Limits::default(), annotation).unwrap_err();
        assert!(error("max-cpus = 2", ("cpus", "3")).contains("max-cpus"));
        assert!(error("", ("memory-mib", "99999999")).contains("max-memory-mib"));
        assert!(error("", ("kernel", "/boot/vmlinuz")).contains("io.turnstile.kernel"));
        assert!(error("annotations = []", ("cpus", "1")).contains("allows only []"));
        assert!(error("", ("rootfs", "/dev/sda")).contains("expected one of"));
    }
}
