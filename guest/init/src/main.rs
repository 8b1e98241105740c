//! Turnstile's PID 1: sets the guest up, and then serves the host or starts an init or a shell.

mod agent;
mod background;
mod button;
mod children;
mod cmdline;
mod host_clock;
mod hosts;
mod image_init;
mod last_sync;
mod lock_waits;
mod modules;
mod monitor;
mod mount_points;
mod mounts;
mod network;
mod passthrough;
mod power;
mod root;
mod shadow;
mod shell;
mod sys;
mod sysfs;

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use turnstile_init::setup::Setup;
use turnstile_init::{layout, protocol};

use background::Place;
use button::Button;
use cmdline::Cmdline;
use mount_points::MountPoints;
use power::End;

fn main() -> ExitCode {
    let Err(error) = boot();
    warn(&error);
    // The kernel panics when PID 1 exits, and drops what the console has yet to send.
    sys::drain_console();
    ExitCode::FAILURE
}

fn boot() -> Result<Infallible> {
    ensure!(rustix::process::getpid().is_init(), "this program runs only as a guest's PID 1");
    mounts::mount_kernel_file_systems()?;
    modules::load_list(layout::BOOT_LIST);
    if Path::new(layout::STAGE2).exists() {
        let error = Command::new(layout::STAGE2).args(env::args_os().skip(1)).exec();
        return Err(error).context(format!("cannot run {}", layout::STAGE2));
    }

    let cmdline = fs::read("/proc/cmdline").context("cannot read /proc/cmdline")?;
    let cmdline = Cmdline::parse(&String::from_utf8_lossy(&cmdline));
    monitor::identify(&cmdline);
    let read_setup = |file| protocol::receive(file, protocol::HOST_LIMIT);
    let setup = File::open(layout::SETUP).map_or(Ok(Setup::default()), read_setup);
    let setup = setup.context("cannot read the set-up")?;
    let mut points = MountPoints::default();
    if setup.agent {
        best_effort(host_clock::follow(Place::Thread));
        let entered = enter_root(&cmdline, &setup, &mut points);
        best_effort(lock_waits::watch(Place::Thread));
        // A panic would bury the reason under its trace.
        best_effort(entered.and_then(|()| agent::serve(setup.kill_timeout())));
        return power::shut_down(End::PowerOff, points);
    }

    // Opened early, so that a press during the rest of the boot waits in its queue.
    let button = Button::open();
    best_effort(host_clock::follow(Place::Process));
    enter_root(&cmdline, &setup, &mut points)?;
    let init = image_init::find(&cmdline);
    best_effort(lock_waits::watch(if init.is_some() { Place::Process } else { Place::Thread }));
    match init {
        Some(init) => image_init::exec(init, button),
        None => power::shut_down(shell::run(button, setup.kill_timeout())?, points),
    }
}

fn enter_root(cmdline: &Cmdline, setup: &Setup, points: &mut MountPoints) -> Result<()> {
    beside_passthrough(setup, || {
        root::mount(cmdline, mounts::NEW_ROOT)?;
        network::configure(&setup.interfaces)?;
        if setup.ephemeral {
            mounts::cover_root()?;
        }
        points.provide_at_top(&setup.mount_points())
    })?;
    mounts::switch_root()?;
    if setup.ephemeral {
        best_effort(shadow::replace_unreadable());
    }
    let stays_pid_1 = setup.agent || image_init::find(cmdline).is_none();
    if stays_pid_1 {
        mounts::mount_api_file_systems(points, setup.agent);
    }
    mounts::mount_shares(&setup.mounts, points)?;
    // Under another init, nobody would take the file out of the root again.
    if stays_pid_1 || setup.ephemeral {
        best_effort(points.provide_hosts());
    }
    points.make_mirrors_read_only().context("cannot make mount points")
}

/// Returns when both are done: the drivers' modules and /sys go out of reach after that.
fn beside_passthrough(setup: &Setup, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if setup.passthrough.devices.is_empty() {
        return work();
    }
    let passthrough = setup.passthrough.clone();
    let bring_up = || {
        let thread = thread::spawn(move || passthrough::bring_up(&passthrough));
        || thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    };
    let outcome = if setup.passthrough.is_hidden {
        let finish = bring_up();
        work()?;
        finish()
    } else {
        work()?;
        bring_up()()
    };
    match outcome {
        // Somebody at the console may be able to do without, or to find out why.
        Err(error) if !setup.agent => warn(&error),
        outcome => outcome?,
    }
    Ok(())
}

fn warn(error: &anyhow::Error) {
    eprintln!("turnstile-init: {error:#}");
}

/// For a step whose failure the guest can live with.
fn best_effort<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(warn).ok()
}
