//! Carries what the flags name to the emulated host, and points the flags at it there.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use turnstile::{Disk, Prepared};
use turnstile_emulator::Emulator;

use turnstile_fsd::Server;

use super::{Emulate, nets, shares};
use crate::args::{HugePages, Root, VmArgs};
use crate::failure::Failure;
use crate::terminal;

/// Names a file with the [`Places`], as JSON, in the environment of the copy on the emulated host.
const PLACES_VARIABLE: &str = "TURNSTILE_RELOCATED";

/// Where the files that the flags name are on the emulated host, and what only this host knows.
#[derive(Serialize, Deserialize)]
struct Places {
    kernel: PathBuf,
    initrd: Option<PathBuf>,
    /// The root, if it is an image, then the other disks, then pmem.
    disks: Vec<PathBuf>,
    /// The MAC address of each interface.
    nets: Vec<[u8; 6]>,
    root_is_directory: bool,
    env: Vec<OsString>,
    workdir: Option<OsString>,
    stderr_needs_returns: bool,
}

/// Gives the emulated host what `args` need, and nothing else of this one. The servers of its
/// shares must be kept while it runs.
pub fn send(args: &VmArgs, vm: &Prepared, emulator: &mut Emulator) -> Result<Vec<Server>, Failure> {
    // There is no `..` here, so that a new flag does not compile until it has a place. One that
    // names anything on this host, such as a socket, a tap or a device, must be relayed or refused
    // by name.
    let VmArgs {
        // Open in `vm`, and relayed from there.
        kernel: _,
        initrd: _,
        disks: _,
        pmem: _,
        nets: _,
        // Mean the same on any host.
        cmdline: _,
        cpus: _,
        transport: _,
        prefault: _,
        shared_memory: _,
        counters: _,
        rng: _,
        stop_timeout: _,
        // Served by this process, which asks the copy for the statistics.
        stats: _,
        stats_json: _,
        stats_lines: _,
        stats_interval: _,
        id: _,
        // Dealt with below, or in `adapt_if_relocated`.
        rootfs,
        shares,
        servers,
        memory_mib,
        huge_pages,
        ephemeral,
        vsock,
        passthrough,
        command,
        initrd_is_ours: _,
        emulate: _,
        sandbox: _,
    } = args;

    refuse_sockets(servers)?;
    if !passthrough.devices.is_empty() {
        return Err(Failure::configuration("--device: it cannot reach the emulated host"));
    }
    if let Some(vsock) = vsock {
        let problem = "a socket cannot reach the emulated host";
        return Err(Failure::configuration(format!(
            "--vsock {}: {problem}",
            vsock.path().display()
        )));
    }
    let root_share = match rootfs {
        Some(Root::Directory(share)) if *ephemeral => Some(share.clone().read_only(true)),
        Some(Root::Directory(share)) => Some(share.clone()),
        _ => None,
    };
    let exports = root_share.iter().chain(shares).enumerate();
    let exports = exports
        .map(|(index, share)| shares::export(index, share, emulator))
        .collect::<Result<_, _>>()?;

    emulator.memory(memory_mib << 20);
    if let HugePages::Hugetlb = huge_pages {
        emulator.kernel_parameter(format!("hugepages={}", memory_mib / 2));
    }

    let kernel = vm.read_kernel().map_err(|error| Failure::host("read the kernel", error))?;
    // This may be the one that Turnstile supplies, whose modules only this host has.
    let initrd = vm.read_initrd().map_err(|error| Failure::host("read the initrd", error))?;
    let disks = vm.images().map(|image| {
        let disk = image.try_clone().and_then(turnstile_emulator::Disk::new);
        disk.map(|disk| emulator.disk(disk)).map_err(|error| Failure::host("attach a disk", error))
    });
    let disks = disks.collect::<Result<_, _>>()?;
    let nets = vm.taps().enumerate().map(|(index, tap)| nets::export(index, tap, emulator));
    let nets =
        nets.collect::<Result<_, _>>().map_err(|error| Failure::host("attach a tap", error))?;
    let places = Places {
        kernel: emulator.input_file(kernel),
        initrd: initrd.map(|initrd| emulator.input_file(initrd)),
        disks,
        nets,
        root_is_directory: root_share.is_some(),
        env: command.env.clone(),
        workdir: command.workdir.clone().map(Into::into),
        stderr_needs_returns: terminal::needs_returns(),
    };
    let places =
        serde_json::to_vec(&places).map_err(|error| Failure::host("list the files", error))?;
    let places = emulator.input_file(places);
    emulator.envs([(PLACES_VARIABLE.into(), places.into())]);
    Ok(exports)
}

pub fn refuse_sockets(servers: &[turnstile::Share]) -> Result<(), Failure> {
    let Some(server) = servers.first() else { return Ok(()) };
    let problem = "a socket cannot reach the emulated host; use --share";
    Err(Failure::configuration(format!("--fs {}: {problem}", server.path().display())))
}

/// Whether this process is the copy on the emulated host.
pub(super) fn is_copy() -> bool {
    places().is_some()
}

fn places() -> Option<Places> {
    let file = env::var_os(PLACES_VARIABLE).filter(|_| turnstile_emulator::is_emulated_host())?;
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

/// In the copy on the emulated host, makes `args` name what [`send`] has put there.
pub fn adapt_if_relocated(mut args: VmArgs) -> Result<VmArgs, Failure> {
    let Some(places) = places() else { return Ok(args) };
    let Places { kernel, initrd, disks, nets, env, workdir, stderr_needs_returns, .. } = places;
    terminal::set_needs_returns(stderr_needs_returns);
    (args.command.env, args.command.workdir) = (env, workdir.map(Into::into));
    args.initrd_is_ours = args.initrd.is_none() && initrd.is_some();
    args.emulate = Emulate::Never;
    // The outer process writes these.
    args.stats_json = None;
    args.stats_lines = None;
    args.kernel = Some(kernel);
    args.initrd = initrd;
    let (root_disk, root_share) = match &mut args.rootfs {
        Some(Root::Image(disk)) => (Some(disk), None),
        Some(Root::Directory(share)) => (None, Some(share)),
        None => (None, None),
    };
    let mut places = disks.into_iter();
    for (disk, place) in root_disk.into_iter().chain(&mut args.disks).zip(&mut places) {
        *disk = relocated(disk.clone(), place);
    }
    for (pmem, place) in args.pmem.iter_mut().zip(places) {
        *pmem = pmem.clone().moved_to(place).known_raw(true);
    }
    for (index, share) in root_share.into_iter().chain(&mut args.shares).enumerate() {
        *share = share.clone().moved_to(shares::import(index)?);
    }
    for (index, (net, mac)) in args.nets.iter_mut().zip(nets).enumerate() {
        let failed = |error| Failure::host("make a tap on the emulated host", error);
        *net = net.clone().moved_to(nets::import(index, mac).map_err(failed)?);
    }
    Ok(args)
}

/// In the copy, whether `--rootfs` names a directory of the real host's.
pub fn root_is_directory() -> Option<bool> {
    places().map(|places| places.root_is_directory)
}

/// The emulated host's page cache is bypassed, so that a write that the guest saw complete has
/// reached the real host, and a failed one is the request that reports it. The image's format has
/// been checked outside.
fn relocated(disk: Disk, place: PathBuf) -> Disk {
    disk.moved_to(place).direct(true).known_raw(true)
}
