//! A guest whose command is a shell, so that all it is asked comes after its devices are usable.

use std::ffi::OsStr;
use std::ops::Range;
use std::process::Command;

use serde_json::Value;
use turnstile_lab::{Output, Process};

use super::{MEMORY_MIB, hex};
use crate::bare::Socket;
use crate::guests::cached;

/// A `turnstile` command line, on a root that has BusyBox and fio.
pub struct Vm(Command);

impl Vm {
    pub fn new() -> Self {
        Self::under(&[])
    }

    /// Has `wrapper`, a program and its arguments, run Turnstile.
    pub fn under(wrapper: &[&str]) -> Self {
        Self::build(wrapper, MEMORY_MIB)
    }

    /// Turnstile may pin only so much, and cannot raise that limit.
    pub fn with_memlock_kib(kib: u64) -> Self {
        let limit = format!("--memlock={}", kib << 10);
        Self::under(&["prlimit", &limit, "setpriv", "--bounding-set=-ipc_lock,-sys_resource"])
    }

    pub fn with_memory(mebibytes: u64) -> Self {
        Self::build(&[], mebibytes)
    }

    fn build(wrapper: &[&str], mebibytes: u64) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper).arg(env!("CARGO_BIN_EXE_turnstile")).arg("--ephemeral");
        Self(command).flag("--rootfs", cached("root/ext4")).flag("--memory", mebibytes.to_string())
    }

    pub fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.arg(name).arg(value);
        self
    }

    pub fn device(self, value: impl AsRef<OsStr>) -> Self {
        self.flag("--device", value)
    }

    pub fn generic_kernel(self) -> Self {
        self.flag("--kernel", super::generic_kernel())
    }

    /// Puts the modules of that kernel in `/mnt/modules/RELEASE`.
    pub fn share_modules(self) -> Self {
        self.flag("--share", format!("modules={},ro", cached("generic/lib/modules").display()))
    }

    pub fn start(mut self) -> Guest {
        Guest { process: Process::spawn(self.0.args(["--", "sh"])) }
    }

    /// Starts the guest, and waits for its shell.
    #[track_caller]
    pub fn boot(self) -> Guest {
        let mut guest = self.start();
        guest.run("true");
        guest
    }

    /// Checks that Turnstile fails without running the command, and that it says all of `words`.
    #[track_caller]
    pub fn assert_fails_with(mut self, words: &[&str]) {
        let output = Process::run(self.0.args(["--", "echo", "ran"])).assert_code(125);
        assert_eq!(output.stdout, "");
        for word in words {
            assert!(output.stderr.contains(word), "no {word:?} in: {}", output.stderr);
        }
    }
}

/// A running guest, which is killed with SIGKILL when dropped.
pub struct Guest {
    pub process: Process,
}

impl Guest {
    /// Runs a line of shell that must succeed, and returns what it printed, trimmed.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.begin(line);
        self.result()
    }

    /// The first half of [`Self::run`].
    #[track_caller]
    pub fn begin(&mut self, line: &str) {
        self.process.send(format!("(set -e; {line}) </dev/null 2>&1; echo \"<end $?>\"\n"));
    }

    /// The second half.
    #[track_caller]
    pub fn result(&mut self) -> String {
        let output = self.process.wait_for("<end ");
        assert_eq!(self.process.wait_for(">\n"), "0", "the guest's shell failed:\n{output}");
        output.trim().to_owned()
    }

    /// Has fio write 4 KiB blocks to `mebibytes` of the first NVMe disk, and check them.
    #[track_caller]
    pub fn verify_disk(&mut self, mebibytes: Range<u32>) {
        self.begin_verifying_disk(mebibytes);
        self.result();
    }

    #[track_caller]
    pub fn begin_verifying_disk(&mut self, Range { start, end }: Range<u32>) {
        self.begin(&format!(
            "fio --name=verify --filename=/dev/nvme0n1 --offset={start}M --size={}M --direct=1 \
             --rw=randwrite --ioengine=libaio --iodepth=8 --verify=crc32c --verify_fatal=1 \
             --verify_state_save=0 --randrepeat=0",
            end - start
        ));
    }

    /// A quicker check than fio's: random bytes come back from `disk` as they went, by DMA.
    #[track_caller]
    pub fn assert_disk_works(&mut self, disk: &str) {
        self.run(&format!(
            "test -b /dev/{disk}; head -c 65536 /dev/urandom > /tmp/sent; \
             dd if=/tmp/sent of=/dev/{disk} bs=64k oflag=direct; \
             dd if=/dev/{disk} bs=64k count=1 iflag=direct | cmp - /tmp/sent"
        ));
    }

    /// The directories in sysfs of the functions with these IDs, in the order of their addresses.
    #[track_caller]
    pub fn functions(&mut self, ids: &str) -> Vec<String> {
        let files = self.run(&format!("grep -l PCI_ID={ids} /sys/bus/pci/devices/*/uevent"));
        files.lines().map(|file| file.replace("/uevent", "")).collect()
    }

    /// Where the guest's kernel has found a BAR of `function`.
    #[track_caller]
    pub fn bar(&mut self, function: &str, index: usize) -> Range<u64> {
        let resources = self.run(&format!("cat {function}/resource"));
        let fields: Vec<_> = resources.lines().nth(index).unwrap().split(' ').map(hex).collect();
        fields[0]..fields[1] + 1
    }

    /// Reads 32 bits at a physical address.
    #[track_caller]
    pub fn peek(&mut self, address: u64) -> u64 {
        hex(&self.run(&format!("devmem {address:#x} 32")))
    }

    #[track_caller]
    pub fn poke(&mut self, address: u64, value: u64) {
        self.run(&format!("devmem {address:#x} 32 {value:#x}"));
    }

    /// The statistics so far.
    pub fn stats(&self) -> Value {
        serde_json::from_str(&Socket::of(&self.process).get("/stats").1).unwrap()
    }

    /// Ends the shell, and with it the run, which must succeed.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.process.close_stdin();
        self.process.finish().assert_code(0)
    }
}

/// The figure at a JSON pointer.
#[track_caller]
pub fn count(stats: &Value, pointer: &str) -> u64 {
    let Some(count) = stats.pointer(pointer).and_then(Value::as_u64) else {
        panic!("no {pointer} in {stats}");
    };
    count
}
