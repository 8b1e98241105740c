//! The serial console, with Linux's driver and a shell at its far end.

use turnstile_lab::Terminal;

use crate::support::{Tree, Vm};

#[test]
fn keys_on_a_terminal_control_the_jobs_of_the_guest() {
    let root = Tree::new().ext4();
    let terminal = Terminal::open();
    let settings = terminal.settings();
    let mut guest = Vm::with_root(&root).boot_on(&terminal);
    assert!(terminal.is_raw());

    for (key, status) in [("\x03", "130"), ("\x1a", "148")] {
        guest.process.send("sh -c 'echo $((6 * 7))up; exec sleep 1000'\r");
        guest.process.wait_for("42up");
        guest.process.send(key);
        guest.process.wait_for(" # ");
        guest.process.send("echo status=$?.\r");
        guest.process.wait_for(&format!("status={status}."));
    }
    assert!(guest.run("jobs").contains("Stopped"));

    guest.end_with("poweroff").assert("poweroff", 0);
    assert_eq!(terminal.settings(), settings);
}

#[test]
fn a_script_piped_in_before_boot_runs_whole_and_its_exit_powers_off() {
    let root = Tree::new().ext4();
    let mut guest = Vm::with_root(&root).start();
    let lines: String = (0..50).map(|number| format!("echo {number} >>/lines\n")).collect();
    guest.process.send(lines + "exit\n");
    guest.process.close_stdin();
    guest.finish().assert("poweroff", 0);
    assert!(root.read("/lines").lines().eq((0..50).map(|number| number.to_string())));
    root.assert_clean_ext4();
}
