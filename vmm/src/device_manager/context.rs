//! The parts of a VM that its devices are attached to.

use std::sync::Arc;

use turnstile_devices::GuestRam;
use turnstile_sys::threads::Threads;

use crate::end::EndLatch;
use crate::kvm::KvmVm;
use crate::memory::HugePages;
use crate::meter::{Meter, Timeline};

#[derive(Clone)]
pub(crate) struct VmContext {
    pub(crate) kvm_vm: Arc<KvmVm>,
    pub(crate) ram: GuestRam,
    pub(crate) huge_pages: HugePages,
    /// Whether the RAM is in files that a foreign server may be given.
    pub(crate) is_sealed: bool,
    pub(crate) cpus: u8,
    pub(crate) is_linux: bool,
    pub(crate) boots_plainly: bool,
    pub(crate) threads: Threads,
    pub(crate) meter: Arc<Meter>,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) ending: Arc<EndLatch>,
}
