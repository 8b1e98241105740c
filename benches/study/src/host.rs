//! The host that a study runs on: this machine, or else the emulated one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::{env, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use turnstile_vmm::Virtualization;

use crate::experiments::startup;
use crate::progress::TERMINAL_VARIABLE;
use crate::workshop::{ROOT_VARIABLE, Workshop};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub emulated: bool,
    /// `vmx` or `svm`.
    pub virtualization: String,
    #[serde(flatten)]
    machine: Machine,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Machine {
    cpus: usize,
    processor: String,
    kernel: String,
}

impl Machine {
    fn describe() -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo.lines().find_map(|it| it.strip_prefix("model name")?.split_once(": "));
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self {
            cpus: cpus(),
            processor: model.map_or("an unknown processor", |(_, model)| model).into(),
            kernel: release.trim().into(),
        }
    }

    fn in_words(&self) -> String {
        format!("{} × {}, Linux {}", self.cpus, self.processor, self.kernel)
    }
}

impl Host {
    pub fn describe() -> Result<Self> {
        let host = turnstile_vmm::Host::probe()?;
        let is_vmx = host.virtualization == Virtualization::Vmx;
        let virtualization = if is_vmx { "vmx" } else { "svm" }.into();
        Ok(Self { emulated: host.emulated, virtualization, machine: Machine::describe() })
    }

    pub fn sentence(&self) -> String {
        let machine = self.machine.in_words();
        if self.emulated {
            format!(
                "This ran on an emulated host ({machine}): counts are real, and times are not those of hardware."
            )
        } else {
            let kind = if self.virtualization == "vmx" { "VT-x" } else { "AMD-V" };
            format!("This ran on a host with {kind} ({machine}).")
        }
    }
}

/// This one's processors and kernel.
pub fn describe_machine() -> String {
    Machine::describe().in_words()
}

pub fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// What the kernel reckons that programs can have.
pub fn available_mib() -> Result<f64> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let kib = meminfo.lines().find_map(|it| it.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    Ok(kib.unwrap_or_default().trim().parse::<f64>()? / 1024.0)
}

pub fn must_emulate() -> bool {
    let runs_linux = turnstile_vmm::Host::probe().is_ok_and(|host| host.runs_linux());
    !runs_linux && !turnstile_emulator::is_emulated_host()
}

/// Runs this command again on the emulated host, where its writes to `out` reach this machine.
pub fn run_emulated(workshop: &Workshop<'_>, out: &Path) -> Result<u8> {
    let settings = workshop.settings;
    let mut host = turnstile_lab::Host { writable: vec![out.into()], ..Default::default() };
    host.memory_bytes = host.memory_bytes.max(settings.file_io.host_mib() << 20);
    host.devices.virtual_functions = startup::emulated_functions(settings);
    let root = format!("{ROOT_VARIABLE}={}", workshop.dir().display());
    let mut command: Vec<OsString> = vec!["env".into(), root.into()];
    command.extend(io::stderr().is_terminal().then(|| format!("{TERMINAL_VARIABLE}=1").into()));
    command.push(env::current_exe()?.into());
    command.extend(env::args_os().skip(1));
    Ok(host.run(command, File::open("/dev/null")?)?)
}
