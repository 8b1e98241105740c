//! The host's real-time clock, as registers that Turnstile's PID 1 reads.
//!
//! kvm-clock gives a guest the time once, at boot. `ptp_kvm` would give it afresh, but only on a
//! host whose clock source is the TSC, which a host that is itself a VM seldom has.

use std::sync::Mutex;

use turnstile_devices::bus::BusDevice;
use turnstile_init::clock::now_ns;
use turnstile_init::ports::{CLOCK, CLOCK_HIGH, CLOCK_LOW};
use turnstile_sys as sys;

#[derive(Default)]
pub(super) struct HostClock {
    /// The time of the last read of the low half.
    latched: Mutex<[u8; 8]>,
}

impl HostClock {
    /// A guest that is saved between its two reads needs the same time afterwards.
    pub(super) fn latched(&self) -> i64 {
        i64::from_le_bytes(*sys::lock(&self.latched))
    }

    pub(super) fn set_latched(&self, time_ns: i64) {
        *sys::lock(&self.latched) = time_ns.to_le_bytes();
    }
}

impl BusDevice for HostClock {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if data.len() != size_of::<u32>() {
            return;
        }
        let mut latched = sys::lock(&self.latched);
        match u16::try_from(u64::from(CLOCK.start) + offset) {
            Ok(CLOCK_LOW) => {
                *latched = now_ns().to_le_bytes();
                data.copy_from_slice(&latched[..4]);
            }
            Ok(CLOCK_HIGH) => data.copy_from_slice(&latched[4..]),
            _ => {}
        }
    }

    fn write(&self, _offset: u64, _data: &[u8]) {}
}
