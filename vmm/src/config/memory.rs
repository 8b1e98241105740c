//! The configuration of memory that a running guest plugs and unplugs, through virtio-mem.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::mem::{self, Mem, MemOptions, MemorySlots};
use turnstile_sys::sandbox::DevicePolicy;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::error::Error;
use crate::kvm::KvmVm;
use crate::{MIB, arch};

/// Linux adds memory in blocks of up to this size, each at a multiple of its size.
const ALIGNMENT: u64 = 2 << 30;

const MIN_BLOCK_MIB: u64 = 2;
const MIN_SLOT_MIB: u64 = 128;

/// KVM has 32,764 memory slots, and other things need a few.
const MAX_SLOTS: u64 = 32_000;

/// A virtio-mem device.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluggableMemory {
    pub total_mib: u64,
    /// The unit in which the guest plugs.
    pub block_mib: u64,
    /// The unit in which KVM lets the guest reach the memory.
    pub slot_mib: u64,
}

impl PluggableMemory {
    /// The ID of a VM's one such device.
    pub const ID: &str = "memory";

    /// Fails with what is wrong with the sizes, which go by their keys in Firecracker's API.
    pub fn check_sizes(&self) -> Result<(), String> {
        let Self { total_mib, block_mib, slot_mib } = *self;
        let max_mib = arch::MAX_MEMORY / MIB;
        Err(if block_mib < MIN_BLOCK_MIB || !block_mib.is_power_of_two() {
            format!("block_size_mib must be a power of two, from {MIN_BLOCK_MIB}")
        } else if slot_mib < MIN_SLOT_MIB || !slot_mib.is_multiple_of(block_mib) {
            format!("slot_size_mib must be a multiple of block_size_mib, from {MIN_SLOT_MIB}")
        } else if total_mib == 0 || !total_mib.is_multiple_of(slot_mib) {
            "total_size_mib must be a multiple of slot_size_mib, and not 0".into()
        } else if total_mib > max_mib {
            format!("total_size_mib is over the limit of {max_mib}")
        } else if total_mib / slot_mib > MAX_SLOTS {
            format!("total_size_mib takes over {MAX_SLOTS} slots; raise slot_size_mib")
        } else {
            return Ok(());
        })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.total_mib.saturating_mul(MIB)
    }

    /// Where the memory lies in a guest that boots with `boot_bytes`. The sizes must be good.
    pub(crate) fn range_above(&self, boot_bytes: u64) -> Range<u64> {
        let alignment = ALIGNMENT.max(self.block_mib * MIB);
        let mut start = arch::above_ram(boot_bytes).next_multiple_of(alignment);
        if let Some(past) = arch::past_reserved(&(start..start + self.bytes())) {
            start = past.next_multiple_of(alignment);
        }
        start..start + self.bytes()
    }
}

impl DeviceConfig for PluggableMemory {
    fn id(&self, _index: usize) -> String {
        Self::ID.into()
    }

    fn setting(&self) -> &'static str {
        "memory-hotplug"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_mem"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &mem::POLICY
    }

    fn check(&self, setting: &'static str, _taken: &mut BTreeSet<String>) -> Result<(), Error> {
        self.check_sizes().map_err(|problem| Error::setting(setting, problem))
    }

    fn open(&self, _context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let Self { block_mib, slot_mib, .. } = *self;
        let device = OpenDevice::new(move |vm| {
            let region = vm.ram.iter().last().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let options = MemOptions {
                name: vm.id,
                range: region.start_addr().0..region.last_addr().0 + 1,
                block_bytes: block_mib * MIB,
                slot_bytes: slot_mib * MIB,
            };
            let slots = Arc::clone(vm.kvm_vm);
            Ok(BuiltDevice::new(Mem::new(options, slots, vm.threads.clone())?))
        });
        Ok(OpenDevice { discards_ram: true, ..device })
    }
}

impl MemorySlots for KvmVm {
    fn set_present(&self, range: Range<u64>, is_present: bool) -> io::Result<()> {
        if is_present { self.add_ram(range) } else { self.remove_slot(range.start) }
    }
}
