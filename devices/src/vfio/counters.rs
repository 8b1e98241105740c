//! What a passed-through device counts.
//!
//! Its interrupts go from the host's kernel to KVM, so the counts are that kernel's. It forgets them
//! when the device changes its way of interrupting.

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
    /// Accesses to its configuration space.
    pub config_accesses: Counter,
    /// Accesses to its BARs that were not direct.
    pub register_accesses: Counter,
    address: Address,
    tally: Mutex<Tally>,
    threads: Threads,
}

#[derive(Debug)]
struct Tally {
    /// For each way, up to when it was last left. `None` once sysfs has failed to say.
    settled: Option<[u64; 3]>,
    /// The way in use, and the kernel's count when it began.
    current: Option<(Interrupt, u64)>,
}

impl Counters {
    /// All at zero.
    pub fn new(address: Address, threads: Threads) -> Self {
        let tally = Mutex::new(Tally { settled: Some([0; 3]), current: None });
        Self {
            config_accesses: Counter::default(),
            register_accesses: Counter::default(),
            address,
            tally,
            threads,
        }
    }

    /// The device's, on the host.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The interrupts that the host has relayed in each way, unless it does not say.
    pub fn interrupts(&self) -> Option<[(&'static str, u64); 3]> {
        let [intx, msi, msix] = self.totals(&sys::lock(&self.tally))?;
        Some([("intx", intx), ("msi", msi), ("msix", msix)])
    }

    /// Runs `change`. If that succeeds, the device interrupts in the way of `next`.
    pub(super) fn across(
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
            let mut tally = sys::lock(&counters.tally);
            tally.settled = counters.totals(&tally);
            // A line has a past, and a message's vector is new.
            let start =
                |way| if way == Interrupt::Intx { counters.read(way).unwrap_or(0) } else { 0 };
            tally.current = next.map(|way| (way, start(way)));
        });
        if switched.is_err() {
            sys::lock(&self.tally).settled = None;
        }
    }

    fn totals(&self, tally: &Tally) -> Option<[u64; 3]> {
        let mut totals = tally.settled?;
        if let Some((way, start)) = tally.current {
            totals[way as usize] += self.read(way)?.saturating_sub(start);
        }
        Some(totals)
    }

    fn read(&self, way: Interrupt) -> Option<u64> {
        let count = |irq: &str| {
            let counts = fs::read_to_string(format!("/sys/kernel/irq/{irq}/per_cpu_count")).ok()?;
            counts.trim_end().split(',').map(|count| count.parse::<u64>().ok()).sum::<Option<u64>>()
        };
        let dir = self.address.sysfs();
        if way == Interrupt::Intx {
            return count(fs::read_to_string(dir.join("irq")).ok()?.trim_end());
        }
        dir.join("msi_irqs")
            .read_dir()
            .ok()?
            .map(|irq| count(irq.ok()?.file_name().to_str()?))
            .sum()
    }
}
