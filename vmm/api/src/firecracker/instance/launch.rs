//! Takes the settings of a VM that has not started, and starts or restores it. No guest runs yet, so
//! this process opens the files itself.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use turnstile_vmm::{Prepared, Restore, SavedMemory, Transport, VmBuilder};

use super::running::Running;
use super::{Environment, Instance, NOT_STARTED};
use crate::firecracker::action::without_bom;
use crate::firecracker::config::*;
use crate::firecracker::errors::advise;
use crate::firecracker::logger::open_sink;
use crate::firecracker::metrics;
use crate::firecracker::state_file::StateFile;

impl Instance {
    pub(super) fn set(&mut self, mut setting: Setting) -> Result<()> {
        if let Setting::Cpu(CpuConfig::File(path)) = &setting {
            let read = || anyhow::Ok(serde_json::from_slice(without_bom(&fs::read(path)?))?);
            let template = read().with_context(|| format!("cpu-config {}", path.display()))?;
            setting = Setting::Cpu(CpuConfig::Template(template));
        }
        let mut config = self.config.with(&setting)?;
        match setting {
            Setting::BootSource(boot) => {
                open("kernel_image_path", &boot.kernel_image_path, false)?;
                if let Some(path) = &boot.initrd_path {
                    open("initrd_path", path, false)?;
                }
            }
            Setting::Drive(Drive { path_on_host: Some(path), is_read_only, .. }) => {
                open("path_on_host", &path, is_read_only != Some(true))?;
            }
            Setting::Drive(Drive { socket: Some(path), .. }) => {
                let is_socket =
                    turnstile_sys::socket::is_socket(&path.canonicalize().unwrap_or_default());
                ensure!(is_socket, "socket {}: there is no such socket", path.display());
            }
            Setting::Pmem(pmem) => drop(open("path_on_host", &pmem.path_on_host, !pmem.read_only)?),
            Setting::Share(share) => drop(share.translate()?),
            Setting::Interface(interface) => self.claim_tap(&interface)?,
            Setting::Vsock(Vsock { uds_path, .. }) => {
                let dir = uds_path.parent().filter(|it| !it.as_os_str().is_empty());
                let name = uds_path.display();
                ensure!(
                    dir.is_none_or(Path::is_dir),
                    "uds_path {name}: there is no such directory"
                );
            }
            Setting::Logger(logger) => config.logger = Some(self.log.update(logger)?),
            Setting::Metrics(it) => self.metrics = Some(metrics::Sink::open(&it, &self.id)?),
            _ => {}
        }
        self.config = config;
        Ok(())
    }

    /// Checks that the tap can be had, or creates it so that the client can set it up.
    fn claim_tap(&mut self, interface: &Interface) -> Result<()> {
        let Interface { iface_id, host_dev_name, .. } = interface;
        let has_tap = |it: &&Interface| it.host_dev_name == *host_dev_name;
        // A name with `%d` in it is a pattern, from which Linux makes a new one each time.
        if let Some(owner) = self.config.network_interfaces.iter().find(has_tap)
            && !host_dev_name.contains("%d")
        {
            let owner = &owner.iface_id;
            ensure!(
                owner == iface_id,
                "host_dev_name {host_dev_name}: the interface {owner} has it"
            );
            return Ok(());
        }
        let name = CString::new(host_dev_name.as_str()).context("host_dev_name")?;
        // SAFETY: the call reads a C string.
        let exists = unsafe { libc::if_nametoindex(name.as_ptr()) } != 0;
        let tap = interface.translate()?.open_tap()?;
        // A tap that is there anyway is opened at the start, with as many queues as it offers.
        if exists {
            self.new_taps.remove(iface_id);
        } else {
            self.new_taps.insert(iface_id.clone(), tap);
        }
        Ok(())
    }

    pub(super) fn start(&mut self, environment: &mut impl Environment) -> Result<()> {
        let config = self.config.clone();
        let mut builder = self.builder(&config, environment)?;
        for (name, id) in config.device_names() {
            if let DeviceName::Interface(iface_id) = name
                && let Some(tap) = self.new_taps.get(&iface_id)
            {
                builder = builder.open_file(id, tap.try_clone()?);
            }
        }
        let transport = builder.config().transport;
        self.launch(builder.prepare()?, config, transport, environment)?.start();
        log::info!("the VM has started");
        Ok(())
    }

    pub(super) fn load(
        &mut self,
        load: &SnapshotLoad,
        environment: &mut impl Environment,
    ) -> Result<()> {
        ensure!(
            !self.config.describes_a_machine(),
            "a snapshot brings its own machine and devices, and this process has been given some"
        );
        let (backend, memory_path) = load.memory()?;
        let path = &load.snapshot_path;
        let state = StateFile::read(path);
        let state = state.with_context(|| format!("snapshot_path {}", path.display()))?;
        let config = state.config.restored(&self.config, load)?;
        let builder = self.builder(&config, environment)?;
        let memory = match backend {
            BackendType::File => SavedMemory::File(open("the memory file", memory_path, false)?),
            BackendType::Uffd => {
                let socket = UnixStream::connect(memory_path);
                let name = || format!("backend_path {}", memory_path.display());
                SavedMemory::Server(socket.with_context(name)?)
            }
        };
        let restore = Restore::of_parts(builder, path, &state.machine, memory)?;
        let transport = restore.config().transport;
        let prepared = restore.advance_clock(load.clock_realtime).prepare()?;
        let running = self.launch(prepared, config, transport, environment)?;
        if load.resume_vm {
            running.start();
        }
        log::info!("the VM has been restored");
        Ok(())
    }

    fn builder(&self, config: &Config, environment: &mut impl Environment) -> Result<VmBuilder> {
        let serial = match &config.serial {
            Some(Serial { serial_out_path: Some(path), .. }) => {
                Some(open_sink("serial_out_path", path)?.into())
            }
            _ => None,
        };
        let builder = environment.builder(serial)?.hot_plug(self.broker.is_some());
        config.translate(builder, &self.metadata)
    }

    /// Builds the VM, and leaves it paused.
    fn launch(
        &mut self,
        mut prepared: Prepared,
        config: Config,
        transport: Transport,
        environment: &mut impl Environment,
    ) -> Result<&mut Running> {
        for warning in prepared.warnings() {
            log::warn!("{}", advise(warning));
        }
        let policy = prepared.policy();
        let running = Running::new(Arc::new(prepared.start_paused()?), &config, transport)?;
        environment.started(&running.vm, policy)?;
        if let Some(broker) = &self.broker {
            // This fails only if the broker has gone, which the wait for its next request reports.
            let _ = broker.announce_start(&config);
        }
        self.config = config;
        self.new_taps.clear();
        self.running = Some(running);
        // Clients wait for this first line.
        self.flush_metrics_or_warn();
        self.running.as_mut().context(NOT_STARTED)
    }
}

fn open(key: &str, path: &Path, is_written: bool) -> Result<File> {
    // A FIFO would wait for its other end.
    let opened =
        File::options().read(true).write(is_written).custom_flags(libc::O_NONBLOCK).open(path);
    opened.with_context(|| format!("{key} {}", path.display()))
}
