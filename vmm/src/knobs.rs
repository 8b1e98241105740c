//! What Firecracker's API reaches in a running VM.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use turnstile_devices::rate_limit::{Limiter, Limits};
use turnstile_devices::virtio::block::BlockHandle;
use turnstile_sys::Event;

use crate::{Error, Rate, Vm};

/// By the devices' IDs.
pub(crate) struct Knobs {
    pub(crate) limiters: BTreeMap<String, Arc<Limiter>>,
    pub(crate) trays: BTreeMap<String, BlockHandle>,
    pub(crate) boot_timer: Arc<Event>,
}

#[doc(hidden)]
impl Vm {
    /// `id` is such as `disk0`, `net0-rx`, `pmem0`, `rng` or `serial`.
    pub fn set_limits(
        &self,
        id: &str,
        bytes: Option<Rate>,
        operations: Option<Rate>,
    ) -> Result<(), Error> {
        find(&self.knobs.limiters, id).map(|limiter| limiter.set(Limits { bytes, operations }))
    }

    /// The guest should not have it mounted, unless it is the same file and has only grown.
    pub fn change_image(&self, id: &str, path: &Path) -> Result<(), Error> {
        find(&self.knobs.trays, id)?
            .insert(path)
            .map_err(|error| Error::file("--disk", path, error))
    }

    /// Readable once the guest has said that it has booted, in Firecracker's way.
    pub fn boot_timer(&self) -> BorrowedFd<'_> {
        self.knobs.boot_timer.fd()
    }
}

fn find<'a, T>(knobs: &'a BTreeMap<String, T>, id: &str) -> Result<&'a T, Error> {
    knobs.get(id).ok_or_else(|| Error::setting("ID", format!("the VM has no device {id}")))
}
