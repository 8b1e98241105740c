//! The host's side of a VMM's process.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, io, thread};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use turnstile_lab::{Process, eventually};

/// Makes these system calls fail with `errno` in the command, as a container's filter would.
pub fn fail_system_calls<'a>(
    command: &'a mut Command,
    calls: &[libc::c_long],
    errno: libc::c_int,
) -> &'a mut Command {
    filter_system_calls(command, calls, SeccompAction::Errno(errno.cast_unsigned()))
}

/// Has the kernel kill the command, with SIGSYS, as it is about to make this system call.
pub fn kill_at_system_call(command: &mut Command, call: libc::c_long) -> &mut Command {
    filter_system_calls(command, &[call], SeccompAction::KillProcess)
}

fn filter_system_calls<'a>(
    command: &'a mut Command,
    calls: &[libc::c_long],
    failure: SeccompAction,
) -> &'a mut Command {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let program = SeccompFilter::new(rules, SeccompAction::Allow, failure, TargetArch::x86_64)
        .and_then(BpfProgram::try_from)
        .expect("compile the filter");
    let apply = move || seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error());
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(apply) }
}

/// Waits until every thread sleeps, and none has run for a while. One that spins or polls never
/// gets there, however slow the host is.
#[track_caller]
pub fn wait_until_at_rest(vm: &Process) {
    eventually("the VMM is at rest", || {
        let before = switches_if_asleep(vm.id())?;
        thread::sleep(Duration::from_millis(200));
        (switches_if_asleep(vm.id())? == before).then_some(())
    });
}

fn switches_if_asleep(pid: u32) -> Option<Vec<String>> {
    let mut switches = Vec::new();
    for thread in fs::read_dir(format!("/proc/{pid}/task")).ok()? {
        let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
        if !status.contains("State:\tS") {
            return None;
        }
        switches.extend(status.lines().filter(|line| line.contains("ctxt")).map(String::from));
    }
    Some(switches)
}

/// The IDs of the threads whose name starts with `prefix`.
pub fn threads_named(vm: &Process, prefix: &str) -> Vec<i32> {
    let tasks =
        fs::read_dir(format!("/proc/{}/task", vm.id())).expect("list the threads").flatten();
    let named = tasks.filter(|task| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix))
    });
    named.filter_map(|task| task.file_name().to_str()?.parse().ok()).collect()
}

/// A line of the process's `smaps_rollup`, such as `Rss`.
pub fn memory_kib(vm: &Process, key: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{}/smaps_rollup", vm.id())).expect("read smaps");
    let value =
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')?.strip_suffix("kB"));
    value.and_then(|value| value.trim().parse().ok()).expect("smaps has that key")
}
