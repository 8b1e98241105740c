//! `--share`: what its server does, what it refuses, and how long it lives.

use std::os::unix::fs::symlink;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, kill_process, pidfd_open};
use turnstile_lab::{Process, Signal, eventually};

use super::*;

#[test]
fn a_share_needs_no_other_program_and_no_other_flag() {
    for transport in TRANSPORTS {
        for options in ["", ",dax,cache=never", ",cache=always,writeback"] {
            let scratch = scratch_with_share();
            assert_serves(&scratch, |steps| {
                let console = run(sharing(&scratch, transport, options, steps).env("PATH", ""));
                let mounted = console.first(pick!(Mounted));
                assert_eq!(mounted.transport.to_string(), transport);
                assert_eq!(mounted.window_bytes != 0, options.contains("dax"));
                assert_eq!(console.stderr, "");
                console
            });
        }
    }
}

#[test]
fn requests_go_on_after_a_device_reset() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        assert_survives_resets(&scratch, |steps| run(&mut sharing(&scratch, transport, "", steps)));
    }
}

#[test]
fn every_request_queue_is_served() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let steps = [2, 0, 1].map(|queue| [mount(queue), lookup("file")]);
        let console = run(&mut sharing(&scratch, transport, ",queues=3", steps.as_flattened()));
        assert_eq!(console.first(pick!(Mounted)).queues, 3);
        assert_eq!(console.all(pick!(Found)), [found(&scratch, FILE); 3]);
    }
}

#[test]
fn two_shares_keep_their_own_tags_and_directories() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        fs::create_dir(scratch.path("other")).unwrap();
        scratch.write("other/file", "short");
        let visit = |share| [Step::Mount(Mount { share, ..Mount::default() }), lookup("file")];
        let mut vm = sharing(&scratch, transport, ",dax", [0, 1].map(visit).as_flattened());
        let console = run(vm.args(["--share", "second=other,dax"]));
        let tags: Vec<_> = console.all(pick!(Mounted)).iter().map(|it| it.tag).collect();
        assert_eq!(tags, ["tag", "second"].map(Name::new));
        assert_eq!(console.all(pick!(Found)), [FILE, "other/file"].map(|it| found(&scratch, it)));
    }
}

#[test]
fn no_name_leads_out_of_the_share() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        symlink("..", scratch.path("shared/up")).unwrap();
        symlink(scratch.path(DISK), scratch.path("shared/link")).unwrap();
        let attempts = [
            &[lookup(".."), descend(DISK)][..],
            &[lookup("../disk.img"), lookup("up/disk.img")],
            &[lookup("up"), descend(DISK)],
            &[lookup("link"), open(false)],
        ];
        let console = run(&mut sharing(&scratch, transport, "", &attempts.concat()));

        let mut reached = console.all(pick!(Found));
        // `..` at the top may be refused, or be the top.
        reached.retain(|it| it.error == 0 && *it != found(&scratch, SHARED));
        assert_eq!(reached, ["shared/up", "shared/link"].map(|link| found(&scratch, link)));
        assert_ne!(console.first(pick!(Replied)).error, 0, "the server followed a link");
    }
}

#[test]
fn a_directory_that_the_host_moves_out_is_no_way_out() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        fs::create_dir(scratch.path("shared/inner")).unwrap();
        let steps = [lookup("inner"), Step::Wait, descend(".."), descend(DISK)];
        let vm = start_until_waiting(&mut sharing(&scratch, transport, "", &steps));
        fs::rename(scratch.path("shared/inner"), scratch.path("moved")).unwrap();
        let inodes: Vec<_> = resume(vm).all(pick!(Found)).iter().map(|it| it.inode).collect();
        assert_eq!(inodes[0], found(&scratch, "moved").inode);
        assert_ne!(inodes[1], found(&scratch, ".").inode);
        assert_eq!(inodes[2], 0);
    }
}

#[test]
fn a_read_only_share_refuses_writes_on_the_host() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let steps = [lookup("file"), open(true), open(false), write_file(0, 9, 1), read_file(0, 9)];
        let replies = run(&mut sharing(&scratch, transport, ",ro", &steps)).all(pick!(Replied));
        let original = scratch.read(DISK);
        assert_eq!(replies, [failed(libc::EROFS), DONE, failed(libc::EROFS), data(&original[..9])]);
        assert!(scratch.read(FILE) == original);
    }
}

#[test]
fn what_is_no_directory_is_refused_by_name() {
    let scratch = Scratch::new();
    for (name, cause) in [("absent", "No such file"), (DISK, "directory")] {
        let mut vm = scratch.vm(&[]);
        assert_refused(vm.args(["--share", &format!("tag={name}")]), &["--share", name, cause]);
    }
}

#[test]
fn the_statistics_count_each_operation() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let times = |count| Load { count, ..Load::default() };
        let steps = [
            lookup("missing"),
            lookup("file"),
            open(true),
            Step::FileLoad(times(30)),
            Step::FileLoad(Load { operation: Operation::Write, ..times(20) }),
            Step::GetattrLoad(times(10)),
        ];
        run(&mut sharing(&scratch, transport, "", &steps));
        let expected =
            [("getattr", 10), ("init", 1), ("lookup", 2), ("open", 1), ("read", 30), ("write", 20)];
        assert_eq!(operation_counts(&scratch), expected.map(|(name, n)| (name.into(), n)).into());
    }
}

/// The one file server of `vm`.
fn server_of(vm: &Process) -> Pid {
    let is_child = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.starts_with("Name:\tturnstile-fsd")
            && status.contains(&format!("\nPPid:\t{}\n", vm.id()))
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let children: Vec<_> = pids.filter(is_child).collect();
    assert_eq!(children.len(), 1);
    Pid::from_raw(children[0]).unwrap()
}

#[test]
fn the_server_ends_with_the_vm_however_that_ends() {
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let scratch = scratch_with_share();
        let mut command = sharing(&scratch, "pci", "", &[mount(0), Step::Wait]);
        let mut vm = start_until_waiting(command.args(["--stop-timeout", "1"]));
        let server = pidfd_open(server_of(&vm), PidfdFlags::empty()).unwrap();
        match signal {
            Some(signal) => vm.signal(signal),
            None => vm.send("\n"),
        }
        vm.finish();
        eventually("the server has ended", || {
            let ended =
                poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&Timespec::default()));
            (ended == Ok(1)).then_some(())
        });
    }
}

#[test]
fn the_run_ends_if_the_server_dies_under_a_load() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let endless = Step::FileLoad(Load { count: u64::MAX, depth: 8, ..Load::default() });
        let steps = [lookup("file"), open(false), endless];
        let mut vm = Process::spawn(&mut sharing(&scratch, transport, "", &steps));
        vm.wait_for("timing\n");
        kill_process(server_of(&vm), Signal::KILL).unwrap();
        let stderr = vm.finish().assert_code(125).stderr;
        assert!(stderr.contains("server") && stderr.contains("tag"), "{stderr}");
    }
}
