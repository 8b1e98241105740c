//! A command under test. Whatever goes wrong is a panic that shows what the command printed.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::Terminal;
use crate::capture::Capture;

/// For each wait. Only a hang should reach it, even under emulation on a busy machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A running command, which is killed when dropped.
pub struct Process {
    child: Child,
    description: String,
    stdin: Option<Box<dyn Write + Send>>,
    stdout: Capture,
    stderr: Capture,
    timeout: Duration,
}

/// How a command ended, and all that it printed.
#[derive(Debug)]
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output, with bytes that are not UTF-8 replaced.
    pub stdout: String,
    /// Its standard error, likewise.
    pub stderr: String,
}

impl Process {
    /// Runs `command` to its end, with no input.
    #[track_caller]
    pub fn run(command: &mut Command) -> Output {
        Self::spawn_with(command, Stdio::null(), Stdio::piped()).finish()
    }

    /// Starts `command` with pipes as its standard streams.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, Stdio::piped(), Stdio::piped())
    }

    /// Starts `command` with this input and output. Each can be driven if it is `Stdio::piped()`.
    #[track_caller]
    pub fn spawn_with(
        command: &mut Command,
        stdin: impl Into<Stdio>,
        stdout: impl Into<Stdio>,
    ) -> Self {
        let description = format!("{command:?}");
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(heed_signals) };
        let spawned = command.stdin(stdin).stdout(stdout).stderr(Stdio::piped()).spawn();
        // `command` would otherwise keep the child's ends of its streams open.
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let mut child = match spawned {
            Ok(child) => child,
            Err(error) => panic!("cannot start {description}: {error}"),
        };
        Self {
            description,
            stdin: child.stdin.take().map(|pipe| Box::new(pipe) as _),
            stdout: capture(child.stdout.take()),
            stderr: capture(child.stderr.take()),
            timeout: DEFAULT_TIMEOUT,
            child,
        }
    }

    /// Starts `command` in the foreground of `terminal`, which is its input and output. Its standard
    /// error is still collected apart.
    #[track_caller]
    pub fn spawn_on(terminal: &Terminal, command: &mut Command) -> Self {
        terminal.control(command);
        let mut process = Self::spawn_with(command, terminal.device(), terminal.device());
        process.stdin = Some(Box::new(terminal.keyboard()));
        process.stdout = Capture::start(terminal.screen(process.pid()));
        process
    }

    /// Sets how long each wait may take, in place of three minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for `text` on standard output, after what the last call found. Returns what came between.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        match self.stdout.find(text, self.deadline()) {
            Ok(between) => between,
            Err(cause) => self.fail(&format!("did not print {text:?} ({cause})")),
        }
    }

    /// As [`wait_for`](Self::wait_for), on standard error.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> String {
        match self.stderr.find(text, self.deadline()) {
            Ok(between) => between,
            Err(cause) => self.fail(&format!("did not print {text:?} on stderr ({cause})")),
        }
    }

    /// Types `input`.
    #[track_caller]
    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        match self.stdin.as_mut().map(|stdin| stdin.write_all(input.as_ref())) {
            Some(Ok(())) => {}
            Some(Err(error)) => self.fail(&format!("took no input ({error})")),
            None => self.fail("has no input to type on"),
        }
    }

    /// Ends the input, if it is a pipe.
    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    /// Sends a signal to the process alone.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        if !self.is_running() || kill_process(self.pid(), signal).is_err() {
            self.fail(&format!("ended before {signal:?}"));
        }
    }

    /// Sends a signal to each child and then to the process, as a service manager does to all of a
    /// service. Returns the number of children.
    #[track_caller]
    pub fn signal_with_children(&mut self, signal: Signal) -> usize {
        let parent = format!("PPid:\t{}\n", self.id());
        let mut children = 0;
        for entry in fs::read_dir("/proc").expect("list the processes").flatten() {
            let status = fs::read_to_string(entry.path().join("status")).unwrap_or_default();
            let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
            if let Some(pid) = pid
                && status.contains(&parent)
            {
                kill_process(pid, signal).expect("signal a child");
                children += 1;
            }
        }
        self.signal(signal);
        children
    }

    /// Whether the process has yet to end.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the process and its output to end. Its input stays open meanwhile.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let deadline = self.deadline();
        let Some(status) = poll_until(deadline, || self.child.try_wait().ok().flatten()) else {
            self.fail("did not end in time");
        };
        let deadline = self.deadline();
        if !(self.stdout.finish(deadline) && self.stderr.finish(deadline)) {
            self.fail("left a process behind that holds its output open");
        }
        Output { status, stdout: self.stdout.text(), stderr: self.stderr.text() }
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    #[track_caller]
    fn fail(&mut self, what: &str) -> ! {
        // A process that is dying has often not yet said why.
        let status = match self.last_words(Duration::from_millis(500)) {
            Some(status) => status.to_string(),
            None => {
                // Stopped so, `turnstile` shows the console of a guest that hangs at boot.
                let _ = kill_process(self.pid(), Signal::TERM);
                self.last_words(Duration::from_secs(15));
                "still running, and sent SIGTERM".into()
            }
        };
        let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
        panic!("{} {what}; {status}\n{}", self.description, transcript(&stdout, &stderr));
    }

    /// Gives the process `grace` to close its standard error and end.
    fn last_words(&mut self, grace: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + grace;
        self.stderr.finish(deadline);
        poll_until(deadline, || self.child.try_wait().ok().flatten())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    /// Panics, showing all the output, unless the command exited with `code`.
    #[track_caller]
    pub fn assert_code(self, code: i32) -> Self {
        let Self { status, stdout, stderr } = &self;
        assert!(
            status.code() == Some(code),
            "expected {code}, got {status}\n{}",
            transcript(stdout, stderr)
        );
        self
    }
}

/// Repeats `attempt` until it gives something. Panics, naming `what`, after three minutes.
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll_until(Instant::now() + DEFAULT_TIMEOUT, attempt) {
        Some(found) => found,
        None => panic!("timed out waiting until {what}"),
    }
}

fn poll_until<T>(deadline: Instant, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        let found = attempt();
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Under `nohup`, or in a script's background, the tests inherit that these are ignored.
fn heed_signals() -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    Ok(())
}

fn capture(pipe: Option<impl Read + Send + 'static>) -> Capture {
    pipe.map_or_else(|| Capture::start(io::empty()), Capture::start)
}

fn transcript(stdout: &str, stderr: &str) -> String {
    const SHOWN_BYTES: usize = 32 << 10;
    let tail = |text: &str| {
        text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN_BYTES))..].to_owned()
    };
    format!("--- stdout\n{}\n--- stderr\n{}", tail(stdout), tail(stderr))
}
