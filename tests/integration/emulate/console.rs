//! The console, on every kind of stdin and stdout.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;
use turnstile_bare::{END_OF_ECHO, Step};
use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::support::{Dir, Qemu, redirected};

#[test]
fn a_terminal_is_raw_has_its_escape_key_and_is_restored() {
    let dir = Dir::new();
    let terminal = Terminal::open();
    let before = terminal.settings();
    let mut vm = Process::spawn_on(&terminal, &mut dir.emulated(&[Step::Echo]));
    vm.wait_for("waiting");
    assert!(terminal.is_raw());
    vm.send("<\x03\x1a\x1d\x1d>");
    vm.wait_for("<\x03\x1a\x1d>");
    vm.send("\x1dk");
    vm.finish().assert_code(130);
    assert_eq!(terminal.settings(), before);
    assert_eq!(dir.stats()["end"]["reason"], "signal");
}

#[test]
fn every_byte_of_a_file_reaches_the_guest_and_comes_back() {
    let dir = Dir::new();
    let sent: Vec<u8> = (0..=255).filter(|&byte| byte != END_OF_ECHO).cycle().take(2000).collect();
    fs::write(dir.path("in"), [&sent[..], &[END_OF_ECHO]].concat()).unwrap();
    let stdin = File::open(dir.path("in"));
    let stdout = File::create(dir.path("out"));
    let vm = Process::spawn_with(&mut dir.emulated(&[Step::Echo]), stdin.unwrap(), stdout.unwrap());
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert!(fs::read(dir.path("out")).unwrap().ends_with(&sent));
}

#[test]
fn with_stdin_closed_the_console_and_the_reports_share_stdout_in_order() {
    let dir = Dir::new();
    let mut command = dir.command(&[Step::Hello]);
    command.args(["--emulate", "always", "--stats", "--stats-json", "/dev/stdout"]);
    let output = Process::run(&mut redirected(&command, "<&- 2>&1")).assert_code(0).stdout;

    let (before, json) = output.split_at(output.find("{\n").unwrap());
    let after_console = before.split_once("threads_per_package").unwrap().1;
    assert!(after_console.contains("emulated"), "{output}");
    assert_eq!(serde_json::from_str::<Value>(json).unwrap()["end"]["reason"], "reboot");
}

#[test]
fn signals_end_a_vm_whose_stdout_nobody_reads() {
    let dir = Dir::new();
    let (unread, stdout) = io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&unread, 4096).unwrap();
    let mut command = dir.emulated(&[Step::Flood]);
    let mut vm = Process::spawn_with(command.args(["--stop-timeout", "3"]), Stdio::null(), stdout);
    let qemu = Qemu::of(&vm);
    let waiting = || rustix::io::ioctl_fionread(&unread).unwrap();
    eventually("the pipe is all but full", || (waiting() > 2048).then_some(()));
    // The guest floods on for the seconds that it is given to shut down.
    vm.signal(Signal::TERM);
    vm.finish().assert_code(143);
    assert!(qemu.is_gone());
    assert_eq!(dir.stats()["end"]["reason"], "signal");
}

#[test]
fn a_guest_runs_on_when_stdout_closes() {
    let dir = Dir::new();
    let (reader, stdout) = io::pipe().unwrap();
    let mut command = dir.emulated(&[Step::Wait, Step::Hello, Step::Hello]);
    let mut vm = Process::spawn_with(&mut command, Stdio::piped(), stdout);
    assert!(BufReader::new(reader).lines().any(|line| line.unwrap() == "waiting"));
    vm.send("\n");
    assert_eq!(vm.finish().assert_code(0).stderr, "");
}
