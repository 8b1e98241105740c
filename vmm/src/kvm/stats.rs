//! KVM's binary statistics descriptor (Documentation/virt/kvm/api.rst, KVM_GET_STATS_FD).

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use kvm_bindings::{KVM_STATS_TYPE_CUMULATIVE, KVM_STATS_TYPE_INSTANT, KVM_STATS_TYPE_MASK, KVMIO};
use vmm_sys_util::ioctl::ioctl;
use vmm_sys_util::ioctl_io_nr;

ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

const HEADER_LEN: usize = 24;
const DESCRIPTOR_LEN: usize = 16;

/// The statistics of a VM or of a vCPU. Reading them never disturbs the guest.
pub(crate) struct StatsFile(File);

/// The single values among the statistics, by KVM's names.
#[derive(Default)]
pub(crate) struct StatsValues {
    /// The values that only grow.
    pub(crate) counters: BTreeMap<String, u64>,
    /// The values that rise and fall.
    pub(crate) gauges: BTreeMap<String, u64>,
}

impl StatsFile {
    /// Fails before Linux 5.14. For a vCPU it waits until that is out of `KVM_RUN`.
    pub(crate) fn open(owner: &impl AsRawFd) -> io::Result<Self> {
        // SAFETY: the request takes no argument.
        match unsafe { ioctl(owner, KVM_GET_STATS_FD()) } {
            // SAFETY: the descriptor is new, and nothing else owns it.
            fd @ 0.. => Ok(Self(unsafe { File::from_raw_fd(fd) })),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn read(&self) -> io::Result<StatsValues> {
        let mut bytes = Vec::new();
        let mut chunk = [0; 8192];
        while let len @ 1.. = self.0.read_at(&mut chunk, bytes.len() as u64)? {
            bytes.extend(&chunk[..len]);
        }
        parse(&bytes).ok_or_else(|| io::Error::other("KVM's statistics are malformed"))
    }
}

fn parse(bytes: &[u8]) -> Option<StatsValues> {
    let word = |bytes: &[u8], index: usize| {
        Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
    };
    let header = |index| word(bytes.get(..HEADER_LEN)?, index).map(|value| value as usize);
    let name_len = header(1)?;
    let count = header(2)?;
    let descriptors = bytes.get(header(4)?..)?;
    let data = bytes.get(header(5)?..)?;

    let mut values = StatsValues::default();
    for descriptor in descriptors.chunks_exact(DESCRIPTOR_LEN + name_len).take(count) {
        let map = match word(descriptor, 0)? & KVM_STATS_TYPE_MASK {
            KVM_STATS_TYPE_CUMULATIVE => &mut values.counters,
            KVM_STATS_TYPE_INSTANT => &mut values.gauges,
            _ => continue,
        };
        let name = CStr::from_bytes_until_nul(&descriptor[DESCRIPTOR_LEN..]).ok()?;
        let value = data.get(word(descriptor, 2)? as usize..)?.first_chunk()?;
        map.insert(name.to_string_lossy().into_owned(), u64::from_ne_bytes(*value));
    }
    Some(values)
}
