//! Processes that start at one moment, and whose lines are timed as they come.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnstile_sys::ChildGuard;

/// Far beyond any start, so that only a hang runs into it.
const PATIENCE: Duration = Duration::from_mins(10);

/// Holds processes back. Spawned one by one, the last would wait for the boots of the first.
pub struct Gate(PipeReader, PipeWriter);

/// It is killed when dropped.
pub struct Process {
    pub id: String,
    lines: Receiver<(Instant, String)>,
    last_lines: Vec<String>,
    _child: ChildGuard,
}

impl Gate {
    pub fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self(reader, writer))
    }

    /// Returns once a shell waits at the gate to become `words`.
    pub fn hold(&self, words: &[String], runtime_dir: &Path) -> io::Result<Process> {
        let (output, writer) = io::pipe()?;
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$; read -r _; exec "$@""#, "sh"]).args(words);
        command.env("XDG_RUNTIME_DIR", runtime_dir);
        command.stdin(self.0.try_clone()?).stdout(writer.try_clone()?).stderr(writer);
        let child = ChildGuard::spawn(command, &[])?;

        let (mut output, mut id) = (BufReader::new(output), String::new());
        output.read_line(&mut id)?;
        let (sender, lines) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut lines = output.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|it| {
                sender.send((Instant::now(), String::from_utf8_lossy(&it).into()))
            })
        })?;
        Ok(Process { id: id.trim().into(), lines, last_lines: Vec::new(), _child: child })
    }

    pub fn open(self) -> Instant {
        let now = Instant::now();
        drop(self.1);
        now
    }
}

impl Process {
    /// When the next line with `text` in it came.
    pub fn wait_for(&mut self, text: &str, stop: Option<BorrowedFd<'_>>) -> io::Result<Instant> {
        let deadline = Instant::now() + PATIENCE;
        let what = loop {
            match self.lines.recv_timeout(Duration::from_secs(1)) {
                Ok((time, line)) if line.contains(text) => return Ok(time),
                Ok((_, line)) => self.last_lines.push(line.trim().into()),
                Err(_) if stop.is_some_and(is_readable) => {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                Err(RecvTimeoutError::Timeout) => break "hung",
                Err(RecvTimeoutError::Disconnected) => break "ended",
            }
        };
        let said = self.last_lines[self.last_lines.len().saturating_sub(8)..].join(" / ");
        Err(io::Error::other(format!("a process {what} before printing `{text}`: {said}")))
    }

    /// In seconds, over all its threads, also those that have ended.
    pub fn cpu_time(&self) -> io::Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id))?;
        // `utime` and `stime`, counted from the end of the name, which may hold spaces.
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11);
        let ticks: f64 = fields.take(2).filter_map(|field| field.parse::<f64>().ok()).sum();
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }
}

fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
