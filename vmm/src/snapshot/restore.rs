//! The settings in which a clone may differ from the VM that was saved.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::Snapshot;
use super::page_server::PageServer;
use crate::config::{Net, Sandbox, VmBuilder, VmConfig, Vsock};
use crate::error::Error;
use crate::meter::{Counting, Timeline};

/// A VM that is to be restored from a snapshot. [`Vm::restore`](crate::Vm::restore) and
/// [`Vm::fork`](crate::Vm::fork) make one.
///
/// The snapshot fixes the processors, the memory and the devices. It never changes: what the guest
/// writes to its memory and its disks is its own, and ends with it.
#[derive(Debug)]
#[must_use]
pub struct Restore {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) builder: VmBuilder,
    /// How many interfaces the caller has given.
    pub(super) nets: usize,
    pub(crate) working_set_dir: Option<PathBuf>,
    /// `None` if the start counts from [`Self::prepare`].
    pub(crate) timeline: Option<Timeline>,
    pub(crate) page_server: Option<PageServer>,
    pub(crate) advances_clock: bool,
}

impl Restore {
    pub(crate) fn open(dir: &Path) -> Result<Self, Error> {
        let timeline = Timeline::start();
        let working_sets = turnstile_initramfs::cache_dir().map(|cache| cache.join("working-sets"));
        let restore = Self::new(Arc::new(Snapshot::open(dir)?), working_sets);
        timeline.mark("snapshot");
        Ok(Self { timeline: Some(timeline), ..restore })
    }

    pub(super) fn new(snapshot: Arc<Snapshot>, working_set_dir: Option<PathBuf>) -> Self {
        let mut config = VmConfig {
            counting: Counting::default(),
            sandbox: Sandbox::default(),
            ..snapshot.state.config.clone()
        };
        for net in &mut config.virtio.nets {
            net.unpublish();
        }
        Self {
            snapshot,
            builder: config.into(),
            nets: 0,
            working_set_dir,
            timeline: None,
            page_server: None,
            advances_clock: false,
        }
    }

    /// Replaces the next of the guest's network interfaces, from the first on. Each clone that runs
    /// at the same time needs a tap of its own. A [user network](Net::user) that is not replaced keeps
    /// its rules, and publishes no port.
    pub fn net(mut self, net: Net) -> Self {
        match self.builder.config.virtio.nets.get_mut(self.nets) {
            Some(saved) => *saved = net,
            None => self.builder.config.virtio.nets.push(net),
        }
        self.nets += 1;
        self
    }

    /// Replaces the socket of the guest's vsock device. The guest keeps its address, unless `vsock`
    /// has one other than the default.
    pub fn vsock(self, mut vsock: Vsock) -> Self {
        if let Some(saved) = &self.builder.config.virtio.vsock {
            vsock = vsock.in_place_of(saved);
        }
        Self { builder: self.builder.vsock(vsock), ..self }
    }

    /// As [`VmBuilder::sandbox`], whatever the saved VM had.
    pub fn sandbox(self, sandbox: Sandbox) -> Self {
        Self { builder: self.builder.sandbox(sandbox), ..self }
    }

    /// As [`VmBuilder::counting`], whatever the saved VM had.
    pub fn counting(self, counting: Counting) -> Self {
        Self { builder: self.builder.counting(counting), ..self }
    }

    /// Copies all of the memory before the guest runs, so that it never faults on it, and shares none.
    pub fn prefault(self, prefault: bool) -> Self {
        Self { builder: self.builder.prefault(prefault), ..self }
    }

    /// As [`VmBuilder::console_input`].
    pub fn console_input(self, input: impl Into<OwnedFd>) -> Self {
        Self { builder: self.builder.console_input(input), ..self }
    }

    /// As [`VmBuilder::console_output`].
    pub fn console_output(self, output: impl Into<OwnedFd>) -> Self {
        Self { builder: self.builder.console_output(output), ..self }
    }

    /// Where the first restore of a snapshot notes the pages that it touches, and later ones find
    /// them. The default is `working-sets` in Turnstile's cache. `None` does neither.
    pub fn working_set_dir(self, working_set_dir: Option<PathBuf>) -> Self {
        Self { working_set_dir, ..self }
    }

    /// The saved configuration, with all that has been set since.
    #[doc(hidden)]
    pub fn config(&self) -> &VmConfig {
        &self.builder.config
    }

    /// The configuration, for a caller that has moved what it names.
    #[doc(hidden)]
    pub fn config_mut(&mut self) -> &mut VmConfig {
        &mut self.builder.config
    }

    /// Refuses a device that the guest has never seen.
    pub(crate) fn check_devices(&self) -> Result<(), Error> {
        let saved = &self.snapshot.state.config.virtio;
        let given = &self.builder.config.virtio;
        if self.nets > saved.nets.len() {
            let problem = format!("the snapshot's guest has only {} interfaces", saved.nets.len());
            return Err(Error::setting("--net", problem));
        }
        if saved
            .nets
            .iter()
            .zip(&given.nets)
            .take(self.nets)
            .any(|(saved, given)| saved.is_user() != given.is_user())
        {
            let problem = "a tap can replace only a tap, and `user` only `user`";
            return Err(Error::setting("--net", problem));
        }
        if given.vsock.is_some() && saved.vsock.is_none() {
            return Err(Error::setting("--vsock", "the snapshot's guest has no such device"));
        }
        Ok(())
    }
}
