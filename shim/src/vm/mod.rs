//! The process that runs a pod's VM, and the shim's handle on it.
//!
//! All that it does for the shim is plug devices in and out, start copies of this executable in the
//! guest, and hand their streams over. So the shim, which keeps its privileges, parses no virtqueue.

mod termination;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, pidfd_open, pidfd_send_signal, setrlimit,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use turnstile_api::control::ControlSocket;
use turnstile_sys::descriptors;
use turnstile_sys::sandbox::{Access, Role, Uses};
use turnstile_vmm::{Dax, Disk, DiskCache, End, Net, PciDevice, Sandbox, Share, Vm};

use self::termination::TerminationSignals;
use crate::{guest, lock, rpc, set_oom_score};

pub const ROLE: &str = "run-vm";

/// For a boot, and for each answer of the guest's. Only a hang should run into it.
pub const GUEST_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// In `turnstile top`.
    pub name: String,
    pub kernel: Option<PathBuf>,
    pub cmdline: String,
    pub cpus: u32,
    pub memory_mib: u64,
    pub root: PathBuf,
    pub dax: bool,
    pub network_namespace: Option<PathBuf>,
    pub taps: Vec<(String, [u8; 6])>,
    pub devices: BTreeSet<String>,
    pub pool: Option<PathBuf>,
}

/// What the shim asks once the VM runs. Each is answered with a `Result`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The streams of a new copy in the guest follow the answer.
    Enter,
    /// These three give an ID. The image's descriptor follows this one.
    AddDisk(PathBuf),
    AddDevice(String),
    FindDevice(String),
    DisksOf(String),
    Remove(String),
}

/// Dropping it stops the VM, and waits until all that it had is free.
pub struct VmProcess {
    child: Child,
    socket: Mutex<UnixStream>,
    pub kill_handle: KillHandle,
}

/// Ends a VM whose guest no longer does as it is told, whatever is waiting for that guest.
#[derive(Clone)]
pub struct KillHandle(Arc<OwnedFd>);

impl KillHandle {
    pub fn pull(&self, why: &str) {
        if pidfd_send_signal(&*self.0, Signal::KILL).is_ok() {
            log::warn!("the VM is ended, because {why}");
        }
    }
}

impl VmProcess {
    /// It is in the caller's mount namespace, and does nothing until [`boot`](Self::boot).
    pub fn spawn() -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(GUEST_TIMEOUT))?;
        let mut command = process::Command::new("/proc/self/exe");
        command.arg0("turnstile-vm").arg(ROLE).stdin(OwnedFd::from(far_end));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let said =
            child.stderr.take().into_iter().flat_map(|stderr| BufReader::new(stderr).lines());
        let kill_handle =
            KillHandle(Arc::new(pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?));
        let vm = Self { child, socket: Mutex::new(socket), kill_handle };
        thread::Builder::new()
            .spawn(|| said.map_while(Result::ok).for_each(|line| log::warn!("{line}")))?;
        Ok(vm)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the directory with the modules of the guest's kernel, if it has any.
    pub fn boot(&self, plan: &Plan) -> Result<Option<PathBuf>> {
        ask(&lock(&self.socket), plan)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        ask(&lock(&self.socket), request)
    }

    /// The VM's process may open no file.
    pub fn add_disk(&self, path: &Path) -> Result<String> {
        let (image, socket) =
            (File::options().read(true).write(true).open(path)?, lock(&self.socket));
        ask::<()>(&socket, &Request::AddDisk(path.into()))?;
        descriptors::send(&socket, &[0], &[image.as_fd()])?;
        ask(&socket, &())
    }

    /// Starts a copy in the guest, and returns its input, its output and its errors.
    pub fn enter(&self) -> Result<[UnixStream; 3]> {
        let socket = lock(&self.socket);
        ask::<()>(&socket, &Request::Enter)?;
        Ok(descriptors::receive_exactly(&socket)?.map(UnixStream::from))
    }
}

/// Silence ends the VM.
fn ask<T: DeserializeOwned>(socket: &UnixStream, question: &impl Serialize) -> Result<T> {
    rpc::exchange(socket, socket, question)
}

impl Drop for VmProcess {
    fn drop(&mut self) {
        let _ = lock(&self.socket).shutdown(Shutdown::Both);
        if !self.child.wait().is_ok_and(|status| status.success()) {
            turnstile_api::control::sweep();
        }
    }
}

/// The child's side. It ends when the shim hangs up, however that comes about, or after a signal.
pub fn serve() -> Result<()> {
    let signals = TerminationSignals::catch()?;
    let shim = Arc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    // It would otherwise be spared like containerd, while other pods die for want of memory.
    set_oom_score("0")?;
    turnstile_sys::sandbox::report_violations(1)?;
    let plan: Plan = rpc::receive(&*shim)?;
    let control = ControlSocket::bind_near(&plan.name);
    if let Some(warning) = turnstile_api::control::directory_warning() {
        eprintln!("{warning}");
    }
    let started = start(plan);
    rpc::answer(&*shim, started.as_ref().map(|(_, modules)| modules))?;
    let vm = Arc::new(started?.0);
    let observed = Arc::clone(&vm);
    control.iter().try_for_each(|control| {
        let vm = Arc::clone(&observed);
        control.serve(Arc::new(move || Some(vm.stats())))
    })?;

    thread::scope(|scope| {
        let serve = || while rpc::receive(&*shim).and_then(|it| obey(it, &vm, &shim)).is_ok() {};
        thread::Builder::new().spawn_scoped(scope, serve)?;
        let outcome = signals.supervise(&vm, &shim);
        // It fails only if the shim has hung up already.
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
        end => bail!("{end}; the guest's last messages:\n{}", vm.console_tail()),
    }
}

/// Also returns the directory with the kernel's modules.
fn start(plan: Plan) -> Result<(Vm, Option<PathBuf>)> {
    if let Some(path) = &plan.network_namespace {
        let namespace = File::open(path).context("cannot open the pod's network namespace")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
    } else {
        // Tools take this process's network for the container's, and must not find the host's.
        // SAFETY: the table of descriptors is not what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    }
    let root = Share::directory("pod", plan.root).follow_mounts(true);
    // A snapshot is the container's own, while a volume is shared with the host.
    let root = root.privileged_at("containers/*/root");
    let root = root.dax(if plan.dax { Dax::Eager } else { Dax::Off });
    let mut vm = Vm::builder().root_share(root).agent(true).cmdline(plan.cmdline);
    vm = vm.cpus(plan.cpus).memory_mib(plan.memory_mib);
    vm = plan.kernel.into_iter().fold(vm, |vm, kernel| vm.kernel(kernel));
    vm = plan.taps.into_iter().fold(vm, |vm, (tap, mac)| vm.net(Net::tap(tap).mac(mac)));
    vm = plan.devices.into_iter().fold(vm, |vm, address| vm.device(PciDevice::new(address)));
    let (vm, has_pool) = (vm.sandbox(Sandbox::On).hot_plug(true), plan.pool.is_some());
    let prepared = plan.pool.into_iter().fold(vm, |vm, pool| vm.pool(pool)).prepare()?;
    prepared.warnings().iter().for_each(|warning| eprintln!("{warning}"));
    let modules = prepared.modules_dir().map(Path::to_owned);
    let vm = prepared.start_paused()?;
    confine(modules.clone(), has_pool).context("cannot enter the sandbox")?;
    vm.resume()?;
    Ok((vm, modules))
}

/// Leaves this thread, and those that it starts, what it takes to plug devices in.
fn confine(modules: Option<PathBuf>, has_pool: bool) -> io::Result<()> {
    // A device pins the guest's memory, and the capability that exempts root is about to go.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    let read = ["/sys", "/proc/self/status"].map(PathBuf::from).into_iter().chain(modules);
    let mut paths: Vec<_> = read.map(|path| (path, Access::Read)).collect();
    paths.push(("/dev/vfio".into(), Access::Use));
    paths.extend(turnstile_api::control::directory().map(|it| (it, Access::Remove)));
    let uses = Uses { storage: true, passthrough: true, connections: has_pool, ..Uses::default() };
    turnstile_sys::sandbox::Sandbox::new(Some(uses), &paths)?.enter(Role::Plug)
}

fn obey(request: Request, vm: &Vm, shim: &UnixStream) -> io::Result<()> {
    match request {
        Request::Enter => enter(vm, shim),
        // The disk goes with the container, so nothing is gained by making it last.
        Request::AddDisk(path) => {
            rpc::answer(shim, io::Result::Ok(()))?;
            let ([image], ()) = (descriptors::receive_exactly(shim)?, rpc::receive(shim)?);
            let disk = Disk::new(path).known_raw(true).cache(DiskCache::Unsafe);
            rpc::answer(shim, vm.add_open_disk(&disk, image.into()))
        }
        Request::AddDevice(address) => rpc::answer(shim, vm.add_device(&PciDevice::new(address))),
        Request::FindDevice(address) => {
            let device = vm.stats().passthrough.into_iter().find(|it| it.address == address);
            rpc::answer(shim, device.map(|it| it.id).ok_or("the VM has no such device"))
        }
        Request::DisksOf(id) => rpc::answer(shim, vm.disks_of(&id)),
        Request::Remove(id) => rpc::answer(shim, vm.remove(&id)),
    }
}

fn enter(vm: &Vm, shim: &UnixStream) -> io::Result<()> {
    let process = vm.spawn(&guest::command());
    let explain = |error| format!("{error}\n{}", vm.console_tail()).trim_end().to_owned();
    rpc::answer(shim, process.as_ref().map(drop).map_err(explain))?;
    let Ok(process) = process else { return Ok(()) };
    let streams = [&process.stdin, &process.stdout, &process.stderr];
    let streams: Vec<_> = streams.into_iter().flatten().map(AsFd::as_fd).collect();
    descriptors::send(shim, &[0], &streams)
}
