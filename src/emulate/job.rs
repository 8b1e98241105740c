//! What the outer process sends to the inner one: the VM's configuration, with every path replaced
//! by its place on the emulated host.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;

use log::LevelFilter;
use serde::{Deserialize, Serialize};
use turnstile::{HostResource, Prepared, StandIn, Vm, VmConfig, Vsock};
use turnstile_emulator::Emulator;
use turnstile_fsd::{Cache, Options, Server};
use turnstile_sys::Context;
use turnstile_usernet::Network;

use super::nets::Macvtap;
use super::{disks, shares, staging};
use crate::args::{RunArgs, VmArgs};
use crate::failure::Failure;
use crate::logger;
use crate::output::STDERR_IS_RAW;
use crate::source::Source;

/// Where the [`Job`] is on the emulated host, as JSON.
const JOB_FILE: &str = "/emulator/vm";
const KERNEL_FILE: &str = "/emulator/kernel";
const INITRD_FILE: &str = "/emulator/initrd";
const VSOCK_FILE: &str = "/emulator/vsock";

/// The virtio-fs tag of the snapshot that is restored.
const SNAPSHOT_TAG: &str = "snapshot";

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub run: RunArgs,
    config: VmConfig,
    /// The devices for the images that `config` names, in their order.
    stand_ins: Vec<StandIn>,
    is_restore: bool,
    /// The virtio-fs tags to mount before the VM can share them again.
    share_tags: Vec<String>,
    macvtaps: Vec<Macvtap>,
    log_level: String,
    stderr_is_raw: bool,
}

/// The processes on this host that serve the emulated one.
pub(super) struct Helpers {
    pub servers: Vec<Server>,
    pub network: Option<Network>,
}

impl Job {
    /// Gives the emulated host what `vm` has open, and nothing else of this host's. The result must
    /// be kept while it runs.
    pub(super) fn send(
        args: &VmArgs,
        vm: &Prepared,
        has_staging: bool,
        emulator: &mut Emulator,
    ) -> Result<Helpers, Failure> {
        let mut config = vm.config().clone();
        let mut servers = Vec::new();
        let mut network = None;
        let mut share_tags = Vec::new();
        if has_staging {
            share_tags.push(staging::TAG.into());
        }
        if let Some(dir) = &args.restore {
            let mut options = Options::new(dir);
            options.read_only = true;
            options.cache = Cache::Always;
            servers.push(shares::export(SNAPSHOT_TAG, &mut options, emulator)?);
            share_tags.push(SNAPSHOT_TAG.into());
        } else {
            send_kernel(vm, &mut config, emulator)?;
        }

        // The images and the taps have the order of the resources.
        let mut images = vm.images();
        let mut taps = vm.taps();
        let mut stand_ins = Vec::new();
        let mut macvtaps = Vec::new();
        // A pool only matters to devices, which are refused.
        config.passthrough.pool = None;
        for (flag, resource) in config.host_resources() {
            match resource {
                HostResource::Kernel(_) | HostResource::Initrd(_) => {}
                HostResource::Image { path, .. } => {
                    let image = images.next().expect("every image has been opened");
                    stand_ins.push(disks::attach(image, emulator).context("attach a disk")?);
                    // The path is now only a name for errors and snapshots, and must fit in JSON.
                    let absolute = std::path::absolute(&*path).context("find an image")?;
                    *path = absolute.to_string_lossy().into_owned().into();
                }
                HostResource::Directory(options) => {
                    let tag = format!("share{}", servers.len());
                    servers.push(shares::export(&tag, options, emulator)?);
                    share_tags.push(tag);
                }
                HostResource::Tap { name, mac, queues } => {
                    let (tap, guest_mac, mtu, pairs) =
                        taps.next().expect("every tap has been opened");
                    let macvtap = Macvtap::export(macvtaps.len(), (tap, guest_mac, mtu), emulator);
                    let macvtap = macvtap.context("attach a tap")?;
                    name.clone_from(&macvtap.name);
                    // The macvtap has the guest's address already.
                    *mac = None;
                    // A macvtap could give more than the tap, which a restore would then ask of the tap.
                    *queues = Some(pairs);
                    macvtaps.push(macvtap);
                }
                HostResource::UserNetwork { options, tap, queues } => {
                    let options = options.take().unwrap_or_default();
                    let (macvtap, helper) =
                        Macvtap::export_user(macvtaps.len(), &options, emulator)?;
                    tap.clone_from(&macvtap.name);
                    *queues = Some(1);
                    macvtaps.push(macvtap);
                    network = Some(helper);
                }
                HostResource::Socket(path) if flag == "--vsock" => *path = VSOCK_FILE.into(),
                HostResource::Socket(path) => return Err(refuse(flag, path.display(), "a socket")),
                HostResource::PciFunction(address) => {
                    return Err(refuse(flag, address, "a device"));
                }
            }
        }

        let job = Self {
            run: args.run.clone(),
            config,
            stand_ins,
            is_restore: args.restore.is_some(),
            share_tags,
            macvtaps,
            log_level: log::max_level().to_string(),
            stderr_is_raw: STDERR_IS_RAW.load(Ordering::Relaxed),
        };
        emulator.input_file(JOB_FILE, serde_json::to_vec(&job).context("encode the VM")?);
        Ok(Helpers { servers, network })
    }

    /// The socket of the vsock device on the emulated host, if the user has asked for one.
    pub fn vsock_path(&self) -> Option<&Path> {
        self.config.virtio.vsock.as_ref().map(Vsock::path).filter(|path| *path == VSOCK_FILE)
    }

    /// The job of this process, if it is the inner one.
    pub fn received() -> Option<Result<Self, Failure>> {
        if !turnstile_emulator::is_supervised_program() {
            return None;
        }
        let job = fs::read(JOB_FILE).and_then(|json| Ok(serde_json::from_slice(&json)?));
        Some(job.context("read the VM on the emulated host").map_err(Failure::from))
    }

    /// On the emulated host, starts the log and makes what the configuration names.
    pub fn set_up(&self) -> Result<Source, Failure> {
        STDERR_IS_RAW.store(self.stderr_is_raw, Ordering::Relaxed);
        logger::log_to_stderr(self.log_level.parse().unwrap_or(LevelFilter::Warn));
        log::debug!("Turnstile has started on the emulated host, where times count from 0 again");
        for tag in &self.share_tags {
            shares::import(tag).context("mount a share on the emulated host")?;
        }
        for macvtap in &self.macvtaps {
            macvtap.import().context("make a tap on the emulated host")?;
        }
        let mut config = self.config.clone();
        let mut stand_ins = self.stand_ins.iter().cloned();
        for (_, resource) in config.host_resources() {
            if let HostResource::Image { stand_in, .. } = resource {
                *stand_in = stand_ins.next();
            }
        }
        if !self.is_restore {
            return Ok(Source::Boot(Box::new(config.into())));
        }
        let mut restore = Vm::restore(shares::mount_point(SNAPSHOT_TAG))?
            .working_set_dir(Some(shares::mount_point(staging::TAG)));
        *restore.config_mut() = config;
        Ok(Source::Snapshot(restore.into()))
    }
}

fn send_kernel(
    vm: &Prepared,
    config: &mut VmConfig,
    emulator: &mut Emulator,
) -> Result<(), Failure> {
    emulator.input_file(KERNEL_FILE, vm.read_kernel().context("read the kernel")?);
    config.kernel = Some(KERNEL_FILE.into());
    // The initrd may be the one that Turnstile supplies, whose modules only this host has.
    if let Some(initrd) = vm.read_initrd().context("read the initrd")? {
        config.initrd_is_ours = config.initrd.is_none();
        config.initrd = Some(INITRD_FILE.into());
        emulator.input_file(INITRD_FILE, initrd);
    }
    Ok(())
}

fn refuse(flag: &str, value: impl Display, what: &str) -> Failure {
    Failure::configuration(format!("{flag} {value}: {what} cannot reach the emulated host"))
}
