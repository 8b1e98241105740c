//! The emulated machine: QEMU's command line, and its process.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use turnstile_sys::sandbox::QemuSandbox;
use turnstile_sys::{ChildGuard, Context};

use crate::descriptors::descriptor_path;
use crate::error::Error;
use crate::job::disk_name;
use crate::{Confinement, Disk, EMULATED_MARK, Installation, confinement, plugin, tsc};

const KERNEL_PARAMETERS: &[&str] = &[
    EMULATED_MARK,
    "console=ttyS0",
    "quiet",
    // The next two parameters and `-no-reboot` make a crash end QEMU instead of leaving it hung.
    "oops=panic",
    "panic=-1",
    // The rest saves time. QEMU is the boundary here, so the kernel's own defences add nothing.
    "mitigations=off",
    "init_on_alloc=0",
    "rodata=off",
    "audit=0",
    "cryptomgr.notests",
    // A busy machine makes the emulated clocks seem to disagree.
    "no_timer_check",
    "tsc=reliable",
];

/// Disks fill PCI slots from here, eight to a slot, clear of those that QEMU assigns by itself.
const FIRST_DISK_SLOT: usize = 8;
const LOG_BYTES_KEPT: usize = 8 << 10;

/// What the emulated host is made of.
pub(crate) struct Machine {
    pub installation: Installation,
    pub confinement: Confinement,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub shared_memory: bool,
    pub disks: Vec<Disk>,
    pub kernel_parameters: Vec<String>,
    pub extra_args: Vec<OsString>,
    pub extra_descriptors: Vec<OwnedFd>,
    pub extra_images: Vec<File>,
}

/// A running QEMU, which is killed when dropped.
pub(crate) struct Qemu {
    process: ChildGuard,
    log: JoinHandle<Vec<u8>>,
}

impl Machine {
    /// Boots the machine, and returns this end of the serial port that leads to its supervisor.
    pub fn start(self, initramfs: File) -> Result<(Qemu, UnixStream), Error> {
        let (port, far_end) = UnixStream::pair().context("create a socket pair")?;
        let (log, log_writer) = io::pipe().context("create a pipe")?;
        let qemu = &self.installation.qemu;
        let kernel_path = &self.installation.kernel;
        let kernel = File::open(kernel_path).context(format!("open {}", kernel_path.display()))?;
        let sandbox =
            self.confinement.sandbox(&qemu.path, kernel_path).context("make QEMU's sandbox")?;
        let has_landlock = sandbox.as_ref().is_some_and(QemuSandbox::restricts_paths);
        self.confinement.check(has_landlock, qemu.loads_plugin)?;

        let mut command = self.command(&kernel, &initramfs, &far_end);
        command.stdin(Stdio::null());
        command.stdout(log_writer.try_clone().context("duplicate a pipe")?).stderr(log_writer);

        let mut shared = vec![kernel.as_fd(), initramfs.as_fd(), far_end.as_fd()];
        shared.extend(self.images());
        shared.extend(self.extra_descriptors.iter().map(AsFd::as_fd));
        let mut plugin_files = Vec::new();
        if qemu.loads_plugin {
            let filter = sandbox.as_ref().and_then(QemuSandbox::filter_once_started);
            plugin_files = plugin::add_to(&mut command, filter).context("write QEMU's plug-in")?;
        }
        shared.extend(plugin_files.iter().map(AsFd::as_fd));
        log::debug!("starting {command:?} with confinement {:?}", self.confinement);
        let process = confinement::spawn(command, &shared, sandbox)
            .context(format!("start {}", qemu.path.display()))?;
        Ok((Qemu { process, log: thread::spawn(|| keep_tail(log)) }, port))
    }

    fn images(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let disks = self.disks.iter().flat_map(Disk::layers);
        disks.map(AsFd::as_fd).chain(self.extra_images.iter().map(AsFd::as_fd))
    }

    fn command(&self, kernel: &File, initramfs: &File, port: &UnixStream) -> Command {
        let mut qemu = Command::new(&self.installation.qemu.path);
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        qemu.args(["-machine", "q35,memory-backend=ram,sata=off,smbus=off,smm=off,vmport=off"]);
        qemu.args(["-accel", "tcg", "-smp", &self.cpus.to_string()]);
        qemu.args(["-cpu", &self.installation.qemu.processor()]);
        for image in self.images() {
            qemu.args(["-add-fd", &format!("fd={0},set={0}", image.as_raw_fd())]);
        }

        let size = format!("{}M", self.memory_bytes.div_ceil(2 << 20) * 2);
        let backend = if self.shared_memory { "memfd,share=on" } else { "ram,reserve=off" };
        let memory = format!("memory-backend-{backend},id=ram,size={size}");
        qemu.args(["-m", &size, "-object", &memory]);

        let tsc_rate = format!("tsc_early_khz={}", tsc::khz());
        let added = [&tsc_rate].into_iter().chain(&self.kernel_parameters).map(String::as_str);
        let cmdline: Vec<_> = KERNEL_PARAMETERS.iter().copied().chain(added).collect();
        qemu.args(["-kernel", &descriptor_path(kernel)]);
        qemu.args(["-initrd", &descriptor_path(initramfs), "-append", &cmdline.join(" ")]);

        qemu.args(["-serial", "stdio"]);
        // The extra arguments may include an IOMMU, which must come before the other PCI devices.
        qemu.args(&self.extra_args);
        qemu.args(["-chardev", &format!("socket,id=link,fd={}", port.as_raw_fd())]);
        qemu.args(["-device", "virtio-serial-pci,max_ports=2"]);
        qemu.args(["-device", "virtserialport,chardev=link"]);

        for (index, disk) in self.disks.iter().enumerate() {
            let name = disk_name(index);
            let address = format!("{:x}.{}", FIRST_DISK_SLOT + index / 8, index % 8);
            qemu.args(["-blockdev", &disk.backend(&name), "-device"]);
            qemu.arg(format!("{},addr={address},multifunction=on", disk.frontend(&name)));
        }
        qemu
    }
}

impl Qemu {
    /// Kills QEMU, and returns the last that it and the emulated host's kernel said.
    pub fn into_log(self) -> String {
        drop(self.process);
        let log = self.log.join().unwrap_or_default();
        String::from_utf8_lossy(&log).replace('\r', "").trim().to_owned()
    }
}

fn keep_tail(mut log: PipeReader) -> Vec<u8> {
    let mut tail = Vec::new();
    while log.by_ref().take(LOG_BYTES_KEPT as u64).read_to_end(&mut tail).is_ok_and(|n| n > 0) {
        tail.drain(..tail.len().saturating_sub(LOG_BYTES_KEPT));
    }
    tail
}
