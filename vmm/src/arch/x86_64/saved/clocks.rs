//! Keeps kvm-clock and the TSC in step across a snapshot.
//!
//! Linux compares the two, and gives up the TSC for good if they drift apart by half a millisecond.
//! KVM takes each in a call of its own, and the host may run something else in between. So a call
//! for kvm-clock is timed by the guest's TSC, and repeated if it was slow.

use std::io;

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{VcpuFd, VmFd};
use turnstile_sys::Context;

use crate::arch::x86_64::msrs;

const MAX_SKEW_NS: u64 = 200_000;
const MAX_ATTEMPTS: usize = 8;

/// The TSC of `vcpu` and kvm-clock, at one instant.
pub(super) fn read(vm: &VmFd, vcpu: &VcpuFd, tsc_khz: u32) -> io::Result<(u64, u64)> {
    promptly(vcpu, tsc_khz, |tsc| Ok((tsc, vm.get_clock().context("read kvm-clock")?.clock)))
}

/// Sets kvm-clock as if it had been `kvmclock_ns` when the TSC of `vcpu` was `tsc`.
pub(super) fn set_kvmclock(
    vm: &VmFd,
    vcpu: &VcpuFd,
    tsc_khz: u32,
    (tsc, kvmclock_ns): (u64, u64),
) -> io::Result<()> {
    promptly(vcpu, tsc_khz, |now| {
        let clock = kvmclock_ns.saturating_add(to_ns(now.saturating_sub(tsc), tsc_khz));
        Ok(vm
            .set_clock(&kvm_clock_data { clock, ..Default::default() })
            .context("set kvm-clock")?)
    })
}

/// Calls `action` with the TSC, and again if that has moved far by the time it returns.
fn promptly<T>(
    vcpu: &VcpuFd,
    tsc_khz: u32,
    action: impl Fn(u64) -> io::Result<T>,
) -> io::Result<T> {
    let mut attempts = 1;
    loop {
        let before = msrs::read_tsc(vcpu)?;
        let outcome = action(before)?;
        let skew_ns = to_ns(msrs::read_tsc(vcpu)?.saturating_sub(before), tsc_khz);
        if skew_ns <= MAX_SKEW_NS || attempts == MAX_ATTEMPTS {
            return Ok(outcome);
        }
        attempts += 1;
    }
}

fn to_ns(cycles: u64, tsc_khz: u32) -> u64 {
    cycles.saturating_mul(1_000_000).checked_div(tsc_khz.into()).unwrap_or(0)
}
