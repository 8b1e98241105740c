//! One VM, and all that the host sets up for it. A container outside Kubernetes is a pod of one.

mod cgroup;
mod client;
mod devices;
mod directory;
mod disk;
mod export;
mod programs;
mod root;

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::CreateTaskRequest;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use turnstile_pod_network::Joined;
use turnstile_sys::lock;
use turnstile_vmm::{Dax, Net, PciDevice, Sandbox, Share, Vm, VmBuilder};

pub use cgroup::Cgroup;
pub use client::GuestClient;
use devices::AttachedDevice;
use directory::{Entry, PodDirectory, Tree};
use disk::Disk;
use export::Export;

use crate::config::{Config, Rootfs};
use crate::guest;
use crate::guest::protocol::{PodRequest, ProcessConfig, WritableMount};
use crate::mount_flags::TreeRestrictions;
use crate::spec::{Bind, Place, Spec};
use crate::vm::VmProcess;

/// A source's mount, device and inode, and whether it is recursive and read-only.
type VolumeKey = (u64, u64, u64, bool, bool);

/// Dropping the pod, after its containers' resources, stops the VM, and then undoes the rest.
pub struct Pod {
    pub client: Arc<GuestClient>,
    config: Config,
    directory: Arc<PodDirectory>,
    /// Containers that mount one source see one file system, so its locks and caches are shared.
    volumes: WeakMap<VolumeKey, Export>,
    /// The PCI functions, by address.
    functions: WeakMap<String, AttachedDevice>,
    name_count: AtomicU64,
    sandbox_pid: OnceLock<i32>,
    _programs: Vec<Entry>,
    network: Option<Joined>,
    _cgroup: Option<Cgroup>,
}

/// A container's files and devices, which go when this is dropped.
pub struct ContainerResources {
    /// What the guest calls the container.
    pub name: String,
    pub writable_mounts: Vec<WritableMount>,
    _config: Entry,
    _disk: Option<Disk>,
    _root: Option<Export>,
    _volumes: Vec<Arc<Export>>,
    _functions: Vec<Arc<AttachedDevice>>,
    _bundle: Entry,
}

/// Values that last for as long as any container has them.
struct WeakMap<K, T>(Mutex<HashMap<K, Weak<T>>>);

impl Pod {
    /// Boots a VM that suits its first container.
    pub fn start(request: &CreateTaskRequest, spec: &Spec) -> Result<Self> {
        let config = Config::load()?.for_pod(spec.limits(), &spec.annotations())?;
        let network = match spec.network_namespace() {
            Some(path) => {
                Some(turnstile_pod_network::join(path).context("cannot join the pod's network")?)
            }
            None => None,
        };
        let directory = PodDirectory::new().context("cannot make the pod's directory")?;
        let builder = configure_vm(&config, spec, directory.view(), network.as_ref())?;
        let mut programs = programs::install(&directory, &config.runtime)?;

        // The cgroup is declared before the VM, so that a failure drops it after the VM.
        let cgroup = match spec.cgroup() {
            Some(path) => Some(Cgroup::named(path)?),
            None => None,
        };
        let vm = directory.inside(VmProcess::spawn).context("cannot start the VM's process")?;
        if let Some(cgroup) = &cgroup {
            cgroup.add_process(vm.pid())?;
        }
        let name = spec.pod_name().unwrap_or(&request.id);
        if let Some(modules) = vm.boot(name, spec.network_namespace(), builder.config())? {
            programs.extend(programs::install_modules(&directory, &modules)?);
        }
        let client = Arc::new(GuestClient::new(vm)?);
        if let Some(network) = &network {
            client.request(&PodRequest::SetUpNetwork(network.plan().clone()))?;
        }
        Ok(Self {
            client,
            config,
            directory,
            volumes: WeakMap(Mutex::default()),
            functions: WeakMap(Mutex::default()),
            name_count: AtomicU64::new(0),
            sandbox_pid: OnceLock::new(),
            _programs: programs,
            network,
            _cgroup: cgroup,
        })
    }

    /// The ID of the VM's process, which stands for every process in the guest.
    pub fn pid(&self) -> u32 {
        self.client.vm.pid()
    }

    /// Refuses a later container that would not get the namespaces or the policy that it expects.
    pub fn check_member(&self, spec: &Spec) -> Result<()> {
        let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
        for (kind, path) in spec.namespaces_to_join() {
            let name = if kind == "network" { "net" } else { kind };
            let sandbox = PathBuf::from(format!("/proc/{}/ns/{name}", self.pid()));
            // The VM's process has the host's other namespaces, so only the path tells those apart.
            let is_sandboxes = path == sandbox
                || (kind == "network" && identity(path).ok() == Some(identity(&sandbox)?));
            ensure!(
                is_sandboxes,
                "linux.namespaces: the {kind} namespace {} is not its sandbox's",
                path.display()
            );
        }
        self.check_network()
    }

    /// Fails if the pod's network namespace has got firewall rules or filters since the VM started.
    pub fn check_network(&self) -> Result<()> {
        match &self.network {
            Some(network) => network.check_policy().context("cannot use the pod's network"),
            None => Ok(()),
        }
    }

    /// Gives the guest a container's root, mounts, devices and configuration.
    pub fn add_container(
        &self,
        request: &CreateTaskRequest,
        spec: &Spec,
    ) -> Result<ContainerResources> {
        let name = self.next_name();
        let bundle = self.directory.make(&guest::bundle(&name), |_| Ok(()))?;
        let mut writable_mounts = Vec::new();
        let mut root = None;
        let mut disk = None;
        if self.config.rootfs == Rootfs::Blk {
            disk = Some(Disk::create(&self.client, &name, request, spec, self.config.disk_mib)?);
        } else {
            let path = bundle.path().join("root");
            let (entry, restrictions) =
                root::attach(&self.directory, &path, &request.rootfs, spec)?;
            let export = root.insert(Export::new(&self.client, entry, restrictions)?);
            if !spec.is_root_read_only() {
                writable_mounts.extend(export.writable_mounts("/"));
            }
        }

        let mut functions = Vec::new();
        let mut nodes = Vec::new();
        for (group, address) in devices::granted(spec)? {
            let attach = || AttachedDevice::function(&self.client, &address);
            let function = self.functions.get(address.clone(), attach).context("linux.devices")?;
            nodes.extend(function.nodes(group)?);
            functions.push(function);
        }
        let mut volumes = Vec::new();
        let place = Place {
            root: root.as_ref().map_or_else(|| guest::disk_root(&name), |it| it.path().into()),
            cgroup: format!("/{name}"),
            sandbox_pid: self.sandbox_pid.get().copied(),
            nodes,
        };
        let (json, sysctls) = spec.for_guest(&place, |destination, bind| {
            let is_writable = !bind.is_read_only;
            let volume = volumes.push_mut(self.volume(bind)?);
            if is_writable {
                writable_mounts.extend(volume.writable_mounts(destination));
            }
            Ok((volume.path().into(), volume.restrictions()))
        })?;
        if spec.may_administer_network() {
            // If this fails, iptables-legacy fails in the container and says what it lacks.
            let _ = self.client.request(&PodRequest::LoadLegacyIptables);
        }
        if !sysctls.is_empty() {
            self.client.request(&PodRequest::SetSysctls(sysctls))?;
        }
        Ok(ContainerResources {
            _config: self.directory.write(&bundle.path().join("config.json"), &json.to_string())?,
            name,
            writable_mounts,
            _disk: disk,
            _root: root,
            _volumes: volumes,
            _functions: functions,
            _bundle: bundle,
        })
    }

    /// Returns the guest's ID of the process, and its agent's input, output and events.
    pub fn start_process(&self, config: ProcessConfig) -> Result<(i32, [UnixStream; 3])> {
        let (pid, streams) = self.client.start_process(config)?;
        // The pod's first process is its sandbox.
        self.sandbox_pid.get_or_init(|| pid);
        Ok((pid, streams))
    }

    fn volume(&self, bind: Bind) -> Result<Arc<Export>> {
        let source = fs::metadata(&bind.source)?;
        let mount = statx(CWD, &bind.source, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let key =
            |is_read_only| (mount, source.dev(), source.ino(), bind.is_recursive, is_read_only);
        // What the guest can write anyway is left to its runtime to protect.
        let is_read_only = bind.is_read_only && !self.volumes.has(&key(false));
        self.volumes.get(key(is_read_only), || {
            let path = Path::new("/volumes").join(self.next_name());
            let restrictions = TreeRestrictions::of(&bind.source, bind.is_recursive)?;
            let entry =
                self.directory.attach(&path, Tree::copy(&Bind { is_read_only, ..bind })?)?;
            Export::new(&self.client, entry, restrictions)
        })
    }

    /// No name is used twice, since the guest may remember what was there.
    fn next_name(&self) -> String {
        self.name_count.fetch_add(1, Ordering::Relaxed).to_string()
    }
}

/// The VM of a pod whose directory is `root`.
fn configure_vm(
    config: &Config,
    spec: &Spec,
    root: &Path,
    network: Option<&Joined>,
) -> Result<VmBuilder> {
    let dax = if config.rootfs == Rootfs::FsDax { Dax::Eager } else { Dax::Off };
    // A snapshot is the container's own, while a volume is shared with the host.
    let root = Share::directory("pod", root).follow_mounts(true).privileged_at("containers/*/root");
    let mut vm = Vm::builder().root_share(root.dax(dax)).agent(true).cmdline(&config.cmdline);
    vm = vm.cpus(config.cpus).memory_mib(config.memory_mib).sandbox(Sandbox::On).hot_plug(true);
    // The modules are in the pod's directory.
    vm = vm.counting(config.counters).kernel_modules(false);
    if let Some(kernel) = &config.kernel {
        vm = vm.kernel(kernel);
    }
    if let Some(pool) = &config.pool {
        vm = vm.pool(pool);
    }
    let mut functions: BTreeSet<_> =
        devices::granted(spec)?.into_iter().map(|(_, address)| address).collect();
    if let Some(network) = network {
        functions.extend(network.virtual_functions().iter().cloned());
        for tap in network.taps() {
            vm = vm.net(Net::tap(&tap.name).mac(tap.mac));
        }
    }
    for address in functions {
        vm = vm.device(PciDevice::new(address));
    }
    Ok(vm)
}

impl<K: Hash + Eq, T> WeakMap<K, T> {
    fn has(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|value| value.strong_count() > 0)
    }

    fn get(&self, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut values = lock(&self.0);
        values.retain(|_, value| value.strong_count() > 0);
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}
