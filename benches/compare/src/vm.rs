//! A VMM that is running a guest, as a rule the bare-metal one.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{self, Child, ChildStdout, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnstile_bare::step::{Connect, Mount, Open};
use turnstile_bare::{FIRST_BYTE, Line, Step, command_line};

use crate::bench::Bench;
use crate::contender::Program;
use crate::roster::Storage;
use crate::vmm::{Device, DiskMode, FREE_PCI_ADDRESS, MEMORY_MIB, Machine};

/// How long a guest may stay silent, beyond the length of its load.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a server may take to notice that its VMM is gone.
const SERVER_GRACE: Duration = Duration::from_secs(1);

/// What an experiment asks of the machine.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub disk: DiskMode,
    /// Whether a share has a DAX window.
    pub dax: bool,
    /// How a stream reaches the host.
    pub connect: Connect,
}

/// Is killed when dropped, so that no VMM gets to sync the image on its way out.
pub struct Vm {
    child: Child,
    server: Option<ServerProcess>,
    console: ChildStdout,
    unread: Vec<u8>,
    last_line: String,
    complaints: File,
    started: Instant,
    timeout: Timespec,
}

impl Vm {
    /// Boots a guest that opens its one device, takes `steps` and halts.
    pub fn start(bench: &Bench, program: &Program, steps: &[Step], setup: Setup) -> Result<Self> {
        let Setup { disk, dax, connect } = setup;
        let complaints = tempfile::tempfile()?;
        // The C virtiofsd locks a global file that it names after this.
        let socket = &format!("compare-{}.sock", process::id());
        let mut server = None;
        let device = match &program.storage {
            Storage::Disk => Device::Disk { image: file_name(&bench.image.path), mode: disk },
            &Storage::Bundled { lazy_dax } => {
                Device::Share { directory: file_name(&bench.share), dax, lazy_dax }
            }
            Storage::Served((kind, binary)) => {
                let _ = fs::remove_file(bench.directory().join(socket));
                let mut command = kind.command(&binary.path, socket, &bench.share, dax);
                command.current_dir(bench.directory()).stdin(Stdio::null()).stdout(Stdio::null());
                let child = command.stderr(complaints.try_clone()?).spawn();
                server = Some(ServerProcess(child.context("cannot start its server")?));
                Device::Socket { socket, dax }
            }
            Storage::Stream => Device::Stream { over: connect.over },
            Storage::RootDisk(_) | Storage::RootDirectory => bail!("that is for Linux"),
        };
        let open = match device {
            Device::Disk { .. } => {
                Step::Open(Open { spare_bar: FREE_PCI_ADDRESS, ..Open::default() })
            }
            Device::Stream { .. } => Step::Connect(connect),
            _ => Step::Mount(Mount::default()),
        };
        let machine = Machine {
            directory: bench.directory(),
            kernel: file_name(&bench.kernel),
            initrd: None,
            memory_mib: MEMORY_MIB,
            device,
            command_line: command_line(&[&[open], steps, &[Step::Idle]].concat()),
        };
        Self::spawn(bench, program, &machine, server, complaints)
    }

    /// Boots any other guest.
    pub fn boot(bench: &Bench, program: &Program, machine: &Machine<'_>) -> Result<Self> {
        Self::spawn(bench, program, machine, None, tempfile::tempfile()?)
    }

    fn spawn(
        bench: &Bench,
        program: &Program,
        machine: &Machine<'_>,
        server: Option<ServerProcess>,
        complaints: File,
    ) -> Result<Self> {
        let mut command = program.vmm.command(&program.binary.path, machine)?;
        // An input that stays open and silent, like a terminal's.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(complaints.try_clone()?);
        let timeout = (PATIENCE + 2 * Duration::from_millis(bench.millis)).try_into()?;
        let started = Instant::now();
        let mut child = command.spawn().context("cannot start it")?;
        let console = child.stdout.take().expect("it is piped");
        let (unread, last_line) = Default::default();
        Ok(Self { child, server, console, unread, last_line, complaints, started, timeout })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// That of a server that the VMM did not start.
    pub fn server_pid(&self) -> Option<u32> {
        self.server.as_ref().map(|server| server.0.id())
    }

    /// Waits for the guest's first byte, and returns the time since the VMM was started.
    pub fn time_to_first_byte(&mut self) -> Result<Duration> {
        while !self.unread.contains(&FIRST_BYTE) {
            self.receive()?;
        }
        Ok(self.started.elapsed())
    }

    pub fn wait_for(&mut self, wanted: Line<'_>) -> Result<()> {
        self.find(|line| (line == wanted).then_some(()))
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
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let text: Vec<_> = self.unread.drain(..=end).collect();
                self.last_line = String::from_utf8_lossy(&text).trim_end().into();
                return Ok(self.last_line.clone());
            }
            self.receive()?;
        }
    }

    fn receive(&mut self) -> Result<()> {
        if poll(&mut [PollFd::new(&self.console, PollFlags::IN)], Some(&self.timeout))? == 0 {
            return Err(self.failure(&format!("the guest fell silent after {:?}", self.last_line)));
        }
        let mut buffer = [0; 4096];
        match self.console.read(&mut buffer)? {
            0 => return Err(self.failure("it ended early")),
            length => self.unread.extend(&buffer[..length]),
        }
        Ok(())
    }

    /// An error with what the VMM has said.
    pub fn failure(&mut self, what: &str) -> anyhow::Error {
        let mut said = String::new();
        let _ = self.complaints.rewind().and_then(|()| self.complaints.read_to_string(&mut said));
        let words: Vec<_> = said.split_whitespace().collect();
        if words.is_empty() { anyhow!("{what}") } else { anyhow!("{what}: {}", words.join(" ")) }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct ServerProcess(Child);

impl Drop for ServerProcess {
    /// Killing it at once would leave its own children to run into the next trial.
    fn drop(&mut self) {
        let deadline = Instant::now() + SERVER_GRACE;
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).expect("the bench names its files plainly")
}
