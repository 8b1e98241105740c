//! Turns a configuration into one that is known to be good, with its files open.

mod checks;
mod cmdline;
mod devices;
mod export;
mod initrd;
mod own_disks;
mod pid_1;
mod restore;
mod sandbox;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

pub(super) use devices::{PreparedDevice, window_requests};
use initrd::Initrd;
use log::debug;
pub(super) use restore::{RestoreSource, prepare_restore};
use turnstile_init::setup::Setup;
use turnstile_initramfs::{CachedKernel, Modules};

use crate::arch::Kernel;
use crate::config::device::ServerKind;
use crate::config::{HostResource, VmBuilder, VmConfig, Vsock};
use crate::device_manager::vfio::VfioResources;
use crate::error::{Context, Error};
use crate::memory::Backing;
use crate::meter::Timeline;
use crate::snapshot::SavedGuest;

/// A VM that is ready to start: its configuration is checked and its images are locked.
#[derive(Debug)]
pub struct Prepared {
    pub(super) config: VmConfig,
    pub(super) resources: Resources,
    pub(super) source: Source,
    warnings: Vec<String>,
}

/// Where the guest comes from.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a VM has one")]
pub(super) enum Source {
    Boot(BootSource),
    Restore(RestoreSource),
}

/// What a machine is built from, besides its configuration.
#[derive(Debug)]
pub(super) struct Resources {
    pub(super) cpus: u8,
    pub(super) backing: Backing,
    pub(super) virtio: Vec<PreparedDevice>,
    pub(super) passthrough: VfioResources,
    pub(super) console_input: Option<OwnedFd>,
    pub(super) console_output: Option<OwnedFd>,
    pub(super) sandbox: Option<turnstile_sys::sandbox::Sandbox>,
    pub(super) guest: GuestKernel,
    pub(super) timeline: Arc<Timeline>,
}

/// What a machine must know of the kernel that runs in it.
#[derive(Debug)]
pub(super) struct GuestKernel {
    pub(super) saved: SavedGuest,
    pub(super) modules: Option<Modules>,
}

/// What is loaded into a machine to boot it.
#[derive(Debug)]
pub(super) struct BootSource {
    pub(super) kernel: Kernel,
    pub(super) initrd: Option<Initrd>,
    pub(super) cmdline: String,
    /// The parts of the RAM that the guest is told not to use.
    pub(super) reserved_ram: Vec<Range<u64>>,
}

impl Prepared {
    /// Whether the kernel is Linux, which needs a host that [runs Linux](crate::Host::runs_linux).
    pub fn is_linux(&self) -> bool {
        self.resources.guest.saved.linux_release.is_some()
    }

    /// What works, but perhaps not as the user meant.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

pub(super) fn prepare(builder: VmBuilder) -> Result<Prepared, Error> {
    let timeline = Arc::new(Timeline::start());
    let VmBuilder { mut config, files, filters, console_input, console_output } = builder;
    let mut warnings = Vec::new();
    let cpus = checks::check_cpus(config.cpus)?;
    let kernel_path = find_kernel(&config)?;
    let mut kernel =
        Kernel::open(&kernel_path).map_err(|error| Error::file("--kernel", &kernel_path, error))?;

    if config.agent && config.virtio.vsock.is_none() {
        config.virtio.vsock = Some(Vsock::without_socket());
    }
    let release = kernel.headers.release.as_ref();
    let modules = release.and_then(|release| Modules::find(&kernel_path, release));
    own_disks::add(&mut config, release.zip(modules.as_ref()))?;
    let mut setup = setup_for(&config);
    let virtio = devices::open(&mut config, files, cpus, None, &mut setup, &mut warnings)?;
    let backing = backing_for(&config, &virtio);
    let mut passthrough = claim_passthrough(&config, backing, &virtio, &mut warnings)?;
    // The host bridge has the first PCI slot.
    setup.passthrough = passthrough.for_pid_1(1 + virtio.len());

    let root = virtio.iter().find(|device| !device.opened.root_parameters.is_empty());
    if let Some(reason) = pid_1::why_absent(&config, root.is_some(), release.is_some()) {
        pid_1::refuse_requests(&setup, reason)?;
        // Nobody in this guest will ask for the functions, so they must be there from the start.
        passthrough.fast_start.probe = false;
    }
    let initrd = match (&config.initrd, root) {
        (Some(path), _) => Some(Initrd::open(path)?),
        (None, Some(_)) if release.is_some() => {
            let supplied =
                Initrd::supply(&mut config, modules.as_ref(), &virtio, &passthrough, &setup);
            Some(supplied.map_err(|error| Error::file("--kernel", &kernel_path, error))?)
        }
        _ => None,
    };

    let cmdline = cmdline::compose(&config, &virtio, kernel.headers.cmdline_limit)?;
    debug!("the kernel's command line is: {cmdline}");
    let reserved_ram = passthrough.reserved_ram.clone();
    let kernel_limit = checks::check_memory(&config, &reserved_ram, &kernel, initrd.as_ref())?;
    kernel.randomize(&cmdline, kernel_limit).context("choose the kernel's place")?;
    let saved = SavedGuest {
        linux_release: kernel.headers.release.clone(),
        kernel: std::path::absolute(&kernel_path).unwrap_or(kernel_path),
        kaslr: kernel.kaslr(&cmdline),
    };
    let guest = GuestKernel { saved, modules };

    make_paths_absolute(&mut config);
    let sandbox =
        sandbox::make(&mut config, &virtio, filters, &mut warnings).context("make the sandbox")?;
    timeline.mark("files");
    Ok(Prepared {
        config,
        resources: Resources {
            cpus,
            backing,
            virtio,
            passthrough,
            console_input,
            console_output,
            sandbox,
            guest,
            timeline,
        },
        source: Source::Boot(BootSource { kernel, initrd, cmdline, reserved_ram }),
        warnings,
    })
}

fn setup_for(config: &VmConfig) -> Setup {
    Setup {
        agent: config.agent,
        ephemeral: config.ephemeral,
        image: config.image.clone(),
        stop_timeout: config.stop_timeout,
        ..Setup::default()
    }
}

fn backing_for(config: &VmConfig, virtio: &[PreparedDevice]) -> Backing {
    Backing {
        pages: config.huge_pages,
        prefault: config.prefault,
        shared: config.shared_memory || virtio.iter().any(|it| it.opened.server.is_some()),
        sealed: virtio.iter().any(|it| it.opened.server == Some(ServerKind::Foreign)),
    }
}

fn claim_passthrough(
    config: &VmConfig,
    backing: Backing,
    virtio: &[PreparedDevice],
    warnings: &mut Vec<String>,
) -> Result<VfioResources, Error> {
    let discarder = virtio.iter().find(|it| it.opened.discards_ram).map(|it| it.setting);
    VfioResources::claim(config, backing, &window_requests(virtio), discarder, warnings)
}

/// A snapshot holds the configuration, and may be restored from another working directory.
fn make_paths_absolute(config: &mut VmConfig) {
    for (_, resource) in config.host_resources() {
        let path = match resource {
            HostResource::Kernel(path)
            | HostResource::Initrd(path)
            | HostResource::Image { path, .. }
            | HostResource::Socket(path) => path,
            HostResource::Directory(options) => &mut options.dir,
            HostResource::Tap { .. }
            | HostResource::UserNetwork { .. }
            | HostResource::PciFunction(_) => continue,
        };
        // This fails only if the working directory is gone, and the path then leads nowhere.
        if let Ok(absolute) = std::path::absolute(&*path) {
            *path = absolute;
        }
    }
}

fn find_kernel(config: &VmConfig) -> Result<PathBuf, Error> {
    if let Some(path) = &config.kernel {
        return Ok(path.clone());
    }
    if config.root.is_none() && config.initrd.is_none() && config.virtio.pmem.is_empty() {
        return Err(Error::setting("--rootfs", "no root is given, nor a --kernel that needs none"));
    }
    CachedKernel::find().map(|kernel| kernel.image().into()).map_err(|dir| {
        let fix = "`turnstile kernel` puts one there";
        Error::setting("--kernel", format!("none is given, nor is one in {}; {fix}", dir.display()))
    })
}
