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
use turnstile_sys::{descriptors, frame};

use super::mounts::WritableMounts;
use super::protocol::{DATA, ERRORS, ProcessConfig, ProcessEvent};
use super::relay::Streams;
use super::{bundle, cgroup, runtime, signals};
use crate::rpc;

pub fn serve(config: &ProcessConfig, input: File) -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let _registration = signals::register_process_agent()?;
    let scratch = PathBuf::from(format!("/run/process-agent-{}", process::id()));
    let started = WritableMounts::open(&config.writable_mounts)
        .and_then(|mounts| Ok((start(config, &scratch)?, mounts)));
    // The directory is missing if the start has failed early.
    let _ = fs::remove_dir_all(scratch);
    rpc::reply(io::stderr(), started.as_ref().map(|((pid, _), _)| pid.as_raw_nonzero().get()))?;
    let Ok(((pid, streams), mounts)) = started else { return Ok(()) };

    let ended = pidfd_open(pid, PidfdFlags::empty())?;
    // The container's first process reports the kills of all.
    let memory_events = match config.exec {
        Some(_) => None,
        None => File::open(cgroup(&config.container).join("memory.events")).ok(),
    };
    let end = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            watch(&ended, memory_events.as_ref())?;
            report_end(pid, mounts)
        });
        // If the shim has stopped listening, the process gets a broken pipe.
        streams.relay(input, &ended)?;
        watcher.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    })?;
    let mut output = io::stdout();
    if let ProcessEvent::SyncFailed(cause) = end {
        let kind = if config.has_terminal { DATA } else { ERRORS };
        frame::send_bytes(&mut output, &[&[kind], format!("turnstile: {cause}\n").as_bytes()])?;
    }
    frame::send_bytes(&mut output, &[])?;
    Ok(output.flush()?)
}

fn start(config: &ProcessConfig, scratch: &Path) -> Result<(Pid, Streams)> {
    fs::create_dir(scratch)?;
    let [pid_file, process_file, socket] = ["pid", "process", "console"].map(|it| scratch.join(it));
    let verb = if config.exec.is_some() { "exec" } else { "create" };
    let mut command = runtime(verb, config.oom_score_adj);
    match &config.exec {
        Some(process) => {
            fs::write(&process_file, process)?;
            command.arg("--detach").arg("--process").arg(process_file)
        }
        None => command.arg("--bundle").arg(bundle(&config.container)),
    };
    let mut console = None;
    if config.has_terminal {
        console = Some(UnixListener::bind(&socket)?);
        command.arg("--console-socket").arg(socket);
        if config.exec.is_some() {
            command.arg("--tty");
        }
    }
    command.arg("--pid-file").arg(&pid_file).arg(&config.container);

    // The process inherits these from the runtime, unless it has a terminal.
    let (stdin, input) = io::pipe()?;
    let (output, stdout) = io::pipe()?;
    let (mut errors, stderr) = io::pipe()?;
    let stdin = if config.has_stdin { stdin.into() } else { Stdio::null() };
    let status = command.stdin(stdin).stdout(stdout).stderr(stderr).status();
    drop(command);
    if !status.context("cannot run the OCI runtime")?.success() {
        let mut reason = Vec::new();
        rustix::io::ioctl_fionbio(&errors, true)?;
        // The read ends in `WouldBlock` if a child of the runtime still has the pipe.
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
        // The count is read at the end too, since a kill may have caused it.
        if let Some(now) = memory_events.and_then(count_kills).filter(|now| *now > kills) {
            kills = now;
            frame::send(io::stderr(), &ProcessEvent::OutOfMemory)?;
        }
    }
    Ok(())
}

fn report_end(pid: Pid, mounts: WritableMounts) -> Result<ProcessEvent> {
    // The sync comes before the reaping, so that the ID is not reused while the shim may signal it.
    let synced = mounts.sync();
    let (_, status) =
        retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?.context("no status")?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    let report = match synced {
        Ok(()) => ProcessEvent::Exited(code.context("no status")?.try_into()?),
        Err(error) => ProcessEvent::SyncFailed(format!("{error:#}")),
    };
    frame::send(io::stderr(), &report)?;
    Ok(report)
}

fn count_kills(memory_events: &File) -> Option<u64> {
    let mut text = [0; 512];
    let len = memory_events.read_at(&mut text, 0).ok()?;
    let mut lines = str::from_utf8(&text[..len]).ok()?.lines();
    lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
}
