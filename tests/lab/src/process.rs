//! A command under test. Whatever goes wrong is a panic that shows what the command printed.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use turnstile_sys::ChildGuard;

use crate::Terminal;
use crate::capture::Capture;

/// The limit of each wait. Only a hang should reach it, even under emulation on a busy machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A running command, which is killed when dropped.
pub struct Process {
    child: ChildGuard,
    description: String,
    stdin: Option<Box<dyn Write + Send>>,
    stdout: Capture,
    stderr: Capture,
    timeout: Duration,
}

/// How a command ended, and all that it printed.
#[derive(Debug)]
pub struct Output {
    /// The exit status.
    pub status: ExitStatus,
    /// The standard output, with bytes that are not UTF-8 replaced.
    pub stdout: String,
    /// The standard error, with bytes that are not UTF-8 replaced.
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
        unsafe { command.pre_exec(restore_default_signals) };
        let spawned = command.stdin(stdin).stdout(stdout).stderr(Stdio::piped()).spawn();
        // `command` would otherwise keep the child's ends of its streams open.
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let mut child = match spawned {
            Ok(child) => ChildGuard::from(child),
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
        process.stdout =
            Capture::start(terminal.screen(process.child.pidfd().expect("open a pidfd")));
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

    /// Waits for `text` on standard error, as [`wait_for`](Self::wait_for) does on standard output.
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
        if !matches!(self.child.signal(signal), Ok(true)) {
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
        let Ok(Some(status)) = self.child.wait_timeout(self.timeout) else {
            self.fail("did not end in time");
        };
        let deadline = self.deadline();
        if !(self.stdout.finish(deadline) && self.stderr.finish(deadline)) {
            self.fail("left a process behind that holds its output open");
        }
        Output { status, stdout: self.stdout.text(), stderr: self.stderr.text() }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    #[track_caller]
    fn fail(&mut self, what: &str) -> ! {
        // A process that is dying has often not yet said why.
        let status = match self.wait_briefly(Duration::from_millis(500)) {
            Some(status) => status.to_string(),
            None => {
                // SIGTERM makes `turnstile` show the console of a guest that hangs at boot. The test
                // fails whether or not the signal arrives.
                let _ = self.child.signal(Signal::TERM);
                self.wait_briefly(Duration::from_secs(15));
                "still running, and sent SIGTERM".into()
            }
        };
        let output = transcript(&self.stdout.text(), &self.stderr.text());
        panic!("{} {what}; {status}\n{output}", self.description);
    }

    /// Gives the process `grace` to close its standard error and end.
    fn wait_briefly(&mut self, grace: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + grace;
        self.stderr.finish(deadline);
        self.child.wait_timeout(deadline.saturating_duration_since(Instant::now())).ok()?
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
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEFAULT_TIMEOUT;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(POLL_INTERVAL);
    }
}

/// Under `nohup`, or in a script's background, the tests inherit that these are ignored.
fn restore_default_signals() -> io::Result<()> {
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
