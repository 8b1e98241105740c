//! What a passed-through device counts.
//!
//! The device's interrupts go from the host's kernel to KVM, so the counts are that kernel's. It
//! forgets them when the device changes between INTx, MSI and MSI-X.

use std::sync::{Arc, Mutex};
use std::{fs, io};

use turnstile_sys as sys;
use turnstile_sys::threads::Threads;

use super::Address;
use super::device::Interrupt;
use crate::counters::Counter;

/// The counters of one device.
#[derive(Debug)]
pub struct Counters {
    /// Accesses to the device's configuration space.
    pub config_accesses: Counter,
    /// Accesses to the device's BARs that were not direct.
    pub register_accesses: Counter,
    address: Address,
    counts: Mutex<InterruptCounts>,
    threads: Threads,
}

#[derive(Debug)]
struct InterruptCounts {
    /// The count of each kind, up to when it was last in use. `None` once sysfs has failed to say.
    settled: Option<[u64; 3]>,
    /// The kind in use, and the kernel's count when it began.
    current: Option<(Interrupt, u64)>,
}

impl Counters {
    /// Makes counters that are all zero.
    pub fn new(address: Address, threads: Threads) -> Self {
        let counts = Mutex::new(InterruptCounts { settled: Some([0; 3]), current: None });
        Self {
            config_accesses: Counter::default(),
            register_accesses: Counter::default(),
            address,
            counts,
            threads,
        }
    }

    /// The device's address on the host.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The interrupts that the host has relayed of each kind, unless it does not say.
    pub fn interrupts(&self) -> Option<[(&'static str, u64); 3]> {
        let [intx, msi, msix] = self.totals(&sys::lock(&self.counts))?;
        Some([("intx", intx), ("msi", msi), ("msix", msix)])
    }

    /// Runs `change`. If that succeeds, the device uses `next` to interrupt.
    pub(super) fn during_switch(
        self: &Arc<Self>,
        next: Option<Interrupt>,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.switch_to(None);
        change()?;
        if next.is_some() {
            self.switch_to(next);
        }
        Ok(())
    }

    /// Settles the counts so far. A vCPU may not read sysfs itself.
    pub(super) fn switch_to(self: &Arc<Self>, next: Option<Interrupt>) {
        let counters = Arc::clone(self);
        let switched = self.threads.with_proc(move || {
            let mut counts = sys::lock(&counters.counts);
            counts.settled = counters.totals(&counts);
            // A line keeps the count of its earlier users, but a message's vector is new.
            let start =
                |kind| if kind == Interrupt::Intx { counters.read(kind).unwrap_or(0) } else { 0 };
            counts.current = next.map(|kind| (kind, start(kind)));
        });
        if switched.is_err() {
            sys::lock(&self.counts).settled = None;
        }
    }

    fn totals(&self, counts: &InterruptCounts) -> Option<[u64; 3]> {
        let mut totals = counts.settled?;
        if let Some((kind, start)) = counts.current {
            totals[kind as usize] += self.read(kind)?.saturating_sub(start);
        }
        Some(totals)
    }

    fn read(&self, kind: Interrupt) -> Option<u64> {
        let count = |irq: &str| {
            let counts = fs::read_to_string(format!("/sys/kernel/irq/{irq}/per_cpu_count")).ok()?;
            counts.trim_end().split(',').map(|count| count.parse::<u64>().ok()).sum::<Option<u64>>()
        };
        let dir = self.address.sysfs();
        if kind == Interrupt::Intx {
            return count(fs::read_to_string(dir.join("irq")).ok()?.trim_end());
        }
        dir.join("msi_irqs")
            .read_dir()
            .ok()?
            .map(|irq| count(irq.ok()?.file_name().to_str()?))
            .sum()
    }
}
