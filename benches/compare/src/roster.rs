//! Everyone who can be measured.

use self::Parameters::{Console, Stock, Tuned};
use crate::contender::Role::{self, Peer, Reference, Subject, Without};
use crate::server::Server::{self, C, Fsd, Rust};
use crate::server::Threads::{Pool, Queue};
use crate::vmm::Engine::{Async, Sync};
use crate::vmm::Transport::{Mmio, Pci};
use crate::vmm::Vmm::{self, CloudHypervisor, Firecracker, Gvisor, Qemu, Runc, Turnstile};

/// Starts the names of those that run the second build of Turnstile.
pub const BASELINE: &str = "baseline";

/// What makes a share fast, and can be switched off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Polling,
    LargeRequests,
    HugeGuestPages,
    HugeDax,
    EagerDax,
}

impl Remedy {
    pub fn title(self) -> &'static str {
        match self {
            Self::Polling => "Polling",
            Self::LargeRequests => "Large requests",
            Self::HugeGuestPages => "Huge pages behind guest memory",
            Self::HugeDax => "Huge DAX mappings",
            Self::EagerDax => "Huge and populated DAX mappings",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub name: &'static str,
    pub role: Role,
    /// `None` for plain system calls.
    pub vmm: Option<Vmm>,
    pub storage: Storage<Server>,
}

/// What the guest is given.
#[derive(Clone, Copy, Debug)]
pub enum Storage<S> {
    Disk,
    /// As a file of a share, whose server the VMM starts.
    Bundled {
        lazy_dax: bool,
    },
    /// As a file of a share, through this server.
    Served(S),
    /// A disk with Linux's root.
    RootDisk(Parameters),
    /// A directory to run a command in.
    RootDirectory,
    /// A network or vsock device.
    Stream,
}

/// What Linux is told.
#[derive(Clone, Copy, Debug)]
pub enum Parameters {
    /// What the VMM tells it unasked. Firecracker then has no console.
    Stock,
    /// To have a quiet console, as on Turnstile.
    Console,
    /// That, and to take the shortcuts that it takes on Turnstile.
    Tuned,
}

/// Contenders that take part in the same experiments. A name may recur in another field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Disk,
    Share,
    Linux,
    Command,
    Stream,
}

impl<S> Storage<S> {
    pub fn field(&self) -> Field {
        match self {
            Self::Disk => Field::Disk,
            Self::Bundled { .. } | Self::Served(_) => Field::Share,
            Self::RootDisk(_) => Field::Linux,
            Self::RootDirectory => Field::Command,
            Self::Stream => Field::Stream,
        }
    }
}

pub fn all() -> Vec<Entry> {
    const TURNSTILE: Vmm = Turnstile(&[]);
    const ON_MMIO: Vmm = Turnstile(&["--transport", "mmio"]);
    const SHARE: &str = "turnstile-share";
    const FSD: &str = "turnstile+fsd";
    let entry = |name, role, vmm, storage| Entry { name, role, vmm: Some(vmm), storage };
    let disk = |name, role, vmm| entry(name, role, vmm, Storage::Disk);
    let bundled = |name, role, vmm| entry(name, role, vmm, Storage::Bundled { lazy_dax: false });
    let served = |name, role, vmm, server| entry(name, role, vmm, Storage::Served(server));
    let linux = |name, role, vmm, told| entry(name, role, vmm, Storage::RootDisk(told));
    let command = |name, role, vmm| entry(name, role, vmm, Storage::RootDirectory);
    let stream = |name, role, vmm| entry(name, role, vmm, Storage::Stream);
    let fsd_without = |name, remedy, switch| {
        served(name, Without { remedy, tuned: FSD }, TURNSTILE, Fsd(Some(switch)))
    };
    vec![
        disk("turnstile", Subject, TURNSTILE),
        disk("turnstile-mmap", Role::Mapped, Vmm::TurnstileMapped),
        disk("turnstile-mmio", Reference, ON_MMIO),
        disk("turnstile-basic", Reference, Turnstile(&["--counters", "basic"])),
        disk("turnstile-timed", Reference, Turnstile(&["--counters", "timed"])),
        disk(BASELINE, Reference, TURNSTILE),
        disk("firecracker-sync-mmio", Peer, Firecracker(Sync, Mmio)),
        disk("firecracker-sync-pci", Peer, Firecracker(Sync, Pci)),
        disk("firecracker-async-mmio", Peer, Firecracker(Async, Mmio)),
        disk("firecracker-async-pci", Peer, Firecracker(Async, Pci)),
        disk("cloud-hypervisor", Peer, CloudHypervisor),
        disk("qemu", Peer, Qemu),
        Entry { name: "host", role: Reference, vmm: None, storage: Storage::Disk },
        bundled(SHARE, Subject, TURNSTILE),
        bundled("turnstile-share-mmio", Reference, ON_MMIO),
        bundled(
            "turnstile-share-small-pages",
            Without { remedy: Remedy::HugeGuestPages, tuned: SHARE },
            Turnstile(&["--huge-pages", "off"]),
        ),
        entry(
            "turnstile-share-lazy",
            Without { remedy: Remedy::EagerDax, tuned: SHARE },
            TURNSTILE,
            Storage::Bundled { lazy_dax: true },
        ),
        bundled("baseline-share", Reference, TURNSTILE),
        served(FSD, Reference, TURNSTILE, Fsd(None)),
        fsd_without("turnstile+fsd-no-poll", Remedy::Polling, "--no-poll"),
        fsd_without("turnstile+fsd-small-requests", Remedy::LargeRequests, "--no-large-requests"),
        fsd_without("turnstile+fsd-no-readahead", Remedy::HugeDax, "--no-dax-readahead"),
        served("turnstile+c", Reference, TURNSTILE, C(Queue)),
        served("turnstile+rust", Reference, TURNSTILE, Rust(Queue)),
        served("cloud-hypervisor+c", Peer, CloudHypervisor, C(Queue)),
        served("cloud-hypervisor+c-pool", Peer, CloudHypervisor, C(Pool)),
        served("cloud-hypervisor+rust", Peer, CloudHypervisor, Rust(Queue)),
        served("cloud-hypervisor+rust-pool", Peer, CloudHypervisor, Rust(Pool)),
        stream("turnstile", Subject, TURNSTILE),
        stream("turnstile-mmio", Reference, ON_MMIO),
        stream(BASELINE, Reference, TURNSTILE),
        stream("firecracker-mmio", Peer, Firecracker(Sync, Mmio)),
        stream("firecracker-pci", Peer, Firecracker(Sync, Pci)),
        stream("cloud-hypervisor", Peer, CloudHypervisor),
        linux("turnstile", Subject, TURNSTILE, Stock),
        linux("turnstile-mmio", Reference, ON_MMIO, Stock),
        linux(BASELINE, Reference, TURNSTILE, Stock),
        linux("firecracker-sync-mmio", Peer, Firecracker(Sync, Mmio), Console),
        linux("firecracker-sync-pci", Peer, Firecracker(Sync, Pci), Console),
        linux("firecracker-stock", Peer, Firecracker(Sync, Mmio), Stock),
        linux("firecracker-tuned", Reference, Firecracker(Sync, Mmio), Tuned),
        linux("cloud-hypervisor", Peer, CloudHypervisor, Console),
        command("turnstile", Subject, TURNSTILE),
        command(BASELINE, Reference, TURNSTILE),
        command("runc", Peer, Runc),
        command("gvisor", Peer, Gvisor),
    ]
}
