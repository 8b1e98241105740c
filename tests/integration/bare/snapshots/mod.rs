//! Snapshots through the library, on sandboxed VMs in this process.

mod clones;
mod damage;
mod diffs;
mod disks;
mod folders;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, PipeWriter, Write};
use std::path::Path;

use turnstile::{End, Restore, Sandbox, Vm, VmBuilder};
use turnstile_bare::{Step, command_line};
use turnstile_lab::eventually;

use crate::support::*;

const MEMORY_MIB: u64 = 16;

/// A VM whose guest takes a console byte at each [`Step::Wait`].
struct Guest {
    vm: Vm,
    input: PipeWriter,
}

fn builder(scratch: &Scratch, steps: &[Step]) -> VmBuilder {
    let builder = Vm::builder().kernel(scratch.path(KERNEL)).cmdline(command_line(steps));
    builder.memory_mib(MEMORY_MIB).sandbox(Sandbox::On)
}

fn restore(scratch: &Scratch, name: &str) -> Restore {
    let restore = Vm::restore(scratch.path(name)).unwrap().sandbox(Sandbox::On);
    restore.working_set_dir(Some(scratch.path("working-sets")))
}

impl Guest {
    /// Returns once the guest has reached its first wait.
    fn boot(builder: VmBuilder) -> Self {
        let (reader, input) = io::pipe().unwrap();
        let guest = Self { vm: builder.console_input(reader).start().unwrap(), input };
        guest.await_waits(1);
        guest
    }

    fn start(restore: Restore) -> Self {
        let (reader, input) = io::pipe().unwrap();
        Self { vm: restore.console_input(reader).start().unwrap(), input }
    }

    fn waits(&self) -> usize {
        self.vm.console_tail().matches("waiting\n").count()
    }

    fn await_waits(&self, count: usize) {
        eventually("the guest waits", || {
            assert_eq!(self.vm.try_wait(), None, "{}", self.vm.console_tail());
            (self.waits() >= count).then_some(())
        });
    }

    fn release(&self) {
        (&self.input).write_all(b"\n").unwrap();
    }

    /// Lets a waiting guest go on to its next wait.
    fn advance(&self) {
        let waits = self.waits();
        self.release();
        self.await_waits(waits + 1);
    }

    /// Lets a waiting guest go on to its end, and returns what it printed.
    #[track_caller]
    fn finish(&self) -> Console {
        self.release();
        self.await_end()
    }

    #[track_caller]
    fn await_end(&self) -> Console {
        let end = eventually("the guest ends", || self.vm.try_wait());
        assert_eq!(end, End::Reboot, "{}", self.vm.console_tail());
        Console { stdout: self.vm.console_tail(), stderr: String::new() }
    }
}

/// Each file's name and checksum.
fn contents(dir: &Path) -> BTreeMap<String, u32> {
    let file = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.unwrap();
        let checksum = crc32fast::hash(&fs::read(entry.path()).unwrap());
        (entry.file_name().into_string().unwrap(), checksum)
    };
    dir.read_dir().unwrap().map(file).collect()
}
