//! `turnstile doctor`: what this host offers, and how to get what it lacks.

use std::path::Path;
use std::{fmt, fs, io};

use turnstile::{Host, Virtualization};
use turnstile_devices::vfio::{self, HostDevice, Interface};
use turnstile_emulator::{QemuInfo, find_kernel, find_qemu, kvm_module, open_kvm};
use turnstile_sys::sandbox::{Policy, Role, Sandbox};

use crate::args::Emulate;
use crate::emulate::{self, Choice, kvm_access_fix};
use crate::failure::Failure;
use crate::output::print;

const CANNOT_RUN_LINUX: u8 = 1;
const HUGETLB_POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const ENABLE_VIRTUALIZATION: &str =
    "turn on VT-x or AMD-V in the firmware, or nested virtualization if this is a VM";

/// What was found, and the fix if it is not enough.
#[derive(Debug, PartialEq)]
struct Finding {
    state: String,
    fix: Option<String>,
}

/// Prints the report, and returns 0 if a Linux guest can run in some way.
pub fn run() -> Result<u8, Failure> {
    let found_qemu = find_qemu().ok();
    let kernel = find_kernel().ok();
    let kernel = kernel.as_ref().map(|kernel| kernel.image());
    let findings = [
        ("KVM", kvm()),
        ("Virtualization", virtualization()),
        ("QEMU", qemu(found_qemu.as_ref())),
        ("Default kernel", default_kernel(kernel)),
        ("KASLR", kaslr(kernel)),
        ("Huge pages", transparent_huge_pages(Host::thp_mode().as_deref())),
        ("Hugetlb pool", hugetlb_pool()),
        ("io_uring", io_uring()),
        ("Sandbox", sandbox()),
        ("Exit reasons", exit_reasons()),
        ("Passthrough", passthrough()),
    ];
    let can_emulate = found_qemu.is_some() && kernel.is_some();
    let (status, summary) = match emulate::choose_host(Emulate::Auto, true) {
        Ok(Choice::Kvm) => (0, "Linux guests run on this host's KVM."),
        _ if !can_emulate => (
            CANNOT_RUN_LINUX,
            "Linux guests cannot run, on this host's KVM or on an emulated host.",
        ),
        Ok(Choice::Emulated { .. }) => (0, "Linux guests run on the emulated host, which is slow."),
        Err(_) => (0, "Linux guests need access to /dev/kvm. Until then, use --emulate always."),
    };
    let rows: String = findings.iter().map(|(name, found)| found.row(name)).collect();
    print(format!("{rows}\n{summary}\n"))?;
    Ok(status)
}

impl Finding {
    fn good(state: impl fmt::Display) -> Self {
        Self { state: state.to_string(), fix: None }
    }

    fn lacking(state: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self { state: state.to_string(), fix: Some(fix.to_string()) }
    }

    fn row(&self, name: &str) -> String {
        match &self.fix {
            None => format!("ok  {name:18} {}\n", self.state),
            Some(fix) => format!("no  {name:18} {}\n{:22} fix: {fix}\n", self.state, ""),
        }
    }
}

fn kvm() -> Finding {
    let Err(error) = open_kvm() else {
        return match Host::probe() {
            Ok(_) => Finding::good("/dev/kvm opens"),
            Err(error) => Finding::lacking(error, "for a container, add --device /dev/kvm"),
        };
    };
    let fix = match (error.kind(), kvm_module()) {
        (io::ErrorKind::PermissionDenied, _) => kvm_access_fix().into(),
        (_, Some(module)) => {
            format!("sudo modprobe {module}; for a container, add --device /dev/kvm")
        }
        (_, None) => ENABLE_VIRTUALIZATION.into(),
    };
    Finding::lacking(format!("/dev/kvm: {error}"), fix)
}

fn virtualization() -> Finding {
    match Host::probe().map(|host| (host.virtualization, host.emulated)) {
        Ok((Virtualization::Vmx, _)) => Finding::good("Intel VT-x"),
        Ok((Virtualization::Svm, false)) => Finding::good("AMD-V"),
        Ok((Virtualization::Svm, true)) => Finding::good("AMD-V, emulated"),
        Ok(_) => Finding::lacking(
            "in software: KVM runs bare-metal guests, but not a stock Linux",
            ENABLE_VIRTUALIZATION,
        ),
        Err(_) if kvm_module().is_some() => Finding::good("the processor offers it"),
        Err(_) => Finding::lacking("the processor offers none", ENABLE_VIRTUALIZATION),
    }
}

fn qemu(qemu: Option<&QemuInfo>) -> Finding {
    let Some(qemu) = qemu else {
        return Finding::lacking(
            "not on the PATH; only --emulate needs it",
            "install the package qemu-system-x86",
        );
    };
    let version = qemu.version.as_deref().unwrap_or("of an unknown version");
    let found = format!("{} {version}", qemu.path.display());
    if qemu.loads_plugin {
        return Finding::good(format!("{found}, with the plug-in that delivers interrupts once"));
    }
    Finding::lacking(
        format!("{found} refuses Turnstile's plug-in, so it can deliver an interrupt twice"),
        "for --emulate, use QEMU 7.2 to 11.0 built with plug-ins and modules, as Debian's is",
    )
}

fn default_kernel(kernel: Option<&Path>) -> Finding {
    match kernel {
        Some(kernel) => Finding::good(kernel.display()),
        None => Finding::lacking(
            "not in the cache; --emulate and runs without --kernel need it",
            "run `turnstile kernel`",
        ),
    }
}

fn kaslr(kernel: Option<&Path>) -> Finding {
    let Some(kernel) = kernel else {
        return Finding::lacking("there is no default kernel", "run `turnstile kernel`");
    };
    match turnstile::kaslr_of(kernel) {
        Ok(kaslr) if kaslr.state == "off" => {
            Finding::lacking("the default kernel has no relocation table", "give another --kernel")
        }
        Ok(kaslr) => Finding::good(kaslr.message),
        Err(error) => Finding::lacking(error, "delete it, and run `turnstile kernel`"),
    }
}

fn transparent_huge_pages(mode: Option<&str>) -> Finding {
    match mode {
        Some("never") => Finding::lacking(
            "transparent ones are off, so guest memory faults in 4 KiB at a time",
            format!("echo madvise | sudo tee {}", Host::THP_SETTING),
        ),
        Some(mode) => Finding::good(format!("transparent, in the mode {mode}")),
        None => Finding::lacking("this kernel has no transparent ones", "use --huge-pages hugetlb"),
    }
}

fn hugetlb_pool() -> Finding {
    let free = fs::read_to_string(format!("{HUGETLB_POOL}/free_hugepages"));
    match free.ok().and_then(|pages| pages.trim().parse::<u64>().ok()) {
        Some(pages @ 1..) => Finding::good(format!("{} MiB free", 2 * pages)),
        Some(0) => Finding::lacking(
            "no page is free; only --huge-pages hugetlb needs them",
            format!("for 512 MiB, echo 256 | sudo tee {HUGETLB_POOL}/nr_hugepages"),
        ),
        None => Finding::lacking("this kernel has none", "use --huge-pages thp"),
    }
}

fn exit_reasons() -> Finding {
    match Host::check_tracepoints() {
        Ok(()) => Finding::good("KVM's tracepoints can be used"),
        Err(reason) => match reason.split_once("; ") {
            Some((state, fix)) => Finding::lacking(state, fix),
            None => Finding::lacking(reason, "use --emulate always, which counts them"),
        },
    }
}

/// Says which interface `--device` would use. Finding that out neither claims nor resets a device.
fn passthrough() -> Finding {
    if !fs::read_dir("/sys/kernel/iommu_groups").is_ok_and(|mut groups| groups.next().is_some()) {
        return Finding::lacking(
            "no IOMMU; only --device needs one",
            "turn on VT-d or AMD-Vi in the firmware, and on Intel boot with intel_iommu=on",
        );
    }
    if !vfio::remaps_interrupts() {
        return Finding::lacking(
            "the IOMMU does not remap interrupts; only --device needs that",
            "turn on interrupt remapping in the firmware",
        );
    }
    let usable: Vec<_> = vfio::bound_devices().into_iter().flat_map(HostDevice::inspect).collect();
    let Some(first) = usable.first() else {
        return Finding::lacking(
            "no device is bound to vfio-pci with all of its IOMMU group",
            "give one to --device, whose error has the commands",
        );
    };
    let interface = Interface::for_device(first);
    let count = usable.len();
    Finding::good(format!("{} through {interface}; {count} bound to vfio-pci", first.address))
}

fn sandbox() -> Finding {
    let enter = || {
        let sandbox = Sandbox::new(Some(Policy::default()), &[])?;
        sandbox.enter(Role::Frontend).map(|()| sandbox.restricts_paths())
    };
    match std::thread::spawn(enter).join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())) {
        Ok(true) => Finding::good("seccomp and Landlock"),
        Ok(false) => {
            Finding::lacking("seccomp alone", "add landlock to the kernel's lsm= parameter")
        }
        Err(error) => Finding::lacking(error, "use a kernel with seccomp, or --no-seccomp"),
    }
}

fn io_uring() -> Finding {
    match io_uring::IoUring::new(1) {
        Ok(_) => Finding::good("allowed"),
        Err(error) => Finding::lacking(
            format!("{error}; disks use threads instead"),
            "sudo sysctl kernel.io_uring_disabled=0; for a container, allow it in seccomp",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_without_huge_pages_gets_a_fix() {
        let good = Finding::good("transparent, in the mode madvise");
        assert_eq!(transparent_huge_pages(Some("madvise")), good);
        assert!(transparent_huge_pages(Some("never")).fix.unwrap().contains("madvise"));
        assert!(transparent_huge_pages(None).fix.is_some());
    }
}
