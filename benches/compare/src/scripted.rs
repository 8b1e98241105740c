//! A Linux guest that has no root but its initramfs, and runs a script there.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use turnstile_harness::program::Program;
use turnstile_harness::vmm::{Device, Machine};
use turnstile_initramfs::{Archive, Modules};

use crate::experiment::Trial;
use crate::vm::Vm;

const INITRD_FILE: &str = "script.cpio";
const TRANSPORTS: [&str; 2] = ["virtio_pci", "virtio_mmio"];
const PARAMETERS: &str = "console=ttyS0 quiet reboot=k panic=1 i8042.noaux i8042.dumbkbd";

pub struct Scripted {
    /// The guest has this and `busybox` in `/`.
    pub program: Program,
    pub modules: &'static [&'static str],
    pub script: String,
    pub memory_mib: u64,
}

impl Scripted {
    pub fn boot(&self, trial: Trial<'_>, device: Device) -> Result<Vm> {
        let kernel = &trial.bench.linux()?.kernel;
        let initrd = self.pack(kernel).context("cannot pack the guest")?;
        fs::write(trial.bench.directory().join(INITRD_FILE), initrd)?;
        let machine = Machine {
            kernel: kernel.clone(),
            initrd: Some(INITRD_FILE.into()),
            cmdline: PARAMETERS.into(),
            cpus: 1,
            memory_mib: self.memory_mib,
            devices: vec![device],
        };
        Vm::spawn(trial.bench, trial.contender.command(trial.bench.directory(), &machine)?)
    }

    fn pack(&self, kernel: &Path) -> Result<Vec<u8>> {
        let modules = release(&fs::read(kernel)?).and_then(|it| Modules::find(kernel, &it));
        let mut archive =
            Archive::with_init(modules.as_ref(), &[&TRANSPORTS, self.modules].concat())?;
        archive.file("/stage2", 0o755, format!("#!/busybox sh\n{}", self.script).as_bytes());
        for program in [Program::BUSYBOX, self.program] {
            archive.file(program.name, 0o755, &fs::read(program.path()?)?);
            for library in program.libraries()? {
                archive.file(&library, 0o755, &fs::read(&library)?);
            }
        }
        Ok(archive.finish())
    }
}

/// What `uname -r` would say, from the banner in a `vmlinux`.
fn release(kernel: &[u8]) -> Option<String> {
    const BANNER: &str = "Linux version ";
    let banners = memchr::memmem::find_iter(kernel, BANNER).map(|at| &kernel[at + BANNER.len()..]);
    let mut releases = banners.filter_map(|rest| rest.split(|&byte| byte == b' ').next());
    let release = releases.find(|word| word.first().is_some_and(u8::is_ascii_digit))?;
    String::from_utf8(release.into()).ok()
}
