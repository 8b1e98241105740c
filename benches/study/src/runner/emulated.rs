//! Moves a run to the emulated host.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};

use anyhow::Result;
use turnstile_emulator::is_emulated_host;

use super::Runner;
use crate::experiments::{self, startup};
use crate::host;
use crate::progress::{TERMINAL_VARIABLE, say};
use crate::work_dir::ROOT_VARIABLE;

impl Runner {
    /// Whether the study must move to the emulated host.
    pub fn needs_emulation(&self) -> bool {
        host::must_emulate() || self.settings.instruction_clock && !is_emulated_host()
    }

    pub(super) fn why_emulated(&self) -> &'static str {
        if self.settings.instruction_clock {
            "the instruction clock takes an emulator"
        } else {
            "this machine's KVM cannot run Linux"
        }
    }

    /// Runs this whole command on the emulated host, and returns its status.
    pub fn run_emulated(&self) -> Result<u8> {
        // A lock taken there would not be seen here.
        let _lock = self.lock()?;
        say(format!("{}, so the whole study runs on the emulated host", self.why_emulated()));
        let work_dir = self.open_work_dir(None)?;
        let host = self.emulated_host();
        let root = format!("{ROOT_VARIABLE}={}", work_dir.dir().display());
        let mut command: Vec<OsString> = vec!["env".into(), root.into()];
        if io::stderr().is_terminal() {
            command.push(format!("{TERMINAL_VARIABLE}=1").into());
        }
        command.push(env::current_exe()?.into());
        command.extend(env::args_os().skip(1));
        Ok(host.run(command, File::open("/dev/null")?)?)
    }

    fn emulated_host(&self) -> turnstile_emulator::Host {
        let settings = &self.settings;
        let mut host = turnstile_emulator::Host {
            // The emulated host's writes to the report's directory reach this machine.
            writable: vec![self.out.clone()],
            instruction_clock: settings.instruction_clock,
            ..Default::default()
        };
        let mut mib = settings.file_io.host_mib();
        if experiments::passes_through(settings) {
            let (functions, pinned_mib) = startup::emulated_functions(settings);
            host.devices.virtual_functions = functions;
            // The cached kernel has no driver for this NIC.
            host.devices.nic = settings.kernel.is_some();
            mib = mib.max(pinned_mib);
        }
        if settings.instruction_clock {
            mib += self.storage_mib();
        }
        host.memory_bytes = host.memory_bytes.max(mib << 20);
        host
    }
}
