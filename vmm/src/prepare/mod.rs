//! Turns a configuration into one that is known to be good, with its files open.

mod checks;
mod devices;
mod handover;
mod initrd;
mod setup;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use checks::{check_cpus, check_memory, compose_cmdline};
pub(crate) use devices::Devices;
pub(crate) use initrd::Initrd;
use turnstile_initramfs::{CachedKernel, Modules};

use crate::arch::Kernel;
use crate::error::Context;
use crate::memory::Backing;
use crate::meter::Timeline;
use crate::passthrough::Claim;
use crate::root::Root;
use crate::{Counting, Error, Sandbox, Transport, Vm, VmConfig, cmdline, sandbox};

/// A VM that is ready to start: its configuration is checked and its images are locked.
#[derive(Debug)]
pub struct Prepared {
    pub(crate) kernel: Kernel,
    pub(crate) initrd: Option<Initrd>,
    pub(crate) modules: Option<Modules>,
    pub(crate) has_agent: bool,
    pub(crate) cmdline: String,
    pub(crate) warm_reset_is_panic: bool,
    pub(crate) cpus: u8,
    pub(crate) memory_bytes: u64,
    /// The parts of the RAM that the guest is told not to use.
    pub(crate) reserved_ram: Vec<Range<u64>>,
    pub(crate) backing: Backing,
    pub(crate) counting: Counting,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) transport: Transport,
    pub(crate) devices: Devices,
    pub(crate) console_input: Option<OwnedFd>,
    pub(crate) console_output: Option<OwnedFd>,
    pub(crate) drops_output: bool,
    pub(crate) sandbox: Option<turnstile_sys::sandbox::Sandbox>,
    pub(crate) may_get_more: bool,
    warnings: Vec<String>,
    config: VmConfig,
}

impl Prepared {
    /// Whether the kernel is Linux, which needs a host that [runs Linux](crate::Host::runs_linux).
    pub fn is_linux(&self) -> bool {
        self.kernel.headers.release.is_some()
    }

    /// The configuration that was prepared.
    #[doc(hidden)]
    pub fn config(&self) -> &VmConfig {
        &self.config
    }

    /// What works, but perhaps not as the user meant.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Starts the VM on this host's KVM.
    pub fn start(self) -> Result<Vm, Error> {
        crate::start::start(self, false)
    }

    /// Likewise, but the guest runs no instruction until [`Vm::resume`].
    pub fn start_paused(self) -> Result<Vm, Error> {
        crate::start::start(self, true)
    }

    pub(crate) fn new(
        mut config: VmConfig,
        console_input: Option<OwnedFd>,
        console_output: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        let given = config.clone();
        let timeline = Arc::new(Timeline::start());
        let cpus = check_cpus(config.cpus)?;
        let path = config.kernel.take().map_or_else(|| default_kernel(&config), Ok)?;
        let mut kernel =
            Kernel::open(&path).map_err(|error| Error::file("--kernel", &path, error))?;
        let mut warnings = Vec::new();
        let mut setup = setup::plan(&mut config)?;
        let mut devices = Devices::open(&config, cpus, &mut warnings)?;
        for (interface, net) in setup.interfaces.iter_mut().zip(&devices.nets) {
            interface.mac = net.options.mac;
        }
        let backing = Backing {
            pages: config.huge_pages,
            prefault: config.prefault,
            sealed: devices.shares.iter().any(|share| share.server.is_none()),
            shared: config.shared_memory || !devices.shares.is_empty(),
        };
        devices.passthrough = Claim::new(&config, &devices, &mut warnings)?;
        setup.passthrough = devices.passthrough.for_pid_1(1 + devices.count());

        let has_own_initrd =
            config.boots_plainly || config.initrd.is_some() && !config.initrd_is_ours;
        let has_root = Root::find(&config, has_own_initrd, &devices).is_some();
        if let Some(reason) = setup::why_no_pid_1(has_own_initrd, has_root, &kernel) {
            setup::refuse(&setup, reason)?;
            devices.passthrough.do_without_pid_1();
        }
        let root = Root::find(&config, has_own_initrd, &devices);
        let release = kernel.headers.release.as_ref();
        let modules = release.and_then(|release| Modules::find(&path, release));
        let initrd = match (&config.initrd, release, &root) {
            (Some(path), ..) => Some(Initrd::open(path)?),
            (None, Some(_), Some(root)) => {
                Some(Initrd::supply(&path, modules.as_ref(), root, &devices, &setup)?)
            }
            _ => None,
        };
        let cmdline =
            compose_cmdline(&config, root.as_ref(), devices.count(), kernel.headers.cmdline_limit)?;
        let reserved_ram = std::mem::take(&mut devices.passthrough.reserved_ram);
        let kernel_limit = check_memory(&config, &reserved_ram, &kernel, initrd.as_ref())?;
        kernel.randomize(&cmdline, kernel_limit).context("choose the kernel's place")?;
        let may_get_more = config.hot_plug || config.sandbox == Sandbox::Off;
        let sandbox = config
            .sandbox
            .make(sandbox::uses(&devices, may_get_more))
            .context("make the sandbox")?;
        if sandbox.as_ref().is_some_and(|it| !it.restricts_paths()) {
            warnings.push(
                "this host's kernel has no Landlock, so the sandbox does not restrict paths".into(),
            );
        }
        timeline.mark("files");
        Ok(Self {
            cmdline,
            warm_reset_is_panic: cmdline::only_panics_are_warm(&config.cmdline),
            kernel,
            initrd,
            modules,
            has_agent: setup.agent,
            cpus,
            memory_bytes: config.memory_bytes(),
            reserved_ram,
            backing,
            counting: config.counting,
            timeline,
            transport: config.transport,
            devices,
            console_input,
            console_output,
            config: given,
            drops_output: config.boots_plainly,
            sandbox,
            may_get_more,
            warnings,
        })
    }
}

fn default_kernel(config: &VmConfig) -> Result<PathBuf, Error> {
    if config.root.is_none() && config.initrd.is_none() && config.virtio.pmem.is_empty() {
        return Err(Error::setting("--rootfs", "no root is given, nor a --kernel that needs none"));
    }
    CachedKernel::find().map(|kernel| kernel.image().into()).map_err(|dir| {
        let fix = "`turnstile kernel` puts one there";
        Error::setting("--kernel", format!("none is given, nor is one in {}; {fix}", dir.display()))
    })
}
