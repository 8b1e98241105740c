//! One VM, and all that the host sets up for it. A container outside Kubernetes is a pod of one.

mod cgroup;
mod client;
mod devices;
mod directory;
mod disk;
mod export;
mod label;
mod member;
mod memory_volume;
mod network;
mod port_forward;
mod programs;
mod projection;
mod root;
mod size;
mod template;
mod volumes;
mod weak_map;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use containerd_shim::api::CreateTaskRequest;
use turnstile_pod_network::Joined;
use turnstile_sys::lock;
use turnstile_vmm::{Dax, Net, PciDevice, Sandbox, Share, Vm, VmBuilder};

pub use cgroup::Cgroup;
pub use client::GuestClient;
use devices::AttachedDevice;
use directory::{Entry, PodDirectory};
use disk::Disk;
use export::Export;
use label::Label;
pub use label::remove_stale;
use member::{GuestPids, Member};
use network::Network;
use size::Sizer;
use template::Template;
use volumes::{Volume, Volumes};
use weak_map::WeakMap;

use crate::config::{Config, Rootfs};
use crate::guest::protocol::{PodRequest, WritableMount};
use crate::spec::{Bind, BlockDevice, CRI_APPARMOR_PROFILE, Node, Place, Spec};
use crate::vm::VmProcess;
use crate::{guest, selinux};

/// Dropping the pod, after its containers' resources, stops the VM, and then undoes the rest.
pub struct Pod {
    _label: Option<Label>,
    pub client: Arc<GuestClient>,
    pub network: Network,
    pub sizer: Arc<Sizer>,
    config: Config,
    directory: Arc<PodDirectory>,
    volumes: Volumes,
    /// The PCI functions, by address.
    functions: WeakMap<String, AttachedDevice>,
    block_devices: WeakMap<BlockDevice, AttachedDevice>,
    member_count: AtomicU64,
    guest_pids: GuestPids,
    /// Whether the VM's process has an AppArmor profile, and an SELinux label.
    has_profile: bool,
    has_label: bool,
    /// The highest of its containers' scores.
    oom_score_adj: AtomicI64,
    _programs: Vec<Entry>,
    _cgroup: Option<Cgroup>,
}

/// A container's files and devices, which go when this is dropped.
pub struct ContainerResources {
    pub writable_mounts: Vec<WritableMount>,
    _config: Entry,
    _disk: Option<Disk>,
    _root: Option<Export>,
    _volumes: Vec<Volume>,
    _devices: Vec<Arc<AttachedDevice>>,
    _bundle: Entry,
    pub member: Member,
}

impl Pod {
    /// Starts a VM that suits its first container. `prepare_network` gets the ID of the VM's process
    /// before the boot, so that the interfaces which it gives that process are there from the start.
    pub fn start(
        request: &CreateTaskRequest,
        spec: &Spec,
        prepare_network: impl FnOnce(u32) -> Result<()>,
    ) -> Result<Self> {
        let host_config = Config::load()?;
        let config = host_config.clone().for_pod(spec.limits(), &spec.annotations())?;
        let directory =
            PodDirectory::new(spec.mount_label()).context("cannot make the pod's directory")?;

        // The cgroup is declared before the VM, so that a failure drops it after the VM.
        let cgroup = match spec.cgroup() {
            Some(path) => Some(Cgroup::named(path)?),
            None => None,
        };
        let vm = directory.inside(|| {
            if let Some(label) = spec.selinux_label() {
                let what = format_args!("apply the SELinux label {label}");
                turnstile_sys::Context::context(selinux::label_children(label), what)?;
            }
            VmProcess::spawn(spec.network_namespace())
        });
        let vm = vm.context("cannot start the VM's process")?;
        if let Some(cgroup) = &cgroup {
            cgroup.add_process(vm.pid())?;
        }
        prepare_network(vm.pid())?;
        let joined = network::join(vm.pid(), spec)?;

        let is_sandbox = spec.sandbox_id().is_some();
        let mut functions: BTreeSet<_> =
            devices::granted(spec)?.into_iter().map(|(_, address)| address).collect();
        functions.extend(joined.virtual_functions().iter().cloned());
        let may_get_functions =
            !functions.is_empty() || (is_sandbox && devices::host_has_functions());
        let sizer = Sizer::new(&host_config, &config, spec, may_get_functions);
        let builder = configure_vm(&config, directory.view(), &joined, functions);
        let builder = sizer.configure(builder, &config.cmdline)?;
        let name = spec.pod_name().unwrap_or(&request.id);
        let profile = apparmor_profile(spec);
        let mut restored = None;
        // A device pins all of the memory, of which none would stay shared.
        if !may_get_functions && Template::suits(&config) {
            match Template::provide(&config, builder.config(), joined.taps(), &directory) {
                Ok(template) => {
                    restored = template.restore(&vm, name, profile, builder.config())?
                }
                Err(error) => log::warn!("the VM boots without a template: {error:#}"),
            }
        }
        let (booted, mut programs) = match restored {
            Some(booted) => (booted, Vec::new()),
            None => {
                let programs = programs::install(&directory, &config.runtime)?;
                let booted = vm.boot(name, profile, builder.config(), None)?;
                (booted.context("the VM has not booted")?, programs)
            }
        };
        if let Some(modules) = &booted.modules {
            programs.extend(programs::install_modules(&directory, modules)?);
        }
        let label = match (&booted.id, spec.pod_namespace()) {
            (Some(id), Some(namespace)) => Some(Label::write(id, namespace, name)?),
            _ => None,
        };
        let client = Arc::new(GuestClient::new(vm)?);
        let network = Network::start(joined, &client, is_sandbox)?;
        Ok(Self {
            _label: label,
            client,
            network,
            sizer: Arc::new(sizer),
            config,
            directory,
            volumes: Volumes::default(),
            functions: WeakMap::default(),
            block_devices: WeakMap::default(),
            member_count: AtomicU64::new(0),
            guest_pids: GuestPids::default(),
            has_profile: profile.is_some(),
            has_label: spec.selinux_label().is_some(),
            oom_score_adj: AtomicI64::new(i64::MIN),
            _programs: programs,
            _cgroup: cgroup,
        })
    }

    /// The ID of the VM's process, which stands for every process in the guest.
    pub fn pid(&self) -> u32 {
        self.client.vm.pid()
    }

    /// Refuses a later container that would not get the network or the policy that it expects.
    pub fn check_member(&self, spec: &Spec) -> Result<()> {
        let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
        if let Some(path) = spec.network_namespace() {
            let sandbox = identity(format!("/proc/{}/ns/net", self.pid()).as_ref())?;
            ensure!(
                identity(path).ok() == Some(sandbox),
                "linux.namespaces: the network namespace {} is not its sandbox's",
                path.display()
            );
        }
        if let Some(profile) = spec.apparmor_profile().filter(|_| !self.has_profile) {
            log::warn!("the VM runs without {profile}, which the host loaded after its start");
        }
        if let Some(label) = spec.selinux_label().filter(|_| !self.has_label) {
            log::warn!("the VM runs without the label {label}, since its sandbox had none");
        }
        self.network.refresh()
    }

    /// Gives the guest a container's root, mounts, devices and configuration.
    pub fn add_container(
        &self,
        request: &CreateTaskRequest,
        spec: &Spec,
    ) -> Result<ContainerResources> {
        let index = self.member_count.fetch_add(1, Ordering::Relaxed);
        let member = Member::new(index, &self.client, &self.sizer, &self.guest_pids)?;
        let name = &member.name;
        let bundle = self.directory.make(&guest::bundle(name), |_| Ok(()))?;
        let mut writable_mounts = Vec::new();
        let mut root = None;
        let mut disk = None;
        if self.config.rootfs == Rootfs::Blk {
            disk = Some(Disk::create(&self.client, name, request, spec, self.config.disk_mib)?);
        } else {
            let path = bundle.path().join("root");
            let (entry, restrictions) =
                root::attach(&self.directory, &path, &request.rootfs, spec)?;
            let export = root.insert(Export::new(&self.client, entry, restrictions)?);
            if !spec.is_root_read_only() {
                writable_mounts.extend(export.writable_mounts("/"));
            }
        }

        let (devices, nodes) = self.attach_devices(spec).context("linux.devices")?;
        let mut volumes = Vec::new();
        let place = Place {
            root: root.as_ref().map_or_else(|| guest::disk_root(name), |it| it.path().into()),
            cgroup: format!("/{name}"),
            guest_pids: lock(&self.guest_pids).clone(),
            nodes,
        };
        let (json, sysctls) = spec.for_guest(&place, |destination, bind| {
            let Bind { is_read_only, is_read_only_below, .. } = bind;
            let volume =
                volumes.push_mut(self.volumes.open(bind, &self.client, &self.directory)?);
            if let (false, Volume::Shared(export)) = (is_read_only_below, &volume) {
                let mut mounts = export.writable_mounts(destination);
                mounts.retain(|mount| !is_read_only || mount.destination != destination);
                writable_mounts.append(&mut mounts);
            }
            Ok(volume.source())
        })?;
        if spec.may_administer_network() {
            // If this fails, iptables-legacy fails in the container and says what it lacks.
            let _ = self.client.request(&PodRequest::LoadLegacyIptables);
        }
        if !sysctls.is_empty() {
            self.client.request(&PodRequest::SetSysctls(sysctls))?;
        }
        // A sandbox does nothing, and its limits and its score are not the pod's.
        if spec.sandbox_id() != Some(&request.id) {
            self.make_room(name, spec)?;
        }
        Ok(ContainerResources {
            _config: self.directory.write(&bundle.path().join("config.json"), &json.to_string())?,
            writable_mounts,
            _disk: disk,
            _root: root,
            _volumes: volumes,
            _devices: devices,
            _bundle: bundle,
            member,
        })
    }

    /// Sizes the VM for a new container, and has the host's OOM killer treat the VM as it would that.
    fn make_room(&self, container: &str, spec: &Spec) -> Result<()> {
        if let Err(error) = self.sizer.set(&self.client, container, spec.demand()) {
            log::warn!("a container starts with less than it has asked for: {error:#}");
        }
        let score = spec.process_defaults().oom_score_adj;
        let score = self.oom_score_adj.fetch_max(score, Ordering::Relaxed).max(score);
        fs::write(format!("/proc/{}/oom_score_adj", self.pid()), score.to_string())
            .context("process.oomScoreAdj")
    }

    fn attach_devices(&self, spec: &Spec) -> Result<(Vec<Arc<AttachedDevice>>, Vec<Node>)> {
        let mut attached = Vec::new();
        let mut nodes = Vec::new();
        for (path, address) in devices::granted(spec)? {
            let attach = || AttachedDevice::function(&self.client, &address);
            let function = attached.push_mut(self.functions.get(address.clone(), attach)?);
            nodes.extend(function.nodes(&path)?);
        }
        for (path, device) in spec.block_devices() {
            let attach = || AttachedDevice::block(&self.client, device).context(path.to_owned());
            let disk = attached.push_mut(self.block_devices.get(device, attach)?);
            let whole = disk.nodes(path)?.into_iter().min_by_key(|node| node.path.len());
            nodes.push(Node { path: path.into(), ..whole.context("the guest has lost a disk")? });
        }
        Ok((attached, nodes))
    }
}

/// The profile for the VM's process. A sandbox has none, so it gets the one that its containers will
/// ask for, if the host has loaded that.
fn apparmor_profile(spec: &Spec) -> Option<&str> {
    if spec.sandbox_id().is_none() {
        return spec.apparmor_profile();
    }
    let loaded = fs::read_to_string("/sys/kernel/security/apparmor/profiles").ok()?;
    loaded.contains(&format!("{CRI_APPARMOR_PROFILE} (")).then_some(CRI_APPARMOR_PROFILE)
}

/// The VM of a pod whose directory is `root`, but for its size.
fn configure_vm(
    config: &Config,
    root: &Path,
    network: &Joined,
    functions: BTreeSet<String>,
) -> VmBuilder {
    let dax = if config.rootfs == Rootfs::FsDax { Dax::Eager } else { Dax::Off };
    // A snapshot is the container's own, while a volume is shared with the host.
    let root = Share::directory("pod", root).follow_mounts(true).privileged_at("containers/*/root");
    let mut vm = Vm::builder().root_share(root.dax(dax)).agent(true);
    vm = vm.sandbox(Sandbox::On).hot_plug(true).counting(config.counters);
    // The modules are in the pod's directory.
    vm = vm.kernel_modules(false);
    if let Some(kernel) = &config.kernel {
        vm = vm.kernel(kernel);
    }
    if let Some(pool) = &config.pool {
        vm = vm.pool(pool);
    }
    for tap in network.taps() {
        vm = vm.net(Net::tap(&tap.name).mac(tap.mac));
    }
    for address in functions {
        vm = vm.device(PciDevice::new(address));
    }
    vm
}
