//! The user's Linux kernel, and its command line.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::{Context, Result};
use turnstile_initramfs::Modules;

use crate::options::Options;

/// What every VMM gets: a quiet console, and the shortcuts of Turnstile's and Firecracker's own
/// command lines that help on any machine.
const PARAMETERS: &str = "console=ttyS0 quiet reboot=k panic=-1 noreplace-smp=1 cryptomgr.notests \
    initcall_blacklist=jent_mod_init tsc=reliable i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce \
    pci=noearly 8250.nr_uarts=1";

pub struct Linux {
    pub kernel: PathBuf,
    /// What `uname -r` would say, if the kernel is a `vmlinux`.
    pub release: Option<String>,
    pub modules: Option<Modules>,
    pub parameters: String,
    /// What `--rootfs` names.
    pub tree: Option<PathBuf>,
}

impl Linux {
    pub fn find(options: &Options) -> Result<Option<Self>> {
        let Some(kernel) = options.kernel.clone() else { return Ok(None) };
        let release = release(&fs::read(&kernel).context("cannot read the kernel")?);
        let modules = release.as_ref().and_then(|release| Modules::find(&kernel, release));
        // The profiler can name the guest's symbols only at the addresses that they are linked for.
        let parameters = format!("{PARAMETERS}{}", if options.profile { " nokaslr" } else { "" });
        let tree =
            if let Some(tree) = &options.rootfs { Some(path::absolute(tree)?) } else { None };
        Ok(Some(Self { kernel, release, modules, parameters, tree }))
    }

    /// Whether the kernel cannot mount a root disk by itself.
    pub fn needs_initramfs(&self) -> Result<bool> {
        let Some(modules) = &self.modules else { return Ok(false) };
        Ok(fs::read_to_string(modules.dir().join("modules.dep"))?.contains("/virtio_blk.ko"))
    }
}

fn release(kernel: &[u8]) -> Option<String> {
    const BANNER: &str = "Linux version ";
    let banners = memchr::memmem::find_iter(kernel, BANNER).map(|at| &kernel[at + BANNER.len()..]);
    let mut releases = banners.filter_map(|rest| rest.split(|&byte| byte == b' ').next());
    let release = releases.find(|word| word.first().is_some_and(u8::is_ascii_digit))?;
    String::from_utf8(release.into()).ok()
}
