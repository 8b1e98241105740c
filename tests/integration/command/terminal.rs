//! `--tty`.

use turnstile_lab::{Process, Terminal};

use crate::guests::Tree;
use crate::{shell, turnstile};

#[test]
fn a_shell_has_job_control_follows_the_window_and_leaves_the_terminal_as_it_was() {
    let root = Tree::new();
    let terminal = Terminal::open();
    terminal.resize(33, 101);
    let before = terminal.settings();
    let mut vm = Process::spawn_on(&terminal, &mut turnstile(root.path(), &["--tty"], &["sh"]));
    vm.wait_for(" # ");
    assert!(terminal.is_raw());
    vm.send("stty size\r");
    vm.wait_for("33 101\r\n");
    vm.send("sh -c 'trap \"stty size\" WINCH; echo $TERM; while :; do sleep 0.1; done'\r");
    vm.wait_for("xterm");
    terminal.resize(44, 122);
    vm.wait_for("44 122\r\n");
    vm.send("\x03");
    vm.wait_for(" # ");
    vm.send("exit 7\r");
    assert_eq!(vm.finish().assert_code(7).stderr, "");
    assert_eq!(terminal.settings(), before);
}

#[test]
fn the_escape_key_kills_a_command_that_will_not_end() {
    let root = Tree::new();
    let terminal = Terminal::open();
    let mut command =
        shell(root.path(), &["--tty"], "trap '' HUP INT TERM; echo ready; exec sleep 1000");
    let mut vm = Process::spawn_on(&terminal, &mut command);
    vm.wait_for("ready");
    vm.send("\x1dk");
    vm.finish().assert_code(128 + libc::SIGKILL);
    assert!(!terminal.is_raw());
}

#[test]
fn the_end_of_piped_input_is_the_end_on_the_guests_terminal_too() {
    let root = Tree::new();
    let mut vm = Process::spawn(&mut shell(root.path(), &["--tty"], "echo $(wc -c) $(stty size)"));
    vm.send("no line end");
    vm.close_stdin();
    let stdout = vm.finish().assert_code(0).stdout;
    assert!(stdout.ends_with("11 24 80\r\n"), "{stdout:?}");
}
