//! The helpers that drive a command.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use turnstile_lab::{Process, Signal, Terminal};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[test]
fn a_dialogue_is_driven_and_recorded() {
    let mut process =
        Process::spawn(&mut shell("echo name?; read n; echo hi $n.; echo bye >&2; exit 3"));
    process.wait_for("name?");
    process.send("Ada\n");
    process.wait_for("hi ");
    assert_eq!(process.wait_for("."), "Ada");
    let output = process.finish().assert_code(3);
    assert_eq!((&*output.stdout, &*output.stderr), ("name?\nhi Ada.\n", "bye\n"));
}

#[test]
#[should_panic(expected = "did not end in time")]
fn a_hang_is_a_failure() {
    Process::spawn(&mut Command::new("cat")).timeout(Duration::from_millis(50)).finish();
}

#[test]
#[should_panic(expected = "--- stderr\nstuck on a lock")]
fn a_process_that_hangs_is_asked_for_its_last_words() {
    let script =
        "trap 'echo stuck on a lock >&2; exit' TERM; echo ready; while sleep 0.1; do :; done";
    let mut process = Process::spawn(&mut shell(script));
    process.wait_for("ready");
    process.timeout(Duration::from_millis(50)).wait_for("done");
}

#[test]
fn dropping_kills() {
    let process = Process::spawn(Command::new("sleep").arg("600"));
    let entry = format!("/proc/{}", process.id());
    drop(process);
    assert!(!Path::new(&entry).exists());
}

#[test]
fn a_terminal_turns_its_interrupt_key_into_a_signal() {
    let terminal = Terminal::open();
    let mut process = Process::spawn_on(&terminal, &mut Command::new("cat"));
    process.send("\x03");
    assert_eq!(process.finish().status.signal(), Some(Signal::INT.as_raw()));
}

#[test]
fn a_terminal_keeps_the_modes_that_a_command_leaves() {
    let terminal = Terminal::open();
    let before = terminal.settings();
    assert!(!terminal.is_raw());
    let output = Process::spawn_on(&terminal, &mut shell("stty raw -echo; echo done")).finish();
    assert_eq!(output.assert_code(0).stdout, "done\n");
    assert!(terminal.is_raw());
    assert_ne!(terminal.settings(), before);
}
