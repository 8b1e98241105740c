//! A Linux guest that has no root but its initramfs, and runs a script there.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use turnstile_initramfs::{Archive, Modules};

use crate::bench::Bench;
use crate::contender::{Program, on_path};
use crate::vm::Vm;
use crate::vmm::{Device, Machine};

const INITRD_FILE: &str = "script.cpio";
const TRANSPORTS: [&str; 2] = ["virtio_pci", "virtio_mmio"];
const PARAMETERS: &str = "console=ttyS0 quiet reboot=k panic=1 i8042.noaux i8042.dumbkbd";

pub struct Scripted {
    /// One of this host's. The guest has it and `busybox` in `/`.
    pub program: &'static str,
    pub modules: &'static [&'static str],
    pub script: String,
    pub memory_mib: u64,
}

impl Scripted {
    pub fn boot(&self, bench: &Bench, vmm: &Program, device: Device<'_>) -> Result<Vm> {
        let kernel = &bench.linux.as_ref().context("this needs a kernel")?.kernel;
        let initrd = self.pack(kernel.as_ref()).context("cannot pack the guest")?;
        let directory = bench.directory();
        fs::write(directory.join(INITRD_FILE), initrd)?;
        let (initrd, command_line) = (Some(INITRD_FILE), PARAMETERS.into());
        let memory_mib = self.memory_mib;
        let machine = Machine { directory, kernel, initrd, device, command_line, memory_mib };
        Vm::boot(bench, vmm, &machine)
    }

    fn pack(&self, kernel: &Path) -> Result<Vec<u8>> {
        let modules = release(&fs::read(kernel)?).and_then(|it| Modules::find(kernel, &it));
        let mut archive =
            Archive::with_init(modules.as_ref(), &[&TRANSPORTS, self.modules].concat())?;
        archive.file("/stage2", 0o755, format!("#!/busybox sh\n{}", self.script).as_bytes());
        for name in ["busybox", self.program] {
            let program = on_path(name).with_context(|| format!("`{name}` is not on PATH"))?;
            archive.file(name, 0o755, &fs::read(&program)?);
            let listing = String::from_utf8(Command::new("ldd").arg(program).output()?.stdout)?;
            for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
                archive.file(library, 0o755, &fs::read(library)?);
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
