//! Timers and clocks across a restore.

use std::io::Write;

use rustix::time::{ClockId, clock_gettime};
use turnstile::{End, Transport, Vm};
use turnstile_lab::eventually;

use super::{builder, sh, start, text};
use crate::clock::{HOUR, clocks_agree, step_host_clock};
use crate::guests::Tree;

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

fn uptime(vm: &Vm) -> f64 {
    text(vm, "cut -d' ' -f1 /proc/uptime").parse().unwrap()
}

fn assert_time_goes_on(transport: Transport) {
    let root = Tree::new().erofs();
    let builder = builder(&root).cpus(2).transport(transport).cmdline("tsc=reliable");
    let mut vm = builder.start().unwrap();
    for source in ["kvm-clock", "tsc"] {
        text(&vm, &format!("echo {source} > {CLOCK_SOURCE}; rm -f /tmp/woke*"));
        // Each vCPU sleeps nearly all the time, and is told to stop only in the clone.
        let _sleepers = [1, 2].map(|mask| {
            let script = format!(
                "taskset -p {mask} $$; until [ -e /tmp/stop ]; do sleep 3; done; touch /tmp/woke{mask}"
            );
            start(&vm, &sh(&script))
        });
        let since = std::time::Instant::now();
        let before = uptime(&vm);
        let clone = vm.fork(1).unwrap().remove(0);
        step_host_clock(HOUR);
        vm = clone.start().unwrap();

        assert!(clocks_agree(&vm), "{source}");
        let passed = uptime(&vm) - before;
        assert!((0.0..since.elapsed().as_secs_f64() + 1.0).contains(&passed), "{source}: {passed}");
        text(&vm, "touch /tmp/stop");
        eventually("both sleeps have ended", || {
            (text(&vm, "ls /tmp | grep -c woke; true") == "2").then_some(())
        });
        assert_eq!(text(&vm, &format!("rm /tmp/stop; cat {CLOCK_SOURCE}")), source);
        step_host_clock(-HOUR);
        eventually("the guest still follows the host", || clocks_agree(&vm).then_some(()));
    }
    text(&vm, "! dmesg | grep -iE 'soft lockup|detected stall'");
    assert_eq!(text(&vm, "dmesg | grep -c 'virtual machine fork'"), "2");
}

#[test]
#[ignore = "it runs three Linux guests; `scripts/test --long` runs it"]
fn sleeps_end_and_both_clock_sources_are_right_on_pci() {
    assert_time_goes_on(Transport::Pci);
}

#[test]
#[ignore = "it runs three Linux guests; `scripts/test --long` runs it"]
fn sleeps_end_and_both_clock_sources_are_right_on_mmio() {
    assert_time_goes_on(Transport::Mmio);
}

#[test]
#[ignore = "it runs two Linux guests; `scripts/test --long` runs it"]
fn a_guest_without_the_agent_is_reseeded_and_gets_the_time() {
    let root = Tree::new().erofs();
    let vm = builder(&root).agent(false).start().unwrap();
    eventually("the shell is up", || vm.console_tail().contains(" # ").then_some(()));
    let clone = vm.fork(1).unwrap().remove(0);
    drop(vm);

    step_host_clock(HOUR);
    let now = clock_gettime(ClockId::Realtime).tv_sec;
    let (input, mut keyboard) = std::io::pipe().unwrap();
    let clone = clone.console_input(input).start().unwrap();
    let wait = format!("until [ $(date +%s) -ge {now} ]; do sleep 0.1; done");
    writeln!(keyboard, "{wait}; echo forks=$(dmesg | grep -c 'machine fork').").unwrap();
    eventually("the clock is right", || clone.console_tail().contains("forks=1.").then_some(()));
    step_host_clock(-HOUR);
    // The button shares its event device with VMGenID.
    clone.press_power_button();
    assert_eq!(eventually("the clone has ended", || clone.try_wait()), End::PowerOff);
}
