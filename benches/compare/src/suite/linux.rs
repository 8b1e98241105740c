//! What it takes Linux to reach the init of its root disk.

use std::io::{Read, Seek};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Experiment;
use crate::bench::Bench;
use crate::contender::{Contender, Program};
use crate::metric::{Metric, Readings};
use crate::options::Options;
use crate::probe::BootTrace;
use crate::roster::{Field, Parameters, Storage};
use crate::target::{Rival, Target};
use crate::vmm::{Device, MEMORY_MIB, Machine, Vmm};

const EXITS: Metric = Metric::cost("Exits");
const TIME: Metric = Metric::cost("Milliseconds");

const PATIENCE: Duration = Duration::from_secs(60);

/// A console as quiet as Turnstile's, and the shortcuts of Firecracker's own command line.
const PEER_PARAMETERS: &str =
    "console=ttyS0 quiet reboot=k panic=1 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// Those of Turnstile's parameters that would help any VMM.
const SHORTCUTS: &str = "noreplace-smp cryptomgr.notests";

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![Box::new(ToInit)]
}

struct ToInit;

impl Experiment for ToInit {
    fn name(&self) -> &'static str {
        "linux"
    }

    fn title(&self) -> &'static str {
        "`exec` to Linux's init"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![EXITS, TIME]
    }

    fn targets(&self) -> Vec<Target> {
        [EXITS, TIME].map(|metric| Target::relative(metric, 1.0, Rival::AnyPeer)).into()
    }

    fn field(&self) -> Field {
        Field::Linux
    }

    fn missing_flag(&self, options: &Options) -> Option<&'static str> {
        options.kernel.is_none().then_some("--kernel")
    }

    fn trial(&self, bench: &Bench, contender: &Contender, _: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let linux = bench.linux.as_ref().context("this needs a kernel")?;
        let image = linux.fresh_root(bench.directory())?;
        let machine = Machine {
            memory_mib: MEMORY_MIB,
            directory: bench.directory(),
            kernel: &linux.kernel,
            initrd: linux.initrd,
            device: Device::Root { image },
            command_line: parameters(program, linux.initrd.is_some()),
        };
        let mut log = tempfile::tempfile()?;
        let mut command = program.vmm.command(&program.binary.path, &machine)?;
        command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log.try_clone()?);

        let mut trace = BootTrace::start()?;
        let vmm = Killed(command.spawn().context("cannot start it")?);
        let time = trace.time_to_mark(PATIENCE)?;
        drop(vmm);
        let Some(time) = time else {
            let mut said = String::new();
            log.rewind().and_then(|()| log.read_to_string(&mut said))?;
            bail!("init did not run: {}", said.lines().last().unwrap_or("nothing was printed"));
        };
        Ok(vec![(EXITS, trace.exits()? as f64), (TIME, time.as_secs_f64() * 1e3)])
    }
}

/// What goes beside, or in place of, the parameters that the VMM gives the kernel by itself.
fn parameters(program: &Program, needs_modules: bool) -> String {
    match (program.vmm, &program.storage) {
        (Vmm::Turnstile(_), _) => String::new(),
        // Its own command line, but for `nomodule`.
        (_, Storage::RootDisk(Parameters::Stock)) if needs_modules => {
            PEER_PARAMETERS.replace("console=ttyS0 quiet", "8250.nr_uarts=0")
        }
        (_, Storage::RootDisk(Parameters::Stock)) => String::new(),
        (_, Storage::RootDisk(Parameters::Tuned)) => format!("{PEER_PARAMETERS} {SHORTCUTS}"),
        (Vmm::Firecracker(..), _) => PEER_PARAMETERS.into(),
        _ => format!("{PEER_PARAMETERS} root=/dev/vda rw"),
    }
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
