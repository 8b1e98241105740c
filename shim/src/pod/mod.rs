//! One VM, and all that the host sets up for it. A container outside Kubernetes is a pod of one.

mod cgroup;
mod client;
mod devices;
mod directory;
mod disk;
mod export;
mod programs;
mod root;

use std::collections::HashMap;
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

pub use cgroup::Cgroup;
use client::GuestClient;
use devices::AttachedDevice;
use directory::{Entry, PodDirectory, Tree};
use disk::{Disk, Image};
use export::Export;

use crate::config::{Config, Rootfs};
use crate::guest::{self, Launch, PodRequest};
use crate::lock;
use crate::spec::{Bind, Place, Spec};
use crate::vm::{KillHandle, Plan, VmProcess};

/// A source's mount, device and inode, and whether it is recursive and read-only.
type VolumeKey = (u64, u64, u64, bool, bool);

/// Dropping it after its berths stops the VM, and then undoes the rest.
pub struct Pod {
    client: Arc<GuestClient>,
    config: Config,
    files: Arc<PodDirectory>,
    /// Containers that mount one source see one file system, so its locks and caches are shared.
    volumes: Shared<VolumeKey, Export>,
    /// By address.
    functions: Shared<String, AttachedDevice>,
    numbers: AtomicU64,
    sandbox_pid: OnceLock<i32>,
    _programs: Vec<Entry>,
    network: Option<Joined>,
    _cgroup: Option<Cgroup>,
}

/// A container's files and devices, which go when this is dropped.
pub struct ContainerResources {
    /// What the guest calls the container.
    pub name: String,
    /// Where the container has each, and where the guest does.
    pub writable_mounts: Vec<(String, PathBuf)>,
    _config: Entry,
    _disk: Option<Disk>,
    _root: Option<Export>,
    _volumes: Vec<Arc<Export>>,
    _functions: Vec<Arc<AttachedDevice>>,
    _bundle: Entry,
}

/// Things that last for as long as any container has them.
struct Shared<K, T>(Mutex<HashMap<K, Weak<T>>>);

impl Pod {
    /// Boots a VM that suits its first container.
    pub fn start(request: &CreateTaskRequest, spec: &Spec) -> Result<Self> {
        let config = Config::load()?.for_pod(spec.limits(), &spec.annotations())?;
        let network = spec.network_namespace().map(turnstile_pod_network::join).transpose();
        let network = network.context("cannot join the pod's network")?;
        let granted = devices::granted(spec)?.into_iter().map(|(_, address)| address);
        let of_network = network.iter().flat_map(Joined::virtual_functions).cloned();
        let taps = network.iter().flat_map(Joined::taps);
        let files = PodDirectory::new().context("cannot make the pod's directory")?;
        let mut programs = programs::install(&files, &config.runtime)?;

        let cgroup = spec.cgroup().map(Cgroup::named).transpose()?;
        let vm = files.inside(VmProcess::spawn).context("cannot start the VM's process")?;
        cgroup.iter().try_for_each(|cgroup| cgroup.admit(vm.pid()))?;
        let modules = vm.boot(&Plan {
            name: spec.pod_name().unwrap_or(&request.id).into(),
            kernel: config.kernel.clone(),
            cmdline: config.cmdline.clone(),
            cpus: config.cpus,
            memory_mib: config.memory_mib,
            root: files.view().into(),
            dax: config.rootfs == Rootfs::FsDax,
            network_namespace: spec.network_namespace().map(Into::into),
            taps: taps.map(|tap| (tap.name.clone(), tap.mac)).collect(),
            devices: granted.chain(of_network).collect(),
            pool: config.pool.clone(),
        })?;
        if let Some(modules) = modules {
            programs.extend(programs::install_modules(&files, &modules)?);
        }
        let client = Arc::new(GuestClient::new(vm)?);
        if let Some(network) = &network {
            client.order(&PodRequest::SetUpNetwork(network.plan().clone()))?;
        }
        Ok(Self {
            client,
            config,
            files,
            volumes: Shared(Mutex::default()),
            functions: Shared(Mutex::default()),
            numbers: AtomicU64::new(0),
            sandbox_pid: OnceLock::new(),
            _programs: programs,
            network,
            _cgroup: cgroup,
        })
    }

    /// Of the VM's process, which stands for every process in the guest.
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
    pub fn admit(&self, request: &CreateTaskRequest, spec: &Spec) -> Result<ContainerResources> {
        let name = self.next_name();
        let bundle = self.files.make(&guest::bundle(&name), |_| Ok(()))?;
        let mut writable_mounts = Vec::new();
        let mut root = None;
        let mut disk = None;
        if self.config.rootfs == Rootfs::Blk {
            disk =
                Some(Image::make(request, spec, self.config.disk_mib)?.mount(&self.client, &name)?);
        } else {
            let path = bundle.path().join("root");
            let (entry, restrictions) = root::attach(&self.files, &path, &request.rootfs, spec)?;
            let export = root.insert(Export::new(&self.client, entry, restrictions)?);
            if !spec.is_root_read_only() {
                writable_mounts.extend(export.writable_mounts("/"));
            }
        }

        let (mut functions, mut nodes, mut volumes) = (Vec::new(), Vec::new(), Vec::new());
        for (group, address) in devices::granted(spec)? {
            let plug = self
                .functions
                .get(address.clone(), || AttachedDevice::function(&self.client, &address));
            nodes.extend(functions.push_mut(plug.context("linux.devices")?).nodes(group)?);
        }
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
        // Without them, iptables-legacy fails in the container and says what it lacks.
        if spec.may_administer_network()
            && let Err(error) = self.order(&PodRequest::LoadLegacyIptables)
        {
            log::debug!("the guest has no iptables-legacy: {error:#}");
        }
        if !sysctls.is_empty() {
            self.order(&PodRequest::SetSysctls(sysctls))?;
        }
        Ok(ContainerResources {
            _config: self.files.write(&bundle.path().join("config.json"), &json.to_string())?,
            name,
            writable_mounts,
            _disk: disk,
            _root: root,
            _volumes: volumes,
            _functions: functions,
            _bundle: bundle,
        })
    }

    /// Returns the guest's ID of the process, and its monitor's input, output and reports.
    pub fn launch(&self, launch: Launch) -> Result<(i32, [UnixStream; 3])> {
        self.client.launch(launch).inspect(|(pid, _)| _ = self.sandbox_pid.set(*pid))
    }

    pub fn order(&self, order: &PodRequest) -> Result<guest::Files> {
        self.client.order(order)
    }

    pub fn kill_handle(&self) -> KillHandle {
        self.client.vm.kill_handle.clone()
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
            let restrictions = export::restrictions_of(&bind)?;
            let entry = self.files.attach(&path, Tree::copy(&Bind { is_read_only, ..bind })?)?;
            Export::new(&self.client, entry, restrictions)
        })
    }

    /// None is used twice, since the guest may remember what was there.
    fn next_name(&self) -> String {
        self.numbers.fetch_add(1, Ordering::Relaxed).to_string()
    }
}

impl<K: Hash + Eq, T> Shared<K, T> {
    fn has(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|thing| thing.strong_count() > 0)
    }

    fn get(&self, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut things = lock(&self.0);
        things.retain(|_, thing| thing.strong_count() > 0);
        let known = things.get(&key).and_then(Weak::upgrade);
        let thing = known.map_or_else(|| make().map(Arc::new), Ok)?;
        things.insert(key, Arc::downgrade(&thing));
        Ok(thing)
    }
}
