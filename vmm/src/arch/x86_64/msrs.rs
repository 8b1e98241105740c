//! Reads and writes a vCPU's model-specific registers.
//!
//! KVM stops at the first register that it refuses, and says only how many it has done.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

const TSC: u32 = 0x10;

/// KVM takes fewer than 256 in one call.
const MAX_PER_CALL: usize = 255;

/// The registers that KVM keeps, but may not list.
const UNLISTED: [RangeInclusive<u32>; 7] = [
    // The variable MTRRs, the fixed ones, and their default type.
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
    // The one machine check bank.
    0x400..=0x403,
    // KVM's own, from kvm-clock's time to the control of migration.
    0x4b56_4d01..=0x4b56_4d08,
];

/// The registers that KVM lists, but that are not saved as they are.
const LEFT_OUT: [RangeInclusive<u32>; 4] = [
    // The TSC, which all vCPUs get together, and the older names of kvm-clock's two.
    TSC..=0x12,
    // VMX's and Hyper-V's, neither of which a guest is offered.
    0x480..=0x493,
    0x4000_0000..=0x4000_01ff,
    // Writing kvm-clock's wall clock has KVM store the time in a page that the guest may have reused.
    0x4b56_4d00..=0x4b56_4d00,
];

/// `modified` are the registers that a CPU template sets.
pub(super) fn for_snapshots(kvm: &Kvm, modified: &[u32]) -> io::Result<Vec<u32>> {
    let mut indices: BTreeSet<_> = kvm.get_msr_index_list()?.as_slice().iter().copied().collect();
    indices.extend(UNLISTED.into_iter().flatten());
    indices.extend(modified);
    indices.retain(|index| !LEFT_OUT.iter().any(|range| range.contains(index)));
    Ok(indices.into_iter().collect())
}

/// Leaves out the registers that this vCPU does not have.
pub(super) fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> io::Result<BTreeMap<u32, u64>> {
    let mut values = BTreeMap::new();
    while !indices.is_empty() {
        let mut batch = to_batch(indices.iter().map(|index| (*index, 0)))?;
        let done = vcpu.get_msrs(&mut batch)?;
        values.extend(batch.as_slice().iter().take(done).map(|entry| (entry.index, entry.data)));
        let refused = usize::from(done < batch.as_slice().len());
        indices = &indices[done + refused..];
    }
    Ok(values)
}

/// A register that KVM refuses is an error, unless it has the value already, or does not exist here
/// and was 0.
pub(super) fn write(vcpu: &VcpuFd, values: &BTreeMap<u32, u64>) -> io::Result<()> {
    let values: Vec<_> = values.iter().map(|(index, value)| (*index, *value)).collect();
    let mut rest = &values[..];
    while !rest.is_empty() {
        let batch = to_batch(rest.iter().copied())?;
        let done = vcpu.set_msrs(&batch)?;
        rest = &rest[done..];
        if done < batch.as_slice().len() {
            let (index, value) = rest[0];
            if read(vcpu, &[index])?.get(&index).copied().unwrap_or(0) != value {
                let problem = format!("this host's KVM refuses {value:#x} for the MSR {index:#x}");
                return Err(io::Error::other(problem));
            }
            rest = &rest[1..];
        }
    }
    Ok(())
}

pub(super) fn read_tsc(vcpu: &VcpuFd) -> io::Result<u64> {
    read(vcpu, &[TSC])?.remove(&TSC).ok_or_else(|| io::Error::other("KVM does not give the TSC"))
}

/// KVM takes a write within a second of the previous one's value as a wish to have the same offset
/// (`kvm_synchronize_tsc` in Linux), which is what keeps the vCPUs' counters equal.
pub(super) fn write_tsc(vcpus: &[&VcpuFd], tsc: u64) -> io::Result<()> {
    // Before Linux 6.7 the 0 of a new vCPU counts as a write, to which a guest that is under a second
    // old would be put back. A distant value comes between the two.
    if let Some(first) = vcpus.first() {
        write(first, &[(TSC, tsc.wrapping_add(1 << 40))].into())?;
    }
    for vcpu in vcpus {
        write(vcpu, &[(TSC, tsc)].into())?;
    }
    Ok(())
}

fn to_batch(values: impl Iterator<Item = (u32, u64)>) -> io::Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry { index, data, ..Default::default() };
    let entries: Vec<_> = values.take(MAX_PER_CALL).map(entry).collect();
    Msrs::from_entries(&entries).map_err(io::Error::other)
}
