//! Everyone who can be measured, and where their programs are.

use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;
use turnstile_harness::program::{find, version_of};
use turnstile_harness::vmm::{QemuMode, Vmm};

use crate::bench::own_directory;
use crate::contender::Parameters::{Common, Stock};
use crate::contender::Role::{ExitReasons, Peer, Reference, Subject, Without};
use crate::contender::{Attachment, Contender, Memory, Remedy, Runtime, ShareMode};
use crate::experiment::Experiment;
use crate::options::{Options, choose};
use crate::server::Server::{C, Fsd, Rust, RustUncached};
use crate::server::Threads::{Pool, Queue};

/// Starts the names of the contenders that run the second build of Turnstile.
const BASELINE: &str = "baseline";

/// Newer distributions have a link to the Rust virtiofsd here.
const C_VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";

pub fn all() -> Vec<Contender> {
    const TURNSTILE: Vmm = Vmm::TURNSTILE;
    const ON_MMIO: Vmm = Vmm::turnstile(&["--transport", "mmio"]);
    const BASIC: Vmm = Vmm::turnstile(&["--counters", "basic"]);
    const REASONS: Vmm = Vmm::turnstile(&["--counters", "reasons"]);
    const CLOUD_HYPERVISOR: Vmm = Vmm::CLOUD_HYPERVISOR;
    const QEMU: Vmm = Vmm::Qemu(QemuMode::Polling);
    const SMALL_PAGES: Vmm = Vmm::turnstile(&["--huge-pages", "off"]);
    const FIRECRACKER_MMIO: Vmm = Vmm::Firecracker { io_uring: false, pci: false };
    const FIRECRACKER_PCI: Vmm = Vmm::Firecracker { io_uring: false, pci: true };
    const SHARE: &str = "turnstile-share";
    const FSD: &str = "turnstile+fsd";
    let vm = |name, role, vmm, attachment| Contender::new(name, role, Runtime::Vm(vmm), attachment);
    let disk = |name, role, vmm| vm(name, role, vmm, Attachment::Disk);
    let share = |name, role, vmm| vm(name, role, vmm, Attachment::Share(ShareMode::Default));
    let share_in = |name, role, mode| vm(name, role, TURNSTILE, Attachment::Share(mode));
    let served = |name, role, vmm, server| vm(name, role, vmm, Attachment::Served(server));
    let linux = |name, role, vmm, parameters| vm(name, role, vmm, Attachment::RootDisk(parameters));
    let command = |name, role, it| Contender::new(name, role, it, Attachment::RootDirectory);
    let stream = |name, role, vmm| vm(name, role, vmm, Attachment::Stream);
    let formatted = |name, role, vmm| vm(name, role, vmm, Attachment::Formatted);
    let saved = |name, role, vmm, memory| vm(name, role, vmm, Attachment::Saved(memory));
    let share_without = |remedy| Without { remedy, tuned: SHARE };
    let fsd_without = |name, remedy, switch| {
        served(name, Without { remedy, tuned: FSD }, TURNSTILE, Fsd(Some(switch)))
    };
    vec![
        disk("turnstile", Subject, TURNSTILE),
        disk(
            "turnstile-mmap",
            Reference,
            Vmm::Turnstile { flags: &[], disk_fields: ",engine=mmap" },
        ),
        disk("turnstile-mmio", Reference, ON_MMIO),
        disk("turnstile-basic", Reference, BASIC),
        disk("turnstile-reasons", ExitReasons, REASONS),
        disk("turnstile-timed", Reference, Vmm::turnstile(&["--counters", "timed"])),
        disk(BASELINE, Reference, TURNSTILE),
        disk("firecracker-sync-mmio", Peer, FIRECRACKER_MMIO),
        disk("firecracker-sync-pci", Peer, FIRECRACKER_PCI),
        disk("firecracker-async-mmio", Peer, Vmm::Firecracker { io_uring: true, pci: false }),
        disk("firecracker-async-pci", Peer, Vmm::Firecracker { io_uring: true, pci: true }),
        disk("cloud-hypervisor", Peer, CLOUD_HYPERVISOR),
        disk("cloud-hypervisor-sync", Peer, Vmm::CloudHypervisor { io_uring: false }),
        disk("qemu", Peer, QEMU),
        disk("qemu-no-poll", Peer, Vmm::Qemu(QemuMode::Sleeping)),
        Contender::new("host", Reference, Runtime::Host, Attachment::Disk),
        share(SHARE, Subject, TURNSTILE),
        share("turnstile-share-mmio", Reference, ON_MMIO),
        share("turnstile-share-reasons", ExitReasons, REASONS),
        share("turnstile-share-small-pages", share_without(Remedy::HugeGuestPages), SMALL_PAGES),
        share_in("turnstile-share-lazy", share_without(Remedy::EagerDax), ShareMode::LazyDax),
        share_in("turnstile-share-cache-timed", Reference, ShareMode::TimedCache),
        share("baseline-share", Reference, TURNSTILE),
        served(FSD, Reference, TURNSTILE, Fsd(None)),
        fsd_without("turnstile+fsd-no-poll", Remedy::Polling, "--no-poll"),
        fsd_without("turnstile+fsd-small-requests", Remedy::LargeRequests, "--no-large-requests"),
        fsd_without("turnstile+fsd-no-readahead", Remedy::HugeDax, "--no-dax-readahead"),
        served("turnstile+c", Reference, TURNSTILE, C(Queue)),
        served("turnstile+rust", Reference, TURNSTILE, Rust(Queue)),
        served("cloud-hypervisor+c", Peer, CLOUD_HYPERVISOR, C(Queue)),
        served("cloud-hypervisor+c-pool", Peer, CLOUD_HYPERVISOR, C(Pool)),
        served("cloud-hypervisor+rust", Peer, CLOUD_HYPERVISOR, Rust(Queue)),
        served("cloud-hypervisor+rust-pool", Peer, CLOUD_HYPERVISOR, Rust(Pool)),
        served("cloud-hypervisor+rust-uncached", Reference, CLOUD_HYPERVISOR, RustUncached),
        stream("turnstile", Subject, TURNSTILE),
        stream("turnstile-mmio", Reference, ON_MMIO),
        stream("turnstile-reasons", ExitReasons, REASONS),
        stream(BASELINE, Reference, TURNSTILE),
        stream("firecracker-mmio", Peer, FIRECRACKER_MMIO),
        stream("firecracker-pci", Peer, FIRECRACKER_PCI),
        stream("cloud-hypervisor", Peer, CLOUD_HYPERVISOR),
        stream("qemu", Peer, QEMU),
        linux("turnstile", Subject, TURNSTILE, Common),
        linux("turnstile-mmio", Reference, ON_MMIO, Common),
        linux("turnstile-reasons", ExitReasons, REASONS, Common),
        linux(BASELINE, Reference, TURNSTILE, Common),
        linux("firecracker-sync-mmio", Peer, FIRECRACKER_MMIO, Common),
        linux("firecracker-sync-pci", Peer, FIRECRACKER_PCI, Common),
        linux("firecracker-stock", Peer, FIRECRACKER_MMIO, Stock),
        linux("cloud-hypervisor", Peer, CLOUD_HYPERVISOR, Common),
        linux("qemu", Peer, QEMU, Common),
        command("turnstile", Subject, Runtime::Vm(TURNSTILE)),
        command(BASELINE, Reference, Runtime::Vm(TURNSTILE)),
        command("runc", Peer, Runtime::Runc),
        command("gvisor", Peer, Runtime::Gvisor),
        formatted("turnstile", Subject, TURNSTILE),
        vm("turnstile-raw", Reference, TURNSTILE, Attachment::Raw),
        formatted(BASELINE, Reference, TURNSTILE),
        formatted("qemu", Peer, QEMU),
        formatted("qemu-no-poll", Peer, Vmm::Qemu(QemuMode::Sleeping)),
        saved("turnstile", Subject, TURNSTILE, Memory::Private),
        saved("turnstile-shared", Reference, TURNSTILE, Memory::Shared),
        saved(BASELINE, Reference, TURNSTILE, Memory::Private),
        saved("firecracker-mmio", Peer, FIRECRACKER_MMIO, Memory::Private),
        saved("firecracker-pci", Peer, FIRECRACKER_PCI, Memory::Private),
        saved("cloud-hypervisor", Peer, CLOUD_HYPERVISOR, Memory::Private),
        saved("cloud-hypervisor-shared", Peer, CLOUD_HYPERVISOR, Memory::Shared),
        saved("cloud-hypervisor-ondemand", Peer, CLOUD_HYPERVISOR, Memory::OnDemand),
        vm("turnstile-cold", Reference, TURNSTILE, Attachment::Cold),
        Contender::new("runc", Reference, Runtime::Runc, Attachment::Cold),
    ]
}

/// The contenders that were asked for.
#[derive(Default)]
pub struct Contenders {
    pub present: Vec<Contender>,
    /// The names of the contenders whose VMM or server was neither named nor found.
    pub absent: Vec<&'static str>,
}

impl Contenders {
    pub fn select(options: &Options, experiments: &[Experiment]) -> Result<Self> {
        let mut chosen = choose(all(), |it| it.name, &options.contenders)?;
        chosen.retain(|it| experiments.iter().any(|experiment| experiment.includes(it)));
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
            }
            selected.present.push(contender);
        }
        ensure!(!selected.present.is_empty(), "no binary for {}", selected.absent.join(", "));
        Ok(selected)
    }

    /// This program counts too, since it is a part of the Linux guests.
    pub fn have_debug_build(&self) -> Result<bool> {
        let versions: Vec<_> = self.programs().map(version_of).try_collect()?;
        Ok(cfg!(debug_assertions) || versions.iter().any(|it| it.ends_with("(debug build)")))
    }

    /// The binaries of those that are present, each once.
    pub fn programs(&self) -> impl Iterator<Item = &Path> {
        let all = self.present.iter().flat_map(|it| [&it.program, &it.server_program]);
        all.map(PathBuf::as_path).filter(|path| !path.as_os_str().is_empty()).unique()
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
            Vmm::CloudHypervisor { .. } => on_path(&options.cloud_hypervisor, vmm.program()),
            Vmm::Qemu(_) => on_path(&options.qemu, vmm.program()),
        },
        Runtime::Runc => on_path(&options.runc, "runc"),
        Runtime::Gvisor => on_path(&options.runsc, "runsc"),
    }?;
    let server = match contender.attachment {
        Attachment::Served(Fsd(_)) => beside_this_program(&options.fsd, "turnstile-fsd"),
        Attachment::Served(Rust(_) | RustUncached) => on_path(&options.rust_virtiofsd, "virtiofsd"),
        Attachment::Served(C(_)) => {
            let is_c = |path: &PathBuf| path.is_file() && !path.is_symlink();
            options.c_virtiofsd.clone().or(Some(C_VIRTIOFSD.into()).filter(is_c))
        }
        _ => return Some(vec![runtime]),
    }?;
    Some(vec![runtime, server])
}
