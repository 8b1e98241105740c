//! `--log-level`, on this host and through the emulated one.

use std::fs;

use turnstile_lab::{Process, Terminal};

use crate::command::shell;
use crate::support::{Dir, redirected};

#[test]
fn each_level_shows_what_is_at_least_as_grave() {
    let dir = Dir::new();
    fs::write(dir.path("odd"), [0; 600]).unwrap();
    let stderr = |flags: &[&str]| {
        Process::run(dir.command(&[]).args(["--disk", "odd"]).args(flags)).assert_code(0).stderr
    };
    let warning = "turnstile: warning: --disk odd: its size is not a multiple of 512";

    let default = stderr(&[]);
    assert!(default.contains(warning) && !default.contains("debug:"), "{default}");
    assert!(!stderr(&["--log-level", "error"]).contains("warning"));
    let debug = stderr(&["--log-level", "debug"]);
    assert!(debug.contains(warning), "{debug}");
    assert!(debug.contains("[main] turnstile::emulate::choice: the VM runs on "), "{debug}");

    let refused = Process::run(dir.command(&[]).args(["--log-level", "loud"])).assert_code(2);
    assert!(refused.stderr.contains("off, error, warn, info, debug, trace"), "{refused:?}");
}

#[test]
fn both_processes_log_whole_lines_to_a_raw_terminal_and_no_secret() {
    let dir = Dir::new();
    let mut command = shell(&["--log-level", "debug", "--tty", "--env", "TOKEN=hunter2"], "true");
    let mut command = redirected(command.current_dir(dir.path("")), "2>&1");
    let screen = Process::spawn_on(&Terminal::open(), &mut command).finish().assert_code(0).stdout;

    // The outer process writes the first two. The inner one writes the last from its sandbox.
    for text in ["--emulate always is given", "\"-accel\" \"tcg\"", "the command has started"] {
        assert!(screen.contains(text), "{text} is not in:\n{screen}");
    }
    assert_eq!(screen.matches('\n').count(), screen.matches("\r\n").count(), "{screen:?}");
    assert!(!screen.contains("hunter2"), "{screen}");
}
