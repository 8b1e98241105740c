//! The embedder's handle on a VM.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use turnstile_devices::i8042::I8042;
use turnstile_devices::virtio::balloon;
use turnstile_devices::virtio::vsock::{Linger, LocalListeners};
use turnstile_sys::socket::SocketFile;
use turnstile_sys::{self as sys, Event};

use crate::agent::{Agent, Command, Output, Process};
use crate::config::{Balloon, Disk, Net, PciDevice, VmBuilder};
use crate::console;
use crate::device_manager::DeviceManager;
use crate::end::{End, EndLatch};
use crate::error::{Context, Error};
use crate::meter::Meter;
use crate::pause::{PauseClient, RunState};
use crate::snapshot::{Restore, SnapshotOptions, Snapshotter};
use crate::stats::Stats;

/// A VM that has started. Dropping it stops the guest at once, and waits for its I/O.
///
/// The VM's descriptor turns readable when the VM has ended, for use with `poll` or an async runtime.
pub struct Vm {
    /// Declared when the VM is to end.
    pub(crate) ending: Arc<EndLatch>,
    /// Declared once all of the VM has stopped.
    pub(crate) ended: Arc<EndLatch>,
    pub(crate) devices: Arc<DeviceManager>,
    pub(crate) allows_hot_plug: bool,
    pub(crate) pause: PauseClient,
    pub(crate) snapshotter: Arc<Snapshotter>,
    pub(crate) agent: Option<Agent>,
    pub(crate) power_button: Event,
    pub(crate) keyboard: Option<Arc<I8042>>,
    pub(crate) boot_timer: Arc<Event>,
    pub(crate) console_tail: Arc<console::Tail>,
    pub(crate) meter: Arc<Meter>,
    /// The owner removes this file, because the VM's own threads may not be allowed to.
    pub(crate) vsock_file: Mutex<Option<SocketFile>>,
    pub(crate) vsock_linger: Option<Arc<Linger>>,
    pub(crate) vsock_listeners: Option<LocalListeners>,
    pub(crate) control: Option<JoinHandle<()>>,
}

impl Vm {
    /// A configuration with the defaults.
    pub fn builder() -> VmBuilder {
        VmBuilder::new()
    }

    /// Opens the snapshot in `dir`, and checks that it is whole. Any number of VMs can be restored from
    /// one snapshot at once.
    ///
    /// A snapshot names images and directories of the host's, as flags do, so restore only one that you trust.
    pub fn restore(dir: impl AsRef<Path>) -> Result<Restore, Error> {
        Restore::open(dir.as_ref())
    }

    /// Saves the guest, with its writable disks, in the folder `dir`. The guest is paused meanwhile.
    ///
    /// The folder appears whole or not at all, and replaces an earlier snapshot there. After an error
    /// the VM runs on. The caller's thread writes the files, so it must not be confined.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<(), Error> {
        self.snapshot_with(dir, SnapshotOptions::default())
    }

    /// As [`snapshot`](Self::snapshot), with options.
    pub fn snapshot_with(
        &self,
        dir: impl AsRef<Path>,
        options: SnapshotOptions,
    ) -> Result<(), Error> {
        self.snapshotter.save_to(&self.pause, dir.as_ref(), options)?;
        if options.stop {
            self.stop();
            self.wait();
        }
        Ok(())
    }

    /// Makes `count` clones of the guest as it is now, each ready to be [started](Restore::start).
    /// They share a snapshot that has no name, and that goes with the last of them.
    pub fn fork(&self, count: usize) -> Result<Vec<Restore>, Error> {
        self.snapshotter.fork(&self.pause, count)
    }

    /// The files that [`save`](Self::save) needs, for a caller that may create none.
    #[doc(hidden)]
    pub fn snapshot_file_names(&self) -> Result<Vec<String>, Error> {
        self.snapshotter.file_names()
    }

    /// Writes and syncs a snapshot's empty `files`, and returns those of earlier snapshots that it
    /// needs too. With `stop` the VM then stays paused, unless this fails.
    #[doc(hidden)]
    pub fn save(
        &self,
        files: BTreeMap<String, File>,
        options: SnapshotOptions,
    ) -> Result<Vec<(String, File)>, Error> {
        self.snapshotter.save(&self.pause, &files, options)
    }

    /// Runs a command to the end of its output, with no input, and collects up to
    /// [`Output::LIMIT`] bytes. See [`spawn`](Self::spawn).
    pub fn run(&self, command: &Command) -> Result<Output, Error> {
        Output::collect(self.spawn(command)?)
    }

    /// Starts a command, in a VM that has the [agent](VmBuilder::agent). Many can run at once.
    ///
    /// The call waits for a guest that is booting or paused. If the guest may never answer, call
    /// [`stop`](Self::stop) from another thread, which ends every wait.
    pub fn spawn(&self, command: &Command) -> Result<Process, Error> {
        let missing = || Error::setting("COMMAND", "the VM was built without `agent(true)`");
        self.agent.as_ref().ok_or_else(missing)?.spawn(command)
    }

    /// Waits as [`spawn`](Self::spawn) does until the agent has connected, if the guest has one.
    #[doc(hidden)]
    pub fn wait_for_agent(&self) -> Result<(), Error> {
        self.agent.as_ref().map_or(Ok(()), Agent::wait_until_connected)
    }

    /// Adds a disk to a guest that has the [agent](VmBuilder::agent) and a PCI bus, and returns once
    /// the guest can use it. The result is its ID, as in [`stats`](Self::stats). A
    /// sandboxed VM also needs [`hot_plug`](VmBuilder::hot_plug).
    ///
    /// Adding and removing wait for the guest as [`spawn`](Self::spawn) does.
    pub fn add_disk(&self, disk: &Disk) -> Result<String, Error> {
        let name = disk.path().display().to_string();
        self.devices.hot_add_virtio(disk, name, None, self.hot_plug_agent()?)
    }

    /// Adds a disk whose image is open already, for a caller that may open no file.
    #[doc(hidden)]
    pub fn add_open_disk(&self, disk: &Disk, image: File) -> Result<String, Error> {
        let name = disk.path().display().to_string();
        self.devices.hot_add_virtio(disk, name, Some(image), self.hot_plug_agent()?)
    }

    /// Adds a network interface whose tap is open already, as [`add_disk`](Self::add_disk) adds a disk.
    #[doc(hidden)]
    pub fn add_open_net(&self, net: &Net, tap: File) -> Result<String, Error> {
        self.devices.hot_add_virtio(net, "a tap".into(), Some(tap), self.hot_plug_agent()?)
    }

    /// Passes a device through as [`add_disk`](Self::add_disk) adds a disk, which pins all of the
    /// guest's memory. The device must do without INTx, and its BARs must fit in what is left of
    /// 512 MiB.
    pub fn add_device(&self, device: &PciDevice) -> Result<String, Error> {
        self.devices.hot_add_passthrough(device, self.hot_plug_agent()?)
    }

    /// The guest's block devices, such as `/dev/vdb`, that belong to the device with this ID.
    pub fn disks_of(&self, id: &str) -> Result<Vec<PathBuf>, Error> {
        self.devices.disks_of(id, self.hot_plug_agent()?)
    }

    /// Takes away what was added, with its counters. An image is then unlocked, and a device reset
    /// and closed. The guest refuses while one of its disks is mounted. The ID may be used again.
    pub fn remove(&self, id: &str) -> Result<(), Error> {
        self.devices.hot_remove(id, self.hot_plug_agent()?)
    }

    fn hot_plug_agent(&self) -> Result<&Agent, Error> {
        self.ending.check()?;
        match &self.agent {
            Some(agent) if self.allows_hot_plug => Ok(agent),
            _ => Err(Error::setting(
                "--transport",
                "hot-plug needs PCI and `agent(true)`, and in a sandbox `hot_plug(true)`",
            )),
        }
    }

    /// Asks the guest to put `bytes` of its memory in the [balloon](VmBuilder::balloon), rounded down
    /// to 4 KiB. The call does not wait: [`Stats::balloon`] shows how far the guest has come. A guest
    /// that runs out of memory takes pages back, and inflates again at the next change of the target.
    pub fn set_balloon_target(&self, bytes: u64) -> Result<(), Error> {
        self.ending.check()?;
        let Ok(handle) = self.devices.virtio_handle(Balloon::ID) else {
            return Err(Error::setting("--balloon", "the VM was built without `balloon(true)`"));
        };
        let memory_bytes = self.meter.memory_bytes();
        let pages = match u32::try_from(bytes / balloon::PAGE_BYTES) {
            Ok(pages) if bytes <= memory_bytes => pages,
            _ => {
                let problem = format!("{bytes} bytes are more than the guest's {memory_bytes}");
                return Err(Error::setting("--balloon", problem));
            }
        };
        let set = |device: &mut balloon::Balloon| device.set_target(pages);
        Ok(handle.update(set).context("resize the balloon")?)
    }

    /// Stops the guest and its devices, and waits for the I/O in flight. From then until
    /// [`resume`](Self::resume) no byte of the guest's memory changes, and what arrives for the guest
    /// waits on the host. The guest's clock goes on.
    ///
    /// The DMA of a [device that is passed through](VmBuilder::device) cannot be stopped, and a file
    /// that the guest maps by DAX or pmem still shows what the host writes to it.
    ///
    /// A share's server that takes over 10 minutes to finish its requests is cut off, which ends the VM.
    pub fn pause(&self) -> Result<(), Error> {
        self.pause.set(RunState::Paused)?;
        self.ending.check()
    }

    /// Lets a paused guest and its devices run again.
    pub fn resume(&self) -> Result<(), Error> {
        self.pause.set(RunState::Running)?;
        self.ending.check()
    }

    /// Asks the guest to shut down. The agent then ends all processes and leaves the disks clean.
    /// Another guest may ignore it, or not be listening yet.
    pub fn press_power_button(&self) {
        log::debug!("the guest is asked to shut down");
        match &self.agent {
            Some(agent) => agent.shut_down(),
            None => self.power_button.raise(),
        }
    }

    /// Stops the guest at once, as a power cut would. Writes that it saw completed are kept.
    pub fn stop(&self) {
        self.ending.declare(End::Stopped);
    }

    /// Waits until the VM has ended. Its I/O is then complete, and its images are unlocked.
    pub fn wait(&self) -> End {
        let end = self.ended.wait().clone();
        sys::lock(&self.vsock_file).take();
        end
    }

    /// After the end, waits up to `timeout` until the host's sockets have taken all that the guest
    /// sent by vsock. Returns how many bytes they have not.
    ///
    /// Delivery goes on in the background, also once this `Vm` is dropped. So only a process that
    /// is about to exit needs to call this.
    pub fn flush_vsock(&self, timeout: Duration) -> usize {
        self.vsock_linger.as_ref().map_or(0, |linger| linger.wait(timeout))
    }

    /// Has `connect` make the connections that the guest asks for by vsock, in place of the sockets
    /// beside the device's own. It runs on the device's confined thread.
    #[doc(hidden)]
    pub fn set_vsock_connector(
        &self,
        connect: impl Fn(u32) -> Option<UnixStream> + Send + Sync + 'static,
    ) {
        if let Some(listeners) = &self.vsock_listeners {
            listeners.set_connector(connect);
        }
    }

    /// Whether [`flush_vsock`](Self::flush_vsock) would wait for a reader.
    pub fn has_vsock_backlog(&self) -> bool {
        self.vsock_linger.as_ref().is_some_and(|linger| linger.is_busy())
    }

    /// How the VM ended, if it has.
    pub fn try_wait(&self) -> Option<End> {
        self.ended.get().cloned()
    }

    /// The counters as they stand, while the guest runs or afterwards. Reading them does not
    /// disturb the guest.
    pub fn stats(&self) -> Stats {
        self.meter.snapshot()
    }

    /// The last lines on the serial console, up to 4 KiB, made safe to print. They say why a boot
    /// has failed.
    pub fn console_tail(&self) -> String {
        self.console_tail.text()
    }
}

impl AsFd for Vm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ended.fd()
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Vm").field("end", &self.ended.get()).finish_non_exhaustive()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.stop();
        if let Some(thread) = self.control.take() {
            // A panic there has ended the VM with that reason.
            let _ = thread.join();
        }
    }
}
