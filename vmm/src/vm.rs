//! The embedder's handle on a VM.

use std::fmt;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use turnstile_devices::virtio::vsock::Linger;
use turnstile_sys::socket::SocketFile;
use turnstile_sys::{self as sys, Event};

use crate::agent::Agent;
use crate::end::EndLatch;
use crate::hot_plug::Bay;
use crate::knobs::Knobs;
use crate::meter::Meter;
use crate::vcpu::Vcpus;
use crate::{Command, Disk, End, Error, Output, PciDevice, Process, Stats, VmBuilder, console};

/// A VM that has started. Dropping it stops the guest at once, and waits for its I/O.
///
/// Its descriptor turns readable when it has ended, for use with `poll` or an async runtime.
pub struct Vm {
    pub(crate) ending: Arc<EndLatch>,
    pub(crate) ended: Arc<EndLatch>,
    pub(crate) power_button: Event,
    pub(crate) vcpus: Arc<Vcpus>,
    pub(crate) agent: Option<Agent>,
    pub(crate) bay: Arc<Mutex<Option<Bay>>>,
    pub(crate) console_tail: Arc<console::Tail>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) knobs: Knobs,
    /// The VM's own threads may not be allowed to remove it.
    pub(crate) vsock_file: Mutex<Option<SocketFile>>,
    pub(crate) vsock_linger: Option<Arc<Linger>>,
    pub(crate) control: Option<JoinHandle<()>>,
}

impl Vm {
    /// A configuration with the defaults.
    pub fn builder() -> VmBuilder {
        VmBuilder::new()
    }

    /// Runs a command to the end of its output, with no input, and collects up to
    /// [`Output::LIMIT`] bytes. See [`spawn`](Self::spawn).
    pub fn run(&self, command: &Command) -> Result<Output, Error> {
        Output::collect(self.spawn(command)?)
    }

    /// Starts a command, in a VM that has the [agent](VmBuilder::agent). Many can run at once.
    ///
    /// It waits for a guest that is booting or paused. If the guest may never answer, call
    /// [`stop`](Self::stop) from another thread, which ends every wait.
    pub fn spawn(&self, command: &Command) -> Result<Process, Error> {
        let missing = || Error::setting("COMMAND", "the VM was built without `agent(true)`");
        self.agent.as_ref().ok_or_else(missing)?.spawn(command)
    }

    /// Adds a disk to a guest that has the [agent](VmBuilder::agent) and a PCI bus, and returns once
    /// the guest can use it. The result is its ID, as in [`stats`](Self::stats). A
    /// sandboxed VM also needs [`hot_plug`](VmBuilder::hot_plug).
    ///
    /// Adding and removing wait for the guest as [`spawn`](Self::spawn) does.
    pub fn add_disk(&self, disk: &Disk) -> Result<String, Error> {
        self.in_bay(|bay, agent| bay.add_disk(disk, None, agent))
    }

    /// Likewise with its image open already, for a caller that may open no file.
    #[doc(hidden)]
    pub fn add_open_disk(&self, disk: &Disk, image: File) -> Result<String, Error> {
        self.in_bay(|bay, agent| bay.add_disk(disk, Some(image), agent))
    }

    /// Likewise passes a device through, which pins all of the guest's memory. It must do without
    /// INTx, and its BARs must fit in what is left of 512 MiB.
    pub fn add_device(&self, device: &PciDevice) -> Result<String, Error> {
        self.in_bay(|bay, agent| bay.add_device(device, agent))
    }

    /// The guest's block devices, such as `/dev/vdb`, that belong to the device with this ID.
    pub fn disks_of(&self, id: &str) -> Result<Vec<PathBuf>, Error> {
        self.in_bay(|bay, agent| bay.disks_of(id, agent))
    }

    /// Takes away what was added, with its counters. An image is then unlocked, and a device reset
    /// and closed. The guest refuses while one of its disks is mounted. The ID may be used again.
    pub fn remove(&self, id: &str) -> Result<(), Error> {
        self.in_bay(|bay, agent| bay.remove(id, agent))
    }

    fn in_bay<T>(
        &self,
        work: impl FnOnce(&mut Bay, &Agent) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut bay = sys::lock(&self.bay);
        self.ending.check()?;
        let missing = || {
            Error::setting(
                "--transport",
                "hot-plug needs PCI and `agent(true)`, and in a sandbox `hot_plug(true)`",
            )
        };
        let (bay, agent) = bay.as_mut().zip(self.agent.as_ref()).ok_or_else(missing)?;
        work(bay, agent)
    }

    /// Returns once the guest has stopped running. I/O that it had begun still completes, and its
    /// clock goes on.
    pub fn pause(&self) -> Result<(), Error> {
        self.vcpus.pause();
        self.ending.check()
    }

    /// Lets a paused guest run again.
    pub fn resume(&self) -> Result<(), Error> {
        self.vcpus.resume();
        self.ending.check()
    }

    /// Asks the guest to shut down. The agent then ends all processes and leaves the disks clean.
    /// Another guest may ignore it, or not be listening yet.
    pub fn press_power_button(&self) {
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
        // The latches have the news of a panic.
        let _ = self.control.take().map(JoinHandle::join);
    }
}
