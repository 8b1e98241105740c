//! Words the library's errors for a client of the API, who knows JSON keys and not the command's flags.

use anyhow::anyhow;
use turnstile_vmm::Error;

/// The library's name for each setting, and the key that makes it.
const KEYS: [(&str, &str); 15] = [
    ("--balloon", "balloon"),
    ("--cmdline", "boot_args"),
    ("--cpus", "vcpu_count"),
    ("--device", "devices"),
    ("--disk", "drives"),
    ("--fs", "shares"),
    ("--initrd", "initrd_path"),
    ("--kernel", "kernel_image_path"),
    ("--memory", "mem_size_mib"),
    ("--net", "network-interfaces"),
    ("--pmem", "pmem"),
    ("--restore", "snapshot_path"),
    ("--rng", "entropy"),
    ("--share", "shares"),
    ("--vsock", "vsock"),
];

/// The advice in the library's errors that names a flag, and what a client can do instead.
const ADVICE: [(&str, &str); 13] = [
    ("add `,ro` to use it read-only", "make the device read-only"),
    ("or add `,ro`", "or set read_only"),
    ("all use `,ro` or `,ephemeral`", "all are read-only"),
    ("--huge-pages hugetlb", "huge_pages 2M"),
    ("give --net tap=NAME", "give network_overrides"),
    ("--net: tap=", "network-interfaces: host_dev_name "),
    ("tap=", "host_dev_name "),
    ("leave out mac=", "leave out guest_mac"),
    ("which --vsock names", "which vsock_override names"),
    ("this --transport takes", "the VM takes"),
    ("--transport pci", "--enable-pci"),
    ("for --initrd", "for initrd_path"),
    ("--kernel and --rootfs", "kernel_image_path and path_on_host"),
];

/// Leaves any other error as it is.
pub fn in_api_terms(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::Setting { setting, problem, .. }) => {
            anyhow!("{}: {}", key(setting), advise(problem))
        }
        Some(Error::File { setting, path, problem, .. }) => {
            anyhow!("{} {}: {}", key(setting), path.display(), advise(problem))
        }
        Some(host @ Error::Host { .. }) => anyhow!(advise(&host.to_string())),
        _ => error,
    }
}

fn key(setting: &str) -> &str {
    KEYS.iter().find(|(flag, _)| *flag == setting).map_or(setting, |(_, key)| key)
}

pub fn advise(problem: &str) -> String {
    let mut text = problem.to_owned();
    for (with_flag, with_key) in ADVICE {
        text = text.replace(with_flag, with_key);
    }
    text
}
