//! The ways of starting a VM that are compared.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub vmm: Vmm,
    pub has_device: bool,
    pub pool: Option<Pool>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Vmm {
    /// Turnstile, with the values of the flags of these names.
    Turnstile {
        fast_start: &'static str,
        dma_map: &'static str,
    },
    CloudHypervisor,
}

/// What a pool holds when the VMs start.
#[derive(Clone, Copy, Serialize)]
pub struct Pool {
    pub ready_percent: usize,
    pub has_memory: bool,
}

const FULL: Pool = Pool { ready_percent: 100, has_memory: true };

pub const ROWS: [Row; 12] = [
    turnstile("none", "No passthrough", "all", "ram").without_device(),
    turnstile("plain", "Plain passthrough", "none", "ram+pmem"),
    turnstile("all", "All four changes; pool 100% ready", "all", "ram").with(FULL),
    cloud_hypervisor("ch-none", "Cloud Hypervisor, no passthrough").without_device(),
    cloud_hypervisor("ch", "Cloud Hypervisor, passthrough"),
    // A pool always opens its devices, so this row has none, and differs by one change from `pool-0`.
    turnstile("but-open", "No pool, and no opening ahead", "memory,probe", "ram"),
    turnstile("but-image", "All but leaving the image unmapped", "all", "ram+pmem").with(FULL),
    turnstile("but-memory", "All but zeroing ahead", "open,probe", "ram")
        .with(Pool { has_memory: false, ..FULL }),
    turnstile("but-probe", "All but the background probe", "open,memory", "ram").with(FULL),
    turnstile("pool-0", "No pool", "all", "ram"),
    turnstile("pool-10", "Pool 10% ready", "all", "ram").with(Pool { ready_percent: 10, ..FULL }),
    turnstile("pool-50", "Pool 50% ready", "all", "ram").with(Pool { ready_percent: 50, ..FULL }),
];

const fn turnstile(
    name: &'static str,
    title: &'static str,
    fast_start: &'static str,
    dma_map: &'static str,
) -> Row {
    Row { name, title, vmm: Vmm::Turnstile { fast_start, dma_map }, has_device: true, pool: None }
}

const fn cloud_hypervisor(name: &'static str, title: &'static str) -> Row {
    Row { name, title, vmm: Vmm::CloudHypervisor, has_device: true, pool: None }
}

impl Row {
    const fn without_device(self) -> Self {
        Self { has_device: false, ..self }
    }

    const fn with(self, pool: Pool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    /// The name of the row with the same VMM and no passthrough.
    pub fn base(&self) -> &'static str {
        match self.vmm {
            Vmm::Turnstile { .. } => "none",
            Vmm::CloudHypervisor => "ch-none",
        }
    }
}
