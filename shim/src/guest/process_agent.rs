//! Has the runtime make one process, adopts it, and reports its end.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, WaitOptions, getpid, pidfd_open, set_child_subreaper, waitpid,
};
use turnstile_sys::descriptors;

use super::mounts::WritableMounts;
use super::relay::Streams;
use super::{Launch, Report, bundle, cgroup, runtime, signals};
use crate::rpc::{self, Kind};

pub fn serve(launch: &Launch, input: File) -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let _registration = signals::register_monitor()?;
    let scratch = PathBuf::from(format!("/run/monitor-{}", process::id()));
    let launched = WritableMounts::open(&launch.writable_mounts).and_then(|mounts| {
        fs::create_dir(&scratch)?;
        Ok((start(launch, &scratch)?, mounts))
    });
    let _ = fs::remove_dir_all(scratch);
    rpc::answer(io::stderr(), launched.as_ref().map(|((pid, _), _)| pid.as_raw_nonzero().get()))?;
    let Ok(((pid, streams), mounts)) = launched else { return Ok(()) };

    let ended = pidfd_open(pid, PidfdFlags::empty())?;
    let events = cgroup(&launch.container).join("memory.events");
    let events = launch.exec.is_none().then(|| File::open(events).ok()).flatten();
    let (relayed, report) = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            watch(&ended, events.as_ref())?;
            report_end(pid, mounts)
        });
        // If the shim has stopped listening, the process gets a broken pipe.
        let relayed = streams.relay(input, &ended);
        (relayed, watcher.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)))
    });
    relayed?;
    let mut output = io::stdout();
    if let Report::SyncFailed(cause) = report? {
        let kind = if launch.has_terminal { Kind::Data } else { Kind::Errors };
        rpc::send_frame(&mut output, kind, format!("turnstile: {cause}\n").as_bytes())?;
    }
    rpc::send(&mut output, &())?;
    Ok(output.flush()?)
}

fn start(launch: &Launch, scratch: &Path) -> Result<(Pid, Streams)> {
    let [pid_file, process_file, socket] = ["pid", "process", "console"].map(|it| scratch.join(it));
    let mut command = runtime(if launch.exec.is_some() { "exec" } else { "create" });
    match &launch.exec {
        Some(process) => {
            fs::write(&process_file, process.to_string())?;
            command.arg("--detach").arg("--process").arg(process_file)
        }
        None => command.arg("--bundle").arg(bundle(&launch.container)),
    };
    let console = launch.has_terminal.then(|| UnixListener::bind(&socket)).transpose()?;
    if console.is_some() {
        command.arg("--console-socket").arg(socket).args(launch.exec.as_ref().map(|_| "--tty"));
    }
    command.arg("--pid-file").arg(&pid_file).arg(&launch.container);

    // The process inherits these from the runtime, unless it has a terminal.
    let ((stdin, input), (output, stdout), (mut errors, stderr)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    let stdin = if launch.has_stdin { stdin.into() } else { Stdio::null() };
    let status = command.stdin(stdin).stdout(stdout).stderr(stderr).status();
    drop(command);
    if !status.context("cannot run the OCI runtime")?.success() {
        let mut reason = Vec::new();
        rustix::io::ioctl_fionbio(&errors, true)?;
        let _ = errors.read_to_end(&mut reason);
        bail!("{}", String::from_utf8_lossy(&reason).trim_end());
    }
    let pid = Pid::from_raw(fs::read_to_string(pid_file)?.trim().parse()?).context("no process")?;
    let streams = match console {
        Some(console) => {
            let [terminal] = descriptors::receive_exactly(&console.accept()?.0)?;
            Streams::of_terminal(terminal)?
        }
        None => Streams::of_pipes(input, output, errors),
    };
    Ok((pid, streams))
}

/// Reports each kill for want of memory, until the process has ended.
fn watch(ended: &OwnedFd, memory_events: Option<&File>) -> Result<()> {
    let mut kills = 0;
    let mut has_ended = false;
    while !has_ended {
        let mut sources = vec![PollFd::new(ended, PollFlags::IN)];
        sources.extend(memory_events.map(|events| PollFd::new(events, PollFlags::PRI)));
        retry_on_intr(|| poll(&mut sources, None))?;
        has_ended = !sources[0].revents().is_empty();
        // Also at the end, since that may be the kill.
        if let Some(now) = memory_events.and_then(count_kills).filter(|now| *now > kills) {
            kills = now;
            rpc::send(io::stderr(), &Report::OutOfMemory)?;
        }
    }
    Ok(())
}

fn report_end(pid: Pid, mounts: WritableMounts) -> Result<Report> {
    // Before the process is reaped, so that its ID stays its own while the shim may signal it.
    let synced = mounts.sync();
    let (_, status) =
        retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?.context("no status")?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    let report = match synced {
        Ok(()) => Report::Exited(code.context("no status")?.try_into()?),
        Err(error) => Report::SyncFailed(format!("{error:#}")),
    };
    rpc::send(io::stderr(), &report)?;
    Ok(report)
}

fn count_kills(memory_events: &File) -> Option<u64> {
    let mut text = [0; 512];
    let len = memory_events.read_at(&mut text, 0).ok()?;
    let mut lines = str::from_utf8(&text[..len]).ok()?.lines();
    lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
}
