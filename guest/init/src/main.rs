//! Turnstile's PID 1: sets the guest up, and then serves the host or starts an init or a shell.

mod agent;
mod background;
mod button;
mod children;
mod cmdline;
mod console;
mod disks;
mod host_clock;
mod hosts;
mod image_init;
mod kernel_log;
mod last_sync;
mod lock_waits;
mod modprobe;
mod modules;
mod mount_points;
mod mounts;
mod network;
mod passthrough;
mod power;
mod remount;
mod resolv_conf;
mod root;
mod shadow;
mod shell;
mod sys;
mod sysfs;
mod tools;

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, thread};

use anyhow::{Context, Result};
use turnstile_init::setup::Setup;
use turnstile_init::{layout, protocol};

use background::Place;
use button::Button;
use cmdline::Cmdline;
use console::{best_effort, warn};
use hosts::Hosts;
use network::Interfaces;
use power::{End, RootChanges};

fn main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        return tools::run();
    }
    let Err(error) = boot();
    warn(&error);
    // The kernel panics when PID 1 exits, and drops what the console has yet to send.
    console::drain();
    ExitCode::FAILURE
}

fn boot() -> Result<Infallible> {
    mounts::mount_kernel_file_systems()?;
    modules::load_list(layout::BOOT_LIST);
    if Path::new(layout::STAGE2).exists() {
        let error = Command::new(layout::STAGE2).args(env::args_os().skip(1)).exec();
        return Err(error).context(format!("cannot run {}", layout::STAGE2));
    }

    let cmdline = fs::read("/proc/cmdline").context("cannot read /proc/cmdline")?;
    let cmdline = Cmdline::parse(&String::from_utf8_lossy(&cmdline));
    let setup = match File::open(layout::SETUP) {
        Ok(file) => {
            protocol::receive(file, protocol::HOST_LIMIT).context("cannot read the set-up")?
        }
        Err(_) => Setup::default(),
    };
    let mut changes = RootChanges::default();
    if setup.agent {
        let clock = best_effort(host_clock::follow(&cmdline, Place::Thread)).flatten();
        let entered = enter_root(&cmdline, &setup, &mut changes);
        best_effort(lock_waits::watch(Place::Thread));
        // An error must not end PID 1: the kernel's panic would bury the reason under its trace.
        best_effort(entered.and_then(|interfaces| agent::serve(&setup, clock, interfaces)));
        return power::shut_down(End::PowerOff, &cmdline, changes);
    }

    // Opened early, so that a press during the rest of the boot waits in its queue.
    let button = Button::open();
    best_effort(host_clock::follow(&cmdline, Place::Process));
    enter_root(&cmdline, &setup, &mut changes)?;
    if let Some(init) = image_init::find(&cmdline) {
        best_effort(lock_waits::watch(Place::Process));
        return image_init::exec(init, button);
    }
    best_effort(lock_waits::watch(Place::Thread));
    let end = shell::run(button, setup.kill_timeout())?;
    power::shut_down(end, &cmdline, changes)
}

/// Mounts the root, the shares and the disks, and moves into the root.
fn enter_root(cmdline: &Cmdline, setup: &Setup, changes: &mut RootChanges) -> Result<Interfaces> {
    let RootChanges { points, hosts } = changes;
    let interfaces = beside_passthrough(setup, || {
        root::mount(cmdline, mount_points::NEW_ROOT)?;
        let interfaces = network::configure(setup)?;
        if setup.ephemeral {
            mounts::cover_root(setup.layer_disk)?;
        }
        points.provide_at_top(&setup.mount_points())?;
        Ok(interfaces)
    })?;
    let mounts = mounts::locate(&setup.mounts)?;
    let modules = setup.modules.as_ref().filter(|modules| !modprobe::root_has_own(modules));
    if modules.is_some() {
        modprobe::serve_the_kernel();
    }
    mounts::switch_root()?;
    if setup.ephemeral {
        best_effort(shadow::replace_unreadable());
    }
    let stays_pid_1 = setup.agent || image_init::find(cmdline).is_none();
    if stays_pid_1 {
        mounts::mount_api_file_systems(points, setup.agent);
    }
    if let Some(modules) = modules {
        best_effort(modprobe::mount(modules, points));
    }
    if setup.image.is_some() {
        // An image's own file describes the container that built it. Most images have none.
        let _ = fs::remove_file(hosts::PATH);
        // Images count on these as Docker sets them. A kernel without IPv4 has neither.
        let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
    }
    if let Some(network) = &setup.user_network {
        best_effort(resolv_conf::provide(&network.resolv_conf, setup.ephemeral, points));
    }
    mounts::mount_all(&mounts, points)?;
    // Under another init, nobody would take the file out of the root again.
    if stays_pid_1 || setup.ephemeral {
        *hosts = best_effort(Hosts::provide(points)).flatten();
    }
    points.make_mirrors_read_only().context("cannot make mount points")?;
    Ok(interfaces)
}

/// Does `work`, and brings up the passed-through devices. Both must be done before the switch to the
/// root, which puts the drivers' modules and /sys out of reach.
fn beside_passthrough<T>(setup: &Setup, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if setup.passthrough.devices.is_empty() {
        return work();
    }
    let done;
    let outcome = if setup.passthrough.is_hidden {
        // The host may still be opening the devices, so the wait for it runs beside `work`.
        let passthrough = setup.passthrough.clone();
        let thread = thread::spawn(move || passthrough::bring_up(&passthrough));
        done = work()?;
        thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    } else {
        done = work()?;
        passthrough::bring_up(&setup.passthrough)
    };
    match outcome {
        // Somebody at the console may be able to do without, or to find out why.
        Err(error) if !setup.agent => warn(&error),
        outcome => outcome?,
    }
    Ok(done)
}
