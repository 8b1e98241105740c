//! What sets clones apart, and what becomes of the agent and its commands.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use turnstile::{End, Vm};
use turnstile_lab::eventually;

use super::{builder, sh, start, text};
use crate::clock::{HOUR, clocks_agree, step_host_clock};
use crate::guests::Tree;

const DRAW: &str = "exec od -An -tx8 -N16 /dev/urandom";

#[test]
fn clones_have_their_own_random_bytes_the_hosts_time_and_the_warm_processes() {
    let root = Tree::new().erofs();
    let vm = builder(&root).start().unwrap();
    // The server prints more than a pipe holds for each request, and would end with its input.
    text(&vm, "mkfifo /tmp/request /tmp/answer");
    let server = sh("set -e; echo $$ > /tmp/pid; echo ready
                     (while read line < /tmp/request; do
                          dd if=/dev/zero bs=64k count=4; echo $line > /tmp/answer
                      done) &
                     read _; kill $!");
    let mut server = start(&vm, &server.stdin(true).main_process(true));
    let clones = vm.fork(2).unwrap();

    step_host_clock(HOUR);
    let mut draws = BTreeSet::from([text(&vm, DRAW)]);
    for clone in clones {
        let clone = clone.start().unwrap();
        assert!(draws.insert(text(&clone, DRAW)));
        assert!(clocks_agree(&clone));
        let script = "ask() { echo $1 > /tmp/request; cat /tmp/answer; }
                      ask one; pid=$(cat /tmp/pid); kill $pid || exit
                      while [ -e /proc/$pid ]; do sleep 0.1; done
                      ask two; dmesg | grep -c 'virtual machine fork'";
        assert_eq!(text(&clone, script), "one\ntwo\n1");
    }
    step_host_clock(-HOUR);

    server.stdin.take().unwrap().write_all(b"\n").unwrap();
    server.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert!(server.wait().unwrap().success());
}

#[test]
#[ignore = "it restores many guests; `scripts/test --long` runs it"]
fn clones_of_a_kernel_without_vmgenid_draw_different_bytes() {
    let root = Tree::new().erofs();
    let vm = builder(&root).start().unwrap();
    text(&vm, "cd /sys/bus/*/drivers/vmgenid && echo VMGENCTR:00 > unbind");
    let mut draws = BTreeSet::new();
    for clone in vm.fork(6).unwrap() {
        let clone = clone.start().unwrap();
        assert!(draws.insert(text(&clone, DRAW)));
        text(&clone, "! dmesg | grep 'virtual machine fork'");
    }
}

#[test]
#[ignore = "it restores many guests; `scripts/test --long` runs it"]
fn the_agent_connects_whenever_the_snapshot_is_taken() {
    let root = Tree::new().erofs();
    let fork = |vm: &Vm| vm.fork(1).unwrap().remove(0).start().unwrap();
    // Each guest runs only until the next is made: early in its boot, and then all through its
    // reconnection.
    let mut vm = builder(&root).start().unwrap();
    for rounds in [3, 40] {
        for _ in 0..rounds {
            vm = fork(&vm);
        }
        assert_eq!(text(&vm, "echo hello"), "hello");
    }
    assert!(!vm.console_tail().contains("turnstile"), "{}", vm.console_tail());

    // A shell on a terminal gets neither an end of input nor SIGHUP, until the shutdown.
    let _shell = start(&vm, &sh("echo $$ > /tmp/pid; echo; exec sh").stdin(true).terminal(24, 80));
    let clone = fork(&vm);
    text(&clone, "pid=$(cat /tmp/pid); seq 20000 > /proc/$pid/fd/1; sleep 1; kill -0 $pid");
    clone.press_power_button();
    assert_eq!(eventually("the clone has ended", || clone.try_wait()), End::PowerOff);
    assert!(!clone.console_tail().contains("killed"), "{}", clone.console_tail());
}
