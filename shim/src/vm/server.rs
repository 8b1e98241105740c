//! The VM's process.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, setrlimit};
use turnstile_api::control::{self, ControlSocket};
use turnstile_devices::virtio::{block, mem, net};
use turnstile_init::signals::SignalFd;
use turnstile_sys::descriptors;
use turnstile_sys::sandbox::{self, Access, Policy, Role, Sandbox, vfio};
use turnstile_vmm::{Disk, DiskCache, End, Net, PciDevice, Prepared, Vm, VmBuilder, VmConfig};

use super::pids::Pids;
use super::protocol::{BootRequest, Booted, DiskUse, FirstRequest, VmRequest};
use super::{template, termination};
use crate::{guest, logging, oom, rpc};

/// How long a guest may go without plugging any of the memory that it is offered.
const PLUG_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns when the shim hangs up, however that comes about, or after a signal.
pub fn serve() -> Result<()> {
    // This must come before the process has a second thread.
    let signals = SignalFd::catch(&termination::SIGNALS)?;
    logging::start_in_vm_process()?;
    let shim = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The process would otherwise be spared like containerd, while other pods die for want of
    // memory.
    oom::set_score("0")?;
    sandbox::report_violations(1)?;
    let (request, prepared) = loop {
        let request = match rpc::receive(&shim)? {
            FirstRequest::Boot(request) => request,
            FirstRequest::SaveTemplate(request) => {
                return Ok(rpc::reply(&shim, template::save(request, &shim, &signals))?);
            }
        };
        match prepare(&request) {
            Err(error) if request.template.is_some() => {
                log::warn!("the VM boots without a template: {error:#}");
                rpc::reply(&shim, io::Result::Ok(None::<Booted>))?;
            }
            prepared => break (request, prepared),
        }
    };
    let control = ControlSocket::bind_near(&request.name);
    if let Some(warning) = control::directory_warning() {
        log::warn!("{warning}");
    }
    let started = prepared.and_then(|prepared| start(prepared, &request));
    let id = control.as_ref().map(|control| control.id().to_owned());
    rpc::reply(
        &shim,
        started.as_ref().map(|(_, modules)| Some(Booted { modules: modules.clone(), id })),
    )?;
    let vm = Arc::new(started?.0);
    match &control {
        Some(control) => {
            let vm = Arc::clone(&vm);
            control.serve(Arc::new(move || Some(vm.stats())))?;
        }
        None => log::warn!("the VM has no control socket, so `turnstile top` will not list it"),
    }

    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let mut pids = Pids::default();
            while serve_request(&vm, &shim, &mut pids).is_ok() {}
        })?;
        let outcome = termination::supervise(&signals, &vm, &shim);
        // This ends the thread above, and fails only if the shim has hung up already.
        let _ = shim.shutdown(Shutdown::Read);
        outcome
    })?;
    let end = vm.wait();
    if end != End::Stopped {
        // The shim reports the output that this leaves undelivered.
        vm.flush_vsock(guest::STOP_TIMEOUT);
    }
    match end {
        End::Stopped | End::PowerOff => Ok(()),
        end => bail!(
            "{end}; the guest's last messages:{}",
            crate::logging::quote_guest(&vm.console_tail())
        ),
    }
}

fn prepare(request: &BootRequest) -> Result<Prepared> {
    let config: VmConfig = serde_json::from_str(&request.config)?;
    let Some(template) = &request.template else { return Ok(VmBuilder::from(config).prepare()?) };
    // A working set would be that of one pod, whose pages all later ones would then copy.
    let mut restore = Vm::restore(template)?.working_set_dir(None);
    for net in config.virtio.nets {
        restore = restore.net(net);
    }
    Ok(restore.sandbox(config.sandbox).counting(config.counting).prepare()?)
}

/// Starts the VM, and returns it with the directory with the kernel's modules.
fn start(prepared: Prepared, request: &BootRequest) -> Result<(Vm, Option<PathBuf>)> {
    let has_pool = prepared.config().passthrough.pool.is_some();
    for warning in prepared.warnings() {
        log::warn!("{warning}");
    }
    let modules = prepared.modules_dir().map(Path::to_owned);
    // The file server has started by now, and needs the mounts that a container's profile denies.
    if let Some(profile) = &request.apparmor_profile {
        fs::write("/proc/thread-self/attr/apparmor/current", format!("changeprofile {profile}"))
            .with_context(|| format!("cannot enter the AppArmor profile {profile}"))?;
    }
    let vm = prepared.start_paused()?;
    confine(modules.clone(), has_pool).context("cannot enter the sandbox")?;
    vm.resume()?;
    Ok((vm, modules))
}

/// Leaves this thread, and those that it starts, what it takes to add devices.
fn confine(modules: Option<PathBuf>, has_pool: bool) -> io::Result<()> {
    // A device pins the guest's memory, and the capability that exempts root is about to go.
    if let Err(error) = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }) {
        log::debug!("cannot lift the limit on locked memory: {error}");
    }
    let read = ["/sys", "/proc/self/status"].map(PathBuf::from).into_iter().chain(modules);
    let mut paths: Vec<_> = read.map(|path| (path, Access::Read)).collect();
    paths.extend(["/dev/vfio", "/dev/iommu"].map(|path| (path.into(), Access::Use)));
    paths.extend(control::directory().map(|it| (it, Access::Remove)));
    let mut devices = vec![&block::POLICY, &net::POLICY, &mem::POLICY, &vfio::POLICY];
    if has_pool {
        devices.push(&vfio::POOL_POLICY);
    }
    Sandbox::new(Some(Policy { devices, has_windows: false }), &paths)?.enter(Role::Plug)
}

/// Fails only if the connection to the shim does.
fn serve_request(vm: &Vm, shim: &UnixStream, pids: &mut Pids) -> io::Result<()> {
    let request = rpc::receive(shim)?;
    log::debug!("the shim asks for {request:?}");
    match request {
        VmRequest::SpawnAgent => spawn_agent(vm, shim),
        VmRequest::AddDisk(path, purpose) => {
            let [image] = descriptors::receive_exactly(shim)?;
            let disk = Disk::new(path).known_raw(true);
            let disk = match purpose {
                // The disk goes with the container, so nothing is gained by making it last.
                DiskUse::Root => disk.cache(DiskCache::Unsafe),
                DiskUse::Volume => disk,
                DiskUse::ReadOnlyVolume => disk.read_only(true),
            };
            rpc::reply(shim, vm.add_open_disk(&disk, image.into()))
        }
        VmRequest::AddNet { tap, mac } => {
            let [queue] = descriptors::receive_exactly(shim)?;
            rpc::reply(shim, vm.add_open_net(&Net::tap(&tap).mac(mac), queue.into()))
        }
        VmRequest::PlugMemory(mib) => rpc::reply(shim, plug_memory(vm, mib << 20)),
        VmRequest::AddPid => rpc::reply(shim, pids.add()),
        VmRequest::RemovePid(pid) => {
            pids.remove(pid);
            rpc::reply(shim, io::Result::Ok(()))
        }
        VmRequest::AddDevice(address) => rpc::reply(shim, vm.add_device(&PciDevice::new(address))),
        VmRequest::FindDevice(address) => {
            let device = vm.stats().passthrough.into_iter().find(|it| it.address == address);
            rpc::reply(shim, device.map(|it| it.id).ok_or("the VM has no such device"))
        }
        VmRequest::DisksOf(id) => rpc::reply(shim, vm.disks_of(&id)),
        VmRequest::Remove(id) => rpc::reply(shim, vm.remove(&id)),
    }
}

fn plug_memory(vm: &Vm, bytes: u64) -> Result<()> {
    vm.request_memory(bytes)?;
    let mut most = 0;
    let mut last_progress = Instant::now();
    loop {
        let plugged = vm.memory_status()?.plugged_bytes;
        if plugged >= bytes {
            return Ok(());
        }
        if plugged > most {
            most = plugged;
            last_progress = Instant::now();
        }
        ensure!(
            last_progress.elapsed() < PLUG_TIMEOUT,
            "the guest takes no more memory; has its kernel the driver virtio_mem?"
        );
        thread::sleep(Duration::from_millis(2));
    }
}

fn spawn_agent(vm: &Vm, shim: &UnixStream) -> io::Result<()> {
    let process = vm.spawn(&guest::command());
    let explain = |error| format!("{error}\n{}", vm.console_tail()).trim_end().to_owned();
    rpc::reply(shim, process.as_ref().map(drop).map_err(explain))?;
    let Ok(process) = process else { return Ok(()) };
    let streams = [&process.stdin, &process.stdout, &process.stderr];
    let streams: Vec<_> = streams.into_iter().flatten().map(AsFd::as_fd).collect();
    descriptors::send(shim, &[0], &streams)
}
