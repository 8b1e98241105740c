//! Who is measured.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::bench::own_directory;
use crate::options::{Options, choose};
use crate::roster::{self, BASELINE, Entry, Field, Remedy, Storage};
use crate::server::Server;
use crate::suite::Experiment;
use crate::vmm::{DiskMode, Vmm};

/// Newer distributions have a link to the Rust one here.
const C_VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";

/// One program in one mode.
#[derive(Debug)]
pub struct Contender {
    pub name: &'static str,
    pub role: Role,
    /// `None` for plain system calls, without a VM.
    pub program: Option<Program>,
}

/// How a contender counts in targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Turnstile with default flags, which targets are about.
    Subject,
    /// With `engine=mmap`, which has targets of its own.
    Mapped,
    /// What it is compared with.
    Peer,
    /// Only shown.
    Reference,
    /// Shown, and held against the contender `tuned` to tell what a remedy gains.
    Without { remedy: Remedy, tuned: &'static str },
}

#[derive(Debug)]
pub struct Program {
    pub vmm: Vmm,
    pub binary: Binary,
    pub storage: Storage<(Server, Binary)>,
}

#[derive(Debug)]
pub struct Binary {
    pub path: PathBuf,
    pub version: String,
}

impl Contender {
    pub fn field(&self) -> Field {
        self.storage().map_or(Field::Disk, Storage::field)
    }

    pub fn has_dax(&self) -> bool {
        matches!(
            self.storage(),
            Some(Storage::Bundled { .. } | Storage::Served((Server::Fsd(_), _)))
        )
    }

    /// `host` counts as having every mode.
    pub fn offers(&self, mode: DiskMode) -> bool {
        self.program.as_ref().is_none_or(|program| program.vmm.offers(mode))
    }

    /// The remedy that it goes without.
    pub fn lacks(&self) -> Option<Remedy> {
        if let Role::Without { remedy, .. } = self.role { Some(remedy) } else { None }
    }

    fn storage(&self) -> Option<&Storage<(Server, Binary)>> {
        self.program.as_ref().map(|program| &program.storage)
    }
}

impl Program {
    pub fn binaries(&self) -> impl Iterator<Item = &Binary> {
        let server = if let Storage::Served((_, it)) = &self.storage { Some(it) } else { None };
        [&self.binary].into_iter().chain(server)
    }
}

/// The contenders that were asked for.
#[derive(Default)]
pub struct Lineup {
    pub present: Vec<Contender>,
    /// Those whose VMM or server was neither named nor found.
    pub absent: Vec<&'static str>,
}

impl Lineup {
    pub fn select(options: &Options, experiments: &[Box<dyn Experiment>]) -> Result<Self> {
        let mut entries = choose(roster::all(), |entry| entry.name, &options.contenders)?;
        entries.retain(|entry| {
            experiments.iter().any(|experiment| experiment.field() == entry.storage.field())
        });
        ensure!(!entries.is_empty(), "none of these contenders takes part in these loads");
        let mut lineup = Self::default();
        for Entry { name, role, vmm, storage } in entries {
            let Some(vmm) = vmm else {
                lineup.present.push(Contender { name, role, program: None });
                continue;
            };
            let storage = match storage {
                Storage::Disk => Some(Storage::Disk),
                Storage::Bundled { lazy_dax } => Some(Storage::Bundled { lazy_dax }),
                Storage::Stream => Some(Storage::Stream),
                Storage::RootDisk(parameters) => Some(Storage::RootDisk(parameters)),
                Storage::RootDirectory => Some(Storage::RootDirectory),
                Storage::Served(server) => {
                    locate_server(server, options)?.map(|binary| Storage::Served((server, binary)))
                }
            };
            match locate_vmm(name, vmm, options)?.zip(storage) {
                Some((binary, storage)) => {
                    let program = Some(Program { vmm, binary, storage });
                    lineup.present.push(Contender { name, role, program });
                }
                None if name.starts_with(BASELINE) && options.contenders.is_empty() => {}
                None if lineup.absent.contains(&name) => {}
                None => lineup.absent.push(name),
            }
        }
        ensure!(!lineup.present.is_empty(), "no binary for {}", lineup.absent.join(", "));
        Ok(lineup)
    }
}

fn locate_vmm(name: &str, vmm: Vmm, options: &Options) -> Result<Option<Binary>> {
    match vmm {
        _ if name.starts_with(BASELINE) => locate(&options.baseline, None),
        Vmm::Turnstile(_) | Vmm::TurnstileMapped => {
            locate(&options.turnstile, beside_this_program("turnstile"))
        }
        Vmm::Firecracker(..) => locate(&options.firecracker, on_path("firecracker")),
        Vmm::CloudHypervisor => locate(&options.cloud_hypervisor, on_path("cloud-hypervisor")),
        Vmm::Qemu => locate(&options.qemu, on_path("qemu-system-x86_64")),
        Vmm::Runc => locate(&options.runc, on_path("runc")),
        Vmm::Gvisor => locate(&options.runsc, on_path("runsc")),
    }
}

fn locate_server(server: Server, options: &Options) -> Result<Option<Binary>> {
    match server {
        Server::Fsd(_) => locate(&options.fsd, beside_this_program("turnstile-fsd")),
        Server::C(_) => {
            let is_c = |path: &PathBuf| path.is_file() && !path.is_symlink();
            locate(&options.c_virtiofsd, Some(C_VIRTIOFSD.into()).filter(is_c))
        }
        Server::Rust(_) => locate(&options.rust_virtiofsd, on_path("virtiofsd")),
    }
}

fn locate(given: &Option<PathBuf>, usual: Option<PathBuf>) -> Result<Option<Binary>> {
    let Some(path) = given.clone().or(usual) else { return Ok(None) };
    // It runs in another directory.
    let path = path::absolute(path)?;
    Ok(Some(Binary { version: version(&path)?, path }))
}

fn beside_this_program(name: &str) -> Option<PathBuf> {
    Some(own_directory().ok()?.join(name)).filter(|path| path.is_file())
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

fn version(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.lines().next().unwrap_or("unknown version").to_owned())
}
