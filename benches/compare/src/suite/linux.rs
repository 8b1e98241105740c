//! What it takes Linux to reach the init of its root disk.

use std::time::Duration;

use anyhow::Result;
use turnstile_harness::vmm::{Device, DiskMode, Machine, Vmm};

use super::load::{EXITS, MILLISECONDS};
use crate::boot_trace::BootTrace;
use crate::contender::{Attachment, Contender, Group, Parameters, Runtime};
use crate::experiment::{Experiment, Need, Trial};
use crate::metric::Readings;
use crate::target::{Rival, Target};
use crate::vm::{MEMORY_MIB, Vm};

const BOOT_TIMEOUT: Duration = Duration::from_secs(60);

/// A console as quiet as Turnstile's, and the shortcuts of Firecracker's own command line.
const PEER_PARAMETERS: &str =
    "console=ttyS0 quiet reboot=k panic=1 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// The parameters of Turnstile's that would help any VMM.
const SHORTCUTS: &str = "noreplace-smp cryptomgr.notests";

pub fn suite() -> Vec<Experiment> {
    let label = ("linux", "`exec` to Linux's init");
    vec![Experiment {
        targets: [EXITS, MILLISECONDS].map(|it| Target::relative(it, 1.0, Rival::AnyPeer)).into(),
        needs: vec![Need::Kernel],
        ..Experiment::new(label, Group::Linux, &[EXITS, MILLISECONDS], measure)
    }]
}

fn measure(trial: Trial<'_>) -> Result<Readings> {
    let linux = trial.bench.linux()?;
    let image = linux.fresh_root(trial.bench.directory())?.into();
    let mut machine = Machine {
        kernel: linux.kernel.clone(),
        cpus: 1,
        memory_mib: MEMORY_MIB,
        devices: vec![Device::Disk { image, mode: DiskMode::Cached, is_root: true }],
        ..Machine::default()
    };
    // Turnstile brings its own initrd and parameters.
    if !matches!(trial.contender.runtime, Runtime::Vm(Vmm::Turnstile { .. })) {
        machine.initrd = linux.initrd.clone();
        machine.cmdline = peer_parameters(trial.contender, linux.initrd.is_some());
    }
    let command = trial.contender.command(trial.bench.directory(), &machine)?;
    let mut trace = BootTrace::start()?;
    let mut vm = Vm::spawn(trial.bench, command)?;
    let time = trace.time_to_mark(BOOT_TIMEOUT)?.ok_or_else(|| vm.failure("init did not run"))?;
    drop(vm);
    Ok(vec![(EXITS, trace.exits()? as f64), (MILLISECONDS, time.as_secs_f64() * 1e3)])
}

fn peer_parameters(peer: &Contender, needs_modules: bool) -> String {
    match (peer.runtime, peer.attachment) {
        // Firecracker's own command line, but for `nomodule`.
        (_, Attachment::RootDisk(Parameters::Stock)) if needs_modules => {
            PEER_PARAMETERS.replace("console=ttyS0 quiet", "8250.nr_uarts=0")
        }
        (_, Attachment::RootDisk(Parameters::Stock)) => String::new(),
        (_, Attachment::RootDisk(Parameters::Tuned)) => format!("{PEER_PARAMETERS} {SHORTCUTS}"),
        (Runtime::Vm(Vmm::Firecracker { .. }), _) => PEER_PARAMETERS.into(),
        _ => format!("{PEER_PARAMETERS} root=/dev/vda rw"),
    }
}
