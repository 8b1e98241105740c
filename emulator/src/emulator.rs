//! Describes one run on the emulated host, and carries it out.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use turnstile_initramfs::Archive;
use turnstile_sys::Context;

use crate::descriptors::{descriptor_set_path, memory_file};
use crate::error::Error;
use crate::job::{JOB, Job, disk_path};
use crate::qemu::Machine;
use crate::session::Session;
use crate::size_watch::SizeWatch;
use crate::stdio::{Blocking, is_same_file};
use crate::{Confinement, Disk, Installation, RunHandle, executable};

/// The modules that every run needs, unless the kernel has them built in.
const MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "virtio_blk", "kvm_amd"];

/// The memory for the emulated host's kernel, its page cache and the program's own code.
const BASE_MEMORY_BYTES: u64 = 384 << 20;

/// QEMU puts the initramfs in the first 2 GiB of memory, beside the kernel.
const MAX_INPUT_MIB: usize = 1536;

/// A run of the calling executable on an emulated host.
///
/// The program's standard output and error are this process's.
pub struct Emulator {
    machine: Machine,
    job: Job,
    session: Session,
    modules: Vec<&'static str>,
    input_files: Vec<(String, Vec<u8>)>,
}

impl Emulator {
    /// A run with no environment and no input, in which the program may use `memory_bytes`. What
    /// the emulated host itself needs is added to that.
    pub fn new(
        installation: Installation,
        confinement: Confinement,
        cpus: u32,
        memory_bytes: u64,
    ) -> Self {
        Self {
            session: Session::new(),
            machine: Machine {
                installation,
                confinement,
                cpus,
                memory_bytes,
                shared_memory: false,
                disks: Vec::new(),
                kernel_parameters: Vec::new(),
                extra_args: Vec::new(),
                extra_descriptors: Vec::new(),
                extra_images: Vec::new(),
            },
            job: Job { joins_output: is_same_file(io::stdout(), io::stderr()), ..Job::default() },
            modules: MODULES.to_vec(),
            input_files: Vec::new(),
        }
    }

    /// Adds to the program's environment.
    pub fn envs(&mut self, vars: impl IntoIterator<Item = (OsString, OsString)>) -> &mut Self {
        self.job.env.extend(vars);
        self
    }

    /// Sets the program's standard input. It is not read until the program has started.
    pub fn stdin(&mut self, stdin: impl AsFd + Send + 'static) -> &mut Self {
        self.session.stdin = Box::new(Blocking(stdin));
        self
    }

    /// Has the kernel load these modules before the program starts.
    pub fn modules(&mut self, names: &[&'static str]) -> &mut Self {
        self.modules.extend(names);
        self
    }

    /// Adds a word to the emulated host's kernel command line.
    pub fn kernel_parameter(&mut self, parameter: impl Into<String>) -> &mut Self {
        self.machine.kernel_parameters.push(parameter.into());
        self
    }

    /// Adds to QEMU's arguments.
    pub fn qemu_args(&mut self, args: impl IntoIterator<Item: Into<OsString>>) -> &mut Self {
        self.machine.extra_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Lets QEMU inherit a descriptor that [`qemu_args`](Self::qemu_args) names by its number.
    pub fn qemu_descriptor(&mut self, descriptor: OwnedFd) -> &mut Self {
        self.machine.extra_descriptors.push(descriptor);
        self
    }

    /// Hands QEMU an image, and returns the file name by which a `-blockdev` opens it.
    pub fn qemu_image(&mut self, image: File) -> String {
        let path = descriptor_set_path(&image);
        self.machine.extra_images.push(image);
        path
    }

    /// Gives the program a file at `path`.
    pub fn input_file(&mut self, path: &str, contents: Vec<u8>) -> &mut Self {
        self.input_files.push((path.to_owned(), contents));
        self
    }

    /// Connects a second input and output, which the program gets from
    /// [`open_side_channel`](crate::open_side_channel).
    pub fn side_channel(
        &mut self,
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
    ) -> &mut Self {
        self.session.side_in = Box::new(input);
        self.session.side_out = Box::new(output);
        self
    }

    /// Attaches a disk, and returns the path of its block device on the emulated host.
    ///
    /// The emulated host's page cache is lost at the end, so writes that must last need `O_DIRECT`
    /// or a flush.
    pub fn disk(&mut self, disk: Disk) -> PathBuf {
        self.machine.disks.push(disk);
        self.job.disks += 1;
        disk_path(self.job.disks - 1).into()
    }

    /// Offers what the vhost-user server at `socket` serves, under the virtio-fs tag `tag`.
    pub fn virtiofs(&mut self, tag: &str, socket: OwnedFd) -> &mut Self {
        // The server maps the emulated host's memory.
        self.machine.shared_memory = true;
        let chardev = format!("socket,id={tag},fd={}", socket.as_raw_fd());
        let device = format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024");
        self.qemu_args(["-chardev", &chardev, "-device", &device]);
        self.qemu_descriptor(socket).modules(&["virtiofs"])
    }

    /// Sets how long output may wait for a reader once the program has ended and a signal has come.
    pub fn stop_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.session.stop_timeout = timeout;
        self
    }

    /// A handle by which other threads signal or abort the run.
    pub fn handle(&self) -> RunHandle {
        self.session.handle.clone()
    }

    /// Boots the emulated host, runs the program and returns how it ended.
    ///
    /// On return the program's output is delivered and QEMU is gone. Output that nobody reads is
    /// given up only after a signal.
    pub fn run(mut self) -> Result<ExitStatus, Error> {
        let (initramfs, initramfs_bytes) = self.take_initramfs()?;
        self.machine.memory_bytes = host_memory(self.machine.memory_bytes, initramfs_bytes);
        let sizes = SizeWatch::start(&self.machine.disks, self.handle())
            .context("watch the sizes of the disks")?;
        let (qemu, port) = self.machine.start(initramfs)?;
        let status = self.session.relay(port);
        sizes.finish()?;
        status.map_err(|reason| Error::Failed { reason, log: qemu.into_log() })
    }

    /// Moves all that the emulated host starts with into a file that has no name.
    fn take_initramfs(&mut self) -> Result<(File, u64), Error> {
        let input_bytes: usize = self.input_files.iter().map(|(_, contents)| contents.len()).sum();
        if input_bytes > MAX_INPUT_MIB << 20 {
            let mib = input_bytes.div_ceil(1 << 20);
            return Err(Error::TooLarge { mib, limit: MAX_INPUT_MIB });
        }
        let modules = self.machine.installation.modules.as_ref();
        let mut archive = Archive::with_init(modules, &self.modules)?;
        executable::pack(&mut archive)?;
        archive.file(JOB, 0o644, &serde_json::to_vec(&self.job).context("encode the job")?);
        for (path, contents) in self.input_files.drain(..) {
            archive.file(path, 0o644, &contents);
        }
        let archive = archive.finish();
        let file = memory_file("initramfs", &archive).context("write the initramfs")?;
        Ok((file, archive.len() as u64))
    }
}

fn host_memory(program_bytes: u64, initramfs_bytes: u64) -> u64 {
    // Page descriptors, page tables and KVM's reverse maps grow with the memory.
    let bookkeeping = program_bytes / 32;
    // The archive is unpacked beside itself, into a file system that may fill half of the memory.
    let files = 3 * initramfs_bytes;
    program_bytes.saturating_add(bookkeeping + files + BASE_MEMORY_BYTES)
}
