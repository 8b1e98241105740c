//! `turnstile study list`.

use std::fmt::Write;

use turnstile_initramfs::CachedKernel;

use crate::experiments::{ALL, COMMON_PROGRAMS};
use crate::host;
use crate::program::find;

/// What only some stacks and cases take.
const OPTIONAL: [&str; 7] =
    ["runc", "runsc", "firecracker", "cloud-hypervisor", "qemu-system-x86_64", "ctr", "perf"];

/// The text to print.
pub fn list() -> String {
    let is_emulated = host::must_emulate();
    let mut text = String::new();
    for experiment in ALL {
        let programs: Vec<_> = experiment.all_programs().collect();
        let own = programs.iter().filter(|it| !COMMON_PROGRAMS.contains(it)).map(|it| it.name);
        let needs: Vec<_> = own.chain(experiment.needs_root.then_some("root")).collect();
        let missing = programs.iter().filter(|it| it.path().is_err()).map(|it| it.package);
        let state = match &missing.collect::<Vec<_>>()[..] {
            [] if is_emulated || experiment.check_user().is_ok() => "ready".into(),
            [] => "run it as root".into(),
            packages => format!("missing: apt install {}", packages.join(" ")),
        };
        let needs = if needs.is_empty() { "nothing more".into() } else { needs.join(", ") };
        let (name, title) = (experiment.name, experiment.title);
        let _ = writeln!(text, "{name:<16}{title}\n{:<16}needs {needs}: {state}", "");
    }
    let common = COMMON_PROGRAMS.map(|it| it.name).join(" and ");
    let kernel = if CachedKernel::find().is_ok() { "cached" } else { "run `turnstile kernel`" };
    let _ = writeln!(text, "\nAll need {common}, and a guest's kernel: {kernel}.");
    text += "For stacks and profiles:\n";
    for name in OPTIONAL {
        let place = find(name).map_or("not installed".into(), |it| it.display().to_string());
        let _ = writeln!(text, "  {name:<20}{place}");
    }
    if is_emulated {
        text +=
            "This machine's KVM cannot run Linux, so studies run on the emulated host, as root.\n";
    }
    text
}
