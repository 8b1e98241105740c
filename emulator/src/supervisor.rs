//! PID 1 of the emulated host: starts the program and connects it to the machine outside.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, wait};
use turnstile_init::clock::ClockSync;
use turnstile_init::signals;
use turnstile_sys::Context;

use crate::job::{JOB, Job, PROGRAM, SIDE_IN, SIDE_OUT, disk_name, disk_path};
use crate::message::{Control, MAX_MESSAGE, Stream};
use crate::mux::Mux;

/// The target with which kill(2) reaches every process of the emulated host but its PID 1.
const ALL_OTHER_PROCESSES: i32 = -1;
const DEVICE_TIMEOUT: Duration = Duration::from_secs(30);
const SIGNAL_DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns at once, unless this process is the first of an emulated host.
pub(crate) fn supervise_if_first_process() {
    if !getpid().is_init() || !Path::new(JOB).exists() {
        return;
    }
    let (mux, port) = match connect() {
        Ok(connection) => connection,
        // This reaches the kernel's log, and the death of PID 1 ends the emulated host.
        Err(error) => panic!("{error}"),
    };
    if let Err(error) = supervise(&mux, port) {
        report_failure(&mux, &error);
    }
    // The other end stops QEMU when it has all of the output.
    loop {
        thread::park();
    }
}

/// Whether this process is the program that an emulated host was started for.
pub fn is_supervised_program() -> bool {
    getppid().is_some_and(Pid::is_init) && Path::new(JOB).exists()
}

/// On the emulated host, the program's ends of [`Emulator::side_channel`](crate::Emulator::side_channel):
/// what it reads, and what it writes.
pub fn open_side_channel() -> io::Result<(File, File)> {
    Ok((File::open(SIDE_IN)?, File::options().write(true).open(SIDE_OUT)?))
}

fn connect() -> io::Result<(Mux<Control>, File)> {
    let path = wait_for_device("virtio-ports", |_| true).context("find the serial port")?;
    let port = File::options().read(true).write(true).open(path).context("open the serial port")?;
    Ok((Mux::new(port.try_clone().context("duplicate the serial port")?), port))
}

fn supervise(mux: &Mux<Control>, port: File) -> io::Result<()> {
    let job = fs::read(JOB).context("read the job")?;
    let job: Job = serde_json::from_slice(&job).context("parse the job")?;
    for index in 0..job.disks {
        attach_disk(index)?;
    }

    // A program that has no tracefs can still run, and says what it cannot count.
    let _ = mount("tracefs", "/sys/kernel/tracing", "tracefs", MountFlags::empty(), c"");

    // The program's ends stay open here, for it to open by name.
    let (side_in, to_side_in) = io::pipe().context("create a pipe")?;
    let (from_side_out, side_out) = io::pipe().context("create a pipe")?;
    for (path, fd) in [(SIDE_IN, side_in.as_raw_fd()), (SIDE_OUT, side_out.as_raw_fd())] {
        symlink(format!("/proc/1/fd/{fd}"), path).context("make the side channel")?;
    }
    let program = start(&job, mux)?;
    mux.add_sink(Stream::SideIn, to_side_in, drop);
    mux.add_source(Stream::SideOut, from_side_out);
    let receiver = mux.clone();
    let (time_sender, times) = mpsc::channel();
    thread::spawn(move || {
        receiver.receive(port, MAX_MESSAGE, |control| match control {
            Control::Signal(number) => deliver(program, number),
            // The clock's thread has reported why, if it has gone.
            Control::Time(nanoseconds) => drop(time_sender.send(nanoseconds)),
            _ => {}
        })
    });
    let clock_mux = mux.clone();
    thread::spawn(move || {
        if let Err(error) = follow_real_clock(&clock_mux, &times).context("set its clock") {
            report_failure(&clock_mux, &error.into());
        }
    });
    let status = reap_until(program).context("wait for the program")?;

    // What the program left running would keep its output open.
    signals::kill(ALL_OTHER_PROCESSES, libc::SIGKILL)
        .context("end what the program left running")?;
    drop(side_in);
    drop(side_out);
    // What it stored through a mapping of a share or a disk is still in this host's page cache.
    rustix::fs::sync();
    Ok(mux.control(Control::Exited(status)).context("report the exit status")?)
}

fn report_failure(mux: &Mux<Control>, error: &io::Error) {
    // Sending fails only if the port has gone, which ends the run too.
    let _ = mux.control(Control::Failed(error.to_string()));
}

/// The emulated real-time clock has whole seconds, and the emulated processor's clock drifts.
fn follow_real_clock(mux: &Mux<Control>, times: &Receiver<i64>) -> io::Result<()> {
    let ask = || {
        mux.control(Control::AskTime)?;
        times.recv().map_err(io::Error::other)
    };
    ClockSync::start(ask)?.run()
}

/// Gives a disk the path that the program was told.
fn attach_disk(index: usize) -> io::Result<()> {
    let name = disk_name(index);
    let is_wanted =
        |sysfs: &Path| fs::read_to_string(sysfs.join("serial")).is_ok_and(|s| s == name);
    let device = wait_for_device("block", is_wanted).context(format!("find {name}"))?;
    Ok(symlink(device, disk_path(index)).context(format!("link {name}"))?)
}

/// Starts the program with its standard streams on `mux`.
fn start(job: &Job, mux: &Mux<Control>) -> io::Result<Pid> {
    let pipe = || io::pipe().context("create a pipe");
    let (stdin, to_stdin) = pipe()?;
    let (from_stdout, stdout) = pipe()?;
    let (from_stderr, stderr) = pipe()?;
    let stderr =
        if job.joins_output { stdout.try_clone().context("duplicate a pipe")? } else { stderr };
    let program = Command::new(PROGRAM)
        .env_clear()
        .envs(job.env.iter().cloned())
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .spawn()
        .context("start the program")?;

    // Writing comes first: it waits for QEMU to connect the port, where a read would see its end.
    mux.control(Control::Started).context("write to the serial port")?;
    mux.add_sink(Stream::Stdin, to_stdin, drop);
    mux.add_source(Stream::Stdout, from_stdout);
    mux.add_source(Stream::Stderr, from_stderr);
    Ok(Pid::from_child(&program))
}

/// Reaps orphans, as PID 1 must, until `program` ends.
fn reap_until(program: Pid) -> io::Result<i32> {
    loop {
        match rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == program => return Ok(status.as_raw()),
            _ => {}
        }
    }
}

/// Signals the program and lets it take the signal, so that it does not merge with the next one.
fn deliver(program: Pid, number: i32) {
    let Some(signal) = Signal::from_named_raw(number) else { return };
    if kill_process(program, signal).is_ok() {
        let status = format!("/proc/{}/status", program.as_raw_nonzero());
        poll_for(SIGNAL_DELIVERY_TIMEOUT, || match fs::read_to_string(&status) {
            Ok(text) if is_pending(&text, number) => None,
            _ => Some(()),
        });
    }
}

/// Whether a process with this `/proc/PID/status` has yet to take the signal `number`.
fn is_pending(status: &str, number: i32) -> bool {
    status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok())
        .is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}

/// The node of a device in a sysfs class. Drivers announce devices some time after they load.
fn wait_for_device(class: &str, is_wanted: impl Fn(&Path) -> bool) -> io::Result<PathBuf> {
    let find = || {
        let devices = fs::read_dir(Path::new("/sys/class").join(class)).ok()?;
        let device = devices.flatten().find(|device| is_wanted(&device.path()))?;
        Some(Path::new("/dev").join(device.file_name())).filter(|node| node.exists())
    };
    poll_for(DEVICE_TIMEOUT, find).ok_or_else(|| io::ErrorKind::TimedOut.into())
}

/// Repeats `attempt` until it finds something, or for `timeout`.
pub(crate) fn poll_for<T>(timeout: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + timeout;
    loop {
        let found = attempt();
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_signals_are_read_from_the_shared_mask() {
        let status = "SigPnd:\t0000000000000002\nShdPnd:\t0000000000004000\n";
        assert!(is_pending(status, libc::SIGTERM));
        assert!(!is_pending(status, libc::SIGINT));
    }
}
