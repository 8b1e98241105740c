//! Processes through the library.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::{env, fs, thread};

use turnstile::{Command, Disk, End, Error, Transport, Vm, VmBuilder};
use turnstile_lab::{Process, eventually};

use crate::guests::{Image, Tree};

fn builder(root: &Image) -> VmBuilder {
    Vm::builder().rootfs(Disk::new(root.path())).agent(true)
}

fn sh(script: &str) -> Command {
    Command::new("sh").args(["-c", script])
}

#[track_caller]
fn text(vm: &Vm, command: &Command) -> String {
    let output = vm.run(command).unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[test]
fn a_process_has_the_user_directory_and_environment_that_it_asks_for() {
    let tree = Tree::new();
    fs::write(tree.path().join("etc/passwd"), "web:x:33:34::/tmp:/bin/sh\n").unwrap();
    fs::write(tree.path().join("etc/group"), "web:x:34:\nlog:x:4:web\n").unwrap();
    let root = tree.ext4();
    let vm = builder(&root).transport(Transport::Mmio).rng(true).start().unwrap();

    let who = sh("echo $(id -u) $(id -G) $HOME $PWD $A > /dev/stdout");
    assert_eq!(text(&vm, &who), "0 0 / /");
    let web = who.user("web").workdir("/etc").env("A", "1").env("A", "2");
    assert_eq!(text(&vm, &web), "33 34 4 /tmp /etc 2");
    assert_eq!(text(&vm, &Command::new("env")).lines().count(), 2);
    let inherited = sh("ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status | tr -cd 1-9");
    assert_eq!(text(&vm, &inherited), "0\n1\n2\n3");
    assert_eq!(text(&vm, &sh("head -c 4096 /dev/hwrng | gzip | wc -c | cut -c1")), "4");

    assert_eq!(text(&vm, &sh("echo $(ulimit -Sn) $(ulimit -Hn)")), "1024 524288");

    let descriptors = || text(&vm, &sh("ls /proc/1/fd | wc -l"));
    let before = descriptors();
    let refusal = |command: Command| vm.spawn(&command.stdin(true)).unwrap_err();
    assert!(
        matches!(refusal(sh("").user("nobody")), Error::Refused { reason, .. } if reason.contains("`nobody`"))
    );
    assert!(
        matches!(refusal(Command::new("x")), Error::Exec { cause, .. } if cause.kind() == ErrorKind::NotFound)
    );
    assert!(matches!(vm.run(&sh("cat /dev/zero")), Err(Error::TooMuchOutput { .. })));
    text(&vm, &sh("sleep 0.1 > /dev/null 2>&1 &"));
    eventually("the agent has reaped the orphan, and kept nothing", || {
        let has_sleeper = text(&vm, &Command::new("ps")).contains("sleep");
        (!has_sleeper && descriptors() == before).then_some(())
    });
}

#[test]
fn processes_run_side_by_side_through_a_pause_and_end_with_their_vm() {
    let root = Tree::new().ext4();
    let vm = builder(&root).cpus(2).start().unwrap();
    let mut cat = vm.spawn(&Command::new("cat").stdin(true)).unwrap();
    let sleepers = [(); 2].map(|()| vm.spawn(&Command::new("sleep").arg("1000")).unwrap());
    thread::scope(|scope| {
        for number in 0..8 {
            let vm = &vm;
            let echo = Command::new("echo").arg(number.to_string());
            scope.spawn(move || assert_eq!(text(vm, &echo), number.to_string()));
        }
    });

    vm.pause().unwrap();
    let exits = vm.stats().exits.total;
    cat.stdin.take().unwrap().write_all(b"during the pause").unwrap();
    sleepers[0].signal(libc::SIGUSR1).unwrap();
    thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(vm.stats().exits.total, exits);
    vm.resume().unwrap();
    let mut echoed = String::new();
    cat.stdout.take().unwrap().read_to_string(&mut echoed).unwrap();
    assert_eq!((&*echoed, cat.wait().unwrap().code()), ("during the pause", Some(0)));
    assert_eq!(sleepers[0].wait().unwrap().signal(), Some(libc::SIGUSR1));

    vm.press_power_button();
    assert_eq!(vm.wait(), End::PowerOff);
    assert!(sleepers[1].wait().unwrap().signal().is_some());
    assert!(matches!(vm.run(&sh("")), Err(Error::Ended(End::PowerOff))));
    root.assert_clean_ext4();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn guests_run_at_once_on_one_root_and_a_stop_ends_every_wait() {
    run_at_once(3);
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn twenty_do() {
    run_at_once(20);
}

fn run_at_once(guests: usize) {
    let root = Tree::new().erofs();
    let resources =
        || ["/proc/self/fd", "/proc/self/task"].map(|dir| fs::read_dir(dir).unwrap().count());
    let before = resources();
    // The guests boot in turn: the timers of many booting guests can take all of an emulated processor.
    let start = |number| {
        let vm = builder(&root).memory_mib(128).ephemeral(true).start().unwrap();
        let script = format!("read _; echo {number} >> /own; cat /own; sleep 1000");
        let process = vm.spawn(&sh(&script).stdin(true));
        (process.unwrap_or_else(|error| panic!("{number}: {error}\n{}", vm.console_tail())), vm)
    };
    let (mut processes, vms): (Vec<_>, Vec<_>) = (0..guests).map(start).unzip();
    for process in &mut processes {
        process.stdin = None;
    }
    for (number, process) in processes.iter().enumerate() {
        let line = BufReader::new(process.stdout.as_ref().unwrap()).lines().next();
        let Some(Ok(line)) = line else {
            panic!("{number}: {:?}\n{}", process.wait(), vms[number].console_tail());
        };
        assert_eq!(line, number.to_string());
    }
    drop(vms);
    assert!(processes.iter().all(|it| matches!(it.wait(), Err(Error::Ended(End::Stopped)))));
    drop(processes);
    // The emulated host has one processor, so no other test is running.
    eventually("all is freed", || (resources() == before).then_some(()));
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn the_example_is_short_and_prints_the_violations() {
    assert!(include_str!("../../../examples/run.rs").lines().count() <= 30);
    let example = env::current_exe().unwrap().with_file_name("../examples/run");
    assert!(example.exists(), "`cargo build --examples` makes {}", example.display());
    let root = Tree::new();
    let mut command = std::process::Command::new(example);
    let stdout = Process::run(command.arg(root.path()).args(["echo", "hi"])).assert_code(0).stdout;
    assert!(stdout.starts_with("hi\nEPT violations: {") && stdout.contains("\"ram\""), "{stdout}");
}
