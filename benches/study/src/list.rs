//! `turnstile study list`.

use turnstile_harness::program::find;
use turnstile_initramfs::CachedKernel;

use crate::experiment::COMMON_PROGRAMS;
use crate::experiments::ALL;
use crate::host;

/// What only some stacks and cases take.
const OPTIONAL: [&str; 7] =
    ["runc", "runsc", "firecracker", "cloud-hypervisor", "qemu-system-x86_64", "ctr", "perf"];

/// The text to print.
pub fn list() -> String {
    let is_emulated = host::must_emulate();
    let mut text = String::new();
    for experiment in ALL {
        let mut needs: Vec<_> = experiment.programs.iter().map(|it| it.name).collect();
        if experiment.needs_root {
            needs.push("root");
        }
        let missing =
            experiment.all_programs().filter(|it| it.path().is_err()).map(|it| it.package);
        let state = match &missing.collect::<Vec<_>>()[..] {
            [] if is_emulated || experiment.check_user().is_ok() => "ready".into(),
            [] => "run it as root".into(),
            packages => format!("missing: apt install {}", packages.join(" ")),
        };
        let needs = if needs.is_empty() { "nothing more".into() } else { needs.join(", ") };
        text += &format!("{:<16}{}\n", experiment.name, experiment.title);
        text += &format!("{:<16}needs {needs}: {state}\n", "");
    }
    let common = COMMON_PROGRAMS.map(|it| it.name).join(" and ");
    let kernel = if CachedKernel::find().is_ok() { "cached" } else { "the first run fetches it" };
    text += &format!("\nAll need {common}, and a guest's kernel: {kernel}.\n");
    text += "For stacks and profiles:\n";
    for name in OPTIONAL {
        let place = find(name).map_or("not installed".into(), |it| it.display().to_string());
        text += &format!("  {name:<20}{place}\n");
    }
    if is_emulated {
        text +=
            "This machine's KVM cannot run Linux, so studies run on the emulated host, as root.\n";
    }
    text
}
