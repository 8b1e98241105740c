//! Limits on memory, processor time and descriptors.

use std::fs;

use turnstile_lab::{Process, eventually};

use crate::engine::Docker;
use crate::node::is_turnstile;

/// More than the VM of a container with a limit of 64 MiB has, overhead included.
const LARGE_MIB: u64 = 300;

pub fn limits_hold_for_exec_and_follow_updates(docker: &Docker) {
    let report = "echo $(ulimit -n) $(cat /proc/self/oom_score_adj) reported";
    // Docker keeps `--cpus` within the host's processors, of which the emulated host has one. It
    // does not check a quota, which is what the runtime gets in either case.
    let flags = "--memory 64m --cpu-period 100000 --cpu-quota 100000 --oom-score-adj 321";
    let script = format!("{report}; exec sleep 100000");
    let mut client = Process::spawn(&mut docker.run("sized", flags, &script));
    let first = client.wait_for("reported");
    let (descriptors, adjustment) = first.trim_end().split_once(' ').unwrap();
    assert!(descriptors.parse::<u64>().unwrap() > 1024, "{first}");
    assert_eq!(adjustment, "321");
    assert_eq!(docker.exec("sized", report).assert_code(0).stdout, format!("{first}reported\n"));

    let update = |mib: u64, quota: u64| {
        docker.ok(&format!("update -m {mib}m --memory-swap {mib}m --cpu-quota {quota} sized"));
        let limits = docker.exec("sized", "cd /sys/fs/cgroup; cat memory.max cpu.max");
        assert_eq!(limits.assert_code(0).stdout, format!("{}\n{quota} 100000\n", mib << 20));
    };
    update(512, 200_000);
    docker.exec("sized", &allocate(LARGE_MIB)).assert_code(0);
    if is_turnstile() {
        // This fails unless the second processor is online and runs the program.
        assert_eq!(docker.exec("sized", "taskset 2 true && nproc").assert_code(0).stdout, "2\n");
    }

    update(64, 50_000);
    if is_turnstile() {
        let pid = docker.inspect("sized", ".State.Pid");
        eventually("the VM gives memory back", || (resident_mib(&pid) < LARGE_MIB).then_some(()));
    }
    docker.exec("sized", &allocate(LARGE_MIB)).assert_code(137);
    docker.ok("rm --force sized");
    client.finish().assert_code(137);
}

pub fn a_program_over_its_memory_limit_is_killed(docker: &Docker) {
    Process::run(&mut docker.run("greedy", "-m 64m", &allocate(200))).assert_code(137);
    assert_eq!(docker.inspect("greedy", ".State.OOMKilled"), "true");
    docker.ok("rm greedy");
}

/// A script that fills a buffer of this size.
fn allocate(mib: u64) -> String {
    format!("exec dd if=/dev/zero of=/dev/null bs={mib}M count=1")
}

fn resident_mib(pid: &str) -> u64 {
    let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
    let pages: u64 = sizes.split(' ').nth(1).unwrap().parse().unwrap();
    (pages * 4096) >> 20
}
