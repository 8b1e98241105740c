//! Everyone who can be measured, and where their programs are.

use std::path::{self, PathBuf};

use anyhow::{Result, ensure};
use turnstile_harness::program::{find, version_of};
use turnstile_harness::vmm::Vmm::{self, CloudHypervisor};

use crate::bench::own_directory;
use crate::contender::Parameters::{Console, Stock, Tuned};
use crate::contender::Role::{Mapped, Peer, Reference, Subject, Without};
use crate::contender::{Attachment, Contender, Group, Remedy, Runtime};
use crate::options::{Options, choose};
use crate::server::Server::{C, Fsd, Rust};
use crate::server::Threads::{Pool, Queue};

/// Starts the names of the contenders that run the second build of Turnstile.
const BASELINE: &str = "baseline";

/// Newer distributions have a link to the Rust virtiofsd here.
const C_VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";

pub fn all() -> Vec<Contender> {
    const TURNSTILE: Vmm = Vmm::TURNSTILE;
    const ON_MMIO: Vmm = Vmm::turnstile(&["--transport", "mmio"]);
    const SMALL_PAGES: Vmm = Vmm::turnstile(&["--huge-pages", "off"]);
    const FIRECRACKER_MMIO: Vmm = Vmm::Firecracker { io_uring: false, pci: false };
    const FIRECRACKER_PCI: Vmm = Vmm::Firecracker { io_uring: false, pci: true };
    const SHARE: &str = "turnstile-share";
    const FSD: &str = "turnstile+fsd";
    let vm = |name, role, vmm, attachment| Contender::new(name, role, Runtime::Vm(vmm), attachment);
    let disk = |name, role, vmm| vm(name, role, vmm, Attachment::Disk);
    let share = |name, role, vmm| vm(name, role, vmm, Attachment::Share { lazy_dax: false });
    let lazy_share = |name, role| vm(name, role, TURNSTILE, Attachment::Share { lazy_dax: true });
    let served = |name, role, vmm, server| vm(name, role, vmm, Attachment::Served(server));
    let linux = |name, role, vmm, parameters| vm(name, role, vmm, Attachment::RootDisk(parameters));
    let command = |name, role, it| Contender::new(name, role, it, Attachment::RootDirectory);
    let stream = |name, role, vmm| vm(name, role, vmm, Attachment::Stream);
    let share_without = |remedy| Without { remedy, tuned: SHARE };
    let fsd_without = |name, remedy, switch| {
        served(name, Without { remedy, tuned: FSD }, TURNSTILE, Fsd(Some(switch)))
    };
    vec![
        disk("turnstile", Subject, TURNSTILE),
        disk("turnstile-mmap", Mapped, Vmm::Turnstile { flags: &[], disk_fields: ",engine=mmap" }),
        disk("turnstile-mmio", Reference, ON_MMIO),
        disk("turnstile-basic", Reference, Vmm::turnstile(&["--counters", "basic"])),
        disk("turnstile-timed", Reference, Vmm::turnstile(&["--counters", "timed"])),
        disk(BASELINE, Reference, TURNSTILE),
        disk("firecracker-sync-mmio", Peer, FIRECRACKER_MMIO),
        disk("firecracker-sync-pci", Peer, FIRECRACKER_PCI),
        disk("firecracker-async-mmio", Peer, Vmm::Firecracker { io_uring: true, pci: false }),
        disk("firecracker-async-pci", Peer, Vmm::Firecracker { io_uring: true, pci: true }),
        disk("cloud-hypervisor", Peer, CloudHypervisor),
        disk("qemu", Peer, Vmm::Qemu { tuned: true }),
        Contender::new("host", Reference, Runtime::Host, Attachment::Disk),
        share(SHARE, Subject, TURNSTILE),
        share("turnstile-share-mmio", Reference, ON_MMIO),
        share("turnstile-share-small-pages", share_without(Remedy::HugeGuestPages), SMALL_PAGES),
        lazy_share("turnstile-share-lazy", share_without(Remedy::EagerDax)),
        share("baseline-share", Reference, TURNSTILE),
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
        stream("firecracker-mmio", Peer, FIRECRACKER_MMIO),
        stream("firecracker-pci", Peer, FIRECRACKER_PCI),
        stream("cloud-hypervisor", Peer, CloudHypervisor),
        linux("turnstile", Subject, TURNSTILE, Stock),
        linux("turnstile-mmio", Reference, ON_MMIO, Stock),
        linux(BASELINE, Reference, TURNSTILE, Stock),
        linux("firecracker-sync-mmio", Peer, FIRECRACKER_MMIO, Console),
        linux("firecracker-sync-pci", Peer, FIRECRACKER_PCI, Console),
        linux("firecracker-stock", Peer, FIRECRACKER_MMIO, Stock),
        linux("firecracker-tuned", Reference, FIRECRACKER_MMIO, Tuned),
        linux("cloud-hypervisor", Peer, CloudHypervisor, Console),
        command("turnstile", Subject, Runtime::Vm(TURNSTILE)),
        command(BASELINE, Reference, Runtime::Vm(TURNSTILE)),
        command("runc", Peer, Runtime::Runc),
        command("gvisor", Peer, Runtime::Gvisor),
    ]
}

/// The contenders that were asked for.
#[derive(Default)]
pub struct Contenders {
    pub present: Vec<Contender>,
    /// The names of the contenders whose VMM or server was neither named nor found.
    pub absent: Vec<&'static str>,
    pub versions: Vec<String>,
}

impl Contenders {
    pub fn select(options: &Options, groups: &[Group]) -> Result<Self> {
        let mut chosen = choose(all(), |it| it.name, &options.contenders)?;
        chosen.retain(|it| groups.contains(&it.group()));
        ensure!(!chosen.is_empty(), "none of these contenders takes part in these loads");
        let mut selected = Self::default();
        for mut contender in chosen {
            let Some(paths) = binaries(&contender, options) else {
                if !contender.name.starts_with(BASELINE) || !options.contenders.is_empty() {
                    selected.absent.push(contender.name);
                }
                continue;
            };
            let fields = [&mut contender.program, &mut contender.server_program];
            for (field, path) in fields.into_iter().zip(paths) {
                // The program runs in another directory.
                *field = path::absolute(path)?;
                selected.versions.push(version_of(field)?);
            }
            selected.present.push(contender);
        }
        ensure!(!selected.present.is_empty(), "no binary for {}", selected.absent.join(", "));
        Ok(selected)
    }
}

/// The runtime's binary and then any server's, or `None` if either is missing.
fn binaries(contender: &Contender, options: &Options) -> Option<Vec<PathBuf>> {
    let on_path = |given: &Option<PathBuf>, name| given.clone().or_else(|| find(name).ok());
    let beside_this_program = |given: &Option<PathBuf>, name| {
        given.clone().or(own_directory().ok().map(|dir| dir.join(name)).filter(|it| it.is_file()))
    };
    let runtime = match contender.runtime {
        Runtime::Host => return Some(Vec::new()),
        Runtime::Vm(_) if contender.name.starts_with(BASELINE) => options.baseline.clone(),
        Runtime::Vm(vmm) => match vmm {
            Vmm::Turnstile { .. } => beside_this_program(&options.turnstile, vmm.program()),
            Vmm::Firecracker { .. } => on_path(&options.firecracker, vmm.program()),
            Vmm::CloudHypervisor => on_path(&options.cloud_hypervisor, vmm.program()),
            Vmm::Qemu { .. } => on_path(&options.qemu, vmm.program()),
        },
        Runtime::Runc => on_path(&options.runc, "runc"),
        Runtime::Gvisor => on_path(&options.runsc, "runsc"),
    }?;
    let server = match contender.attachment {
        Attachment::Served(Fsd(_)) => beside_this_program(&options.fsd, "turnstile-fsd"),
        Attachment::Served(Rust(_)) => on_path(&options.rust_virtiofsd, "virtiofsd"),
        Attachment::Served(C(_)) => {
            let is_c = |path: &PathBuf| path.is_file() && !path.is_symlink();
            options.c_virtiofsd.clone().or(Some(C_VIRTIOFSD.into()).filter(is_c))
        }
        _ => return Some(vec![runtime]),
    }?;
    Some(vec![runtime, server])
}
