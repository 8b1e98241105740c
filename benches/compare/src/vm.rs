//! A VMM that is running a guest, as a rule the bare-metal one.

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, path};

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use tempfile::NamedTempFile;
use turnstile_bare::step::{Connect, Link, Mount, Open};
use turnstile_bare::stream::GUEST_MAC;
use turnstile_bare::tap::TAP;
use turnstile_bare::{FIRST_BYTE, Line, Step, command_line};
use turnstile_harness::process::{Limits, Process};
use turnstile_harness::vmm::{Device, DiskMode, Machine};
use turnstile_sys::ChildGuard;

use crate::bench::{BARE_GUEST, Bench, IMAGE, QCOW2_IMAGE, SHARE};
use crate::contender::{Attachment, Contender, ShareMode};
use crate::experiment::Trial;

pub const MEMORY_MIB: u64 = 256;

/// The host's end of a vsock device.
pub const VSOCK_SOCKET: &str = "vsock";

/// What Linux prints when it gives up, as it does once its init has failed.
pub const KERNEL_PANIC: &str = "Kernel panic";

/// Within q35's window for PCI memory. The guest puts the disk's BAR here, as qboot assigns none.
const FREE_PCI_ADDRESS: u32 = 0xc000_0000;

/// How long a guest may stay silent, beyond the length of its load.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a server may take to notice that its VMM is gone.
const SERVER_TIMEOUT: Duration = Duration::from_secs(1);

/// What an experiment asks of the machine.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub disk: DiskMode,
    /// Whether a share has a DAX window.
    pub dax: bool,
    /// How a stream reaches the host.
    pub connect: Connect,
}

/// Dropping this kills the VMM, so that none gets to sync the image on its way out.
pub struct Vm {
    vmm: Process<'static>,
    server: Option<ServerProcess>,
    /// What the VMM and the server have written there.
    stderr: NamedTempFile,
    started: Instant,
}

struct ServerProcess(ChildGuard);

impl Vm {
    /// Boots the bare-metal guest, which opens its one device, takes `steps` and halts.
    pub fn start(trial: Trial<'_>, steps: &[Step], setup: Setup) -> Result<Self> {
        let contender = trial.contender;
        let Setup { disk, dax, connect } = setup;
        let (device, open) = match contender.attachment {
            Attachment::Disk | Attachment::Formatted | Attachment::Raw => {
                let image = if disk == DiskMode::Qcow2 { QCOW2_IMAGE } else { IMAGE };
                let open = Open { spare_bar: FREE_PCI_ADDRESS, ..Open::default() };
                (Device::disk(image, disk), Step::Open(open))
            }
            Attachment::Share(_) | Attachment::Served(_) => {
                (share_device(contender, dax), Step::Mount(Mount::default()))
            }
            Attachment::Stream => (stream_device(connect.over), Step::Connect(connect)),
            _ => bail!("the contender has no device for the bare guest"),
        };
        let machine = Machine {
            kernel: BARE_GUEST.into(),
            initrd: None,
            cmdline: command_line(&[&[open], steps, &[Step::Idle]].concat()),
            cpus: 1,
            memory_mib: MEMORY_MIB,
            devices: vec![device],
            ..Machine::default()
        };
        Self::boot(trial, &machine)
    }

    /// Boots any guest, beside the contender's server if it has one.
    pub fn boot(trial: Trial<'_>, machine: &Machine) -> Result<Self> {
        let Trial { bench, contender, .. } = trial;
        let stderr = NamedTempFile::new()?;
        let mut server = None;
        for device in &machine.devices {
            if let Device::Fs { socket, dax } = device
                && let Attachment::Served(kind) = contender.attachment
            {
                remove_socket(bench, socket)?;
                let share = path::absolute(bench.directory().join(SHARE))?;
                let mut command = kind.command(&contender.server_program, socket, &share, *dax);
                command.current_dir(bench.directory()).stdin(Stdio::null()).stdout(Stdio::null());
                let child = command.stderr(stderr.as_file().try_clone()?).spawn();
                server = Some(ServerProcess(child.context("cannot start its server")?.into()));
            }
        }
        Self::spawn_beside(bench, contender.command(bench.directory(), machine)?, server, stderr)
    }

    /// Starts a VMM, or a container, by a command line of the caller's.
    pub fn spawn(bench: &Bench, command: Command) -> Result<Self> {
        Self::spawn_beside(bench, command, None, NamedTempFile::new()?)
    }

    fn spawn_beside(
        bench: &Bench,
        mut command: Command,
        server: Option<ServerProcess>,
        stderr: NamedTempFile,
    ) -> Result<Self> {
        command.stderr(stderr.as_file().try_clone()?);
        let timeout = SILENCE_TIMEOUT + 2 * Duration::from_millis(bench.millis);
        let started = Instant::now();
        let vmm = Process::start_without_fork(command, Limits { timeout, stop: None })?;
        Ok(Self { vmm, server, stderr, started })
    }

    pub fn pid(&self) -> u32 {
        self.vmm.id()
    }

    /// The ID of a server that the VMM did not start.
    pub fn server_pid(&self) -> Option<u32> {
        self.server.as_ref().map(|server| server.0.id())
    }

    /// Waits for the guest's first byte, and returns the time since the VMM was started.
    pub fn time_to_first_byte(&mut self) -> Result<Duration> {
        self.read_until(str::from_utf8(&[FIRST_BYTE])?)?;
        Ok(self.started.elapsed())
    }

    /// Waits for output of any kind, and returns the time since the VMM was started.
    pub fn time_to_output(&mut self) -> Result<Duration> {
        self.vmm.wait_for_output().map_err(|error| self.with_stderr(&format!("{error:#}")))?;
        Ok(self.started.elapsed())
    }

    /// Sends `line` and a newline to the VMM's standard input.
    pub fn send(&mut self, line: &str) {
        self.vmm.send(line);
    }

    /// Ends the input of a command that copies it, and waits for the process to succeed.
    pub fn finish(mut self) -> Result<()> {
        self.vmm.close_input()?;
        let outcome = self.vmm.finish();
        outcome.map(drop).with_context(|| fs::read_to_string(&self.stderr).unwrap_or_default())
    }

    pub fn wait_for(&mut self, wanted: Line<'_>) -> Result<()> {
        self.find(|line| if line == wanted { Some(()) } else { None })
    }

    /// Skips the guest's lines until `pick` takes something from one.
    pub fn find<T>(&mut self, pick: impl Fn(Line<'_>) -> Option<T>) -> Result<T> {
        loop {
            match Line::parse(&self.next_line()?) {
                Ok(Line::Failed(reason)) => bail!("the guest failed: {reason}"),
                Ok(line) if let Some(found) = pick(line) => return Ok(found),
                _ => {}
            }
        }
    }

    pub fn next_line(&mut self) -> Result<String> {
        Ok(self.read_until("\n")?.trim_end().into())
    }

    /// Waits until `descriptor` is readable. Fails if the guest prints `failure` first.
    pub fn wait_for_descriptor(&mut self, descriptor: BorrowedFd<'_>, failure: &str) -> Result<()> {
        let outcome = self.vmm.wait_for_descriptor(descriptor, failure);
        outcome.map_err(|error| self.with_stderr(&format!("{error:#}")))
    }

    fn read_until(&mut self, text: &str) -> Result<String> {
        self.vmm.wait_for(text).map_err(|error| self.with_stderr(&format!("{error:#}")))
    }

    /// The error is one line, for the report.
    fn with_stderr(&self, what: &str) -> anyhow::Error {
        let stderr = fs::read_to_string(&self.stderr).unwrap_or_else(|error| error.to_string());
        anyhow!(what.lines().chain(stderr.lines()).map(str::trim).join(" / "))
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // Killed at once, a server would leave its own children to run into the next trial. If
        // this wait fails, the guard still kills it.
        let _ = self.0.wait_timeout(SERVER_TIMEOUT);
    }
}

/// The directory [`SHARE`], under that tag.
pub fn share_device(contender: &Contender, dax: bool) -> Device {
    let Attachment::Share(mode) = contender.attachment else {
        // The C virtiofsd locks a global file that it names after the socket.
        return Device::Fs { socket: format!("compare-{}.sock", process::id()), dax };
    };
    let window = match (dax, mode) {
        (false, _) => "",
        (true, ShareMode::LazyDax) => ",dax=lazy",
        (true, _) => ",dax",
    };
    let cache = if mode == ShareMode::TimedCache { ",cache=timed" } else { "" };
    Device::Share(format!("{SHARE}={SHARE}{window}{cache}"))
}

pub fn stream_device(link: Link) -> Device {
    match link {
        Link::Net => Device::Net { tap: TAP.into(), mac: GUEST_MAC, ip: None },
        Link::Vsock => Device::Vsock(VSOCK_SOCKET),
    }
}

/// Removes what the last trial's process has left, if it was killed.
pub fn remove_socket(bench: &Bench, name: &str) -> Result<()> {
    match fs::remove_file(bench.directory().join(name)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
