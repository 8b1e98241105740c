//! What a job needs besides its command: disks, single files, modules, copies and a timeout.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use turnstile_lab::{Output, Process};

use crate::guests::Tree;
use crate::guests::snapshot::{Snapshot, differences};
use crate::shell;

#[track_caller]
fn run(dir: &Path, args: &[&str]) -> Output {
    Process::run(Command::new(env!("CARGO_BIN_EXE_turnstile")).current_dir(dir).args(args))
}

#[test]
fn one_guest_has_its_disks_a_file_and_modules_takes_copies_and_times_a_command_out() {
    let root = Tree::new();
    let before = Snapshot::of(root.path());
    let (ext4, erofs) = (root.ext4(), root.erofs());
    let here = tempfile::tempdir().unwrap();
    let here = here.path();
    fs::create_dir_all(here.join("tree/sub")).unwrap();
    fs::write(here.join("tree/sub/script"), "#!/bin/sh\necho ran\n").unwrap();
    fs::set_permissions(here.join("tree/sub/script"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(here.join("config"), "old\n").unwrap();
    let disks = [ext4.with_options("at=/data"), erofs.with_options("ro,at=/data/mnt")];
    let flags = [
        "-d",
        "--id",
        "jobs",
        "--disk",
        &disks[0],
        "--disk",
        &disks[1],
        "-v",
        "config:/etc/app/config",
    ];
    run(here, &[&flags[..], &["--rootfs", root.path().to_str().unwrap()]].concat()).assert_code(0);
    let exec =
        |script: &str| run(here, &["exec", "jobs", "sh", "-c", script]).assert_code(0).stdout;

    assert_eq!(exec("echo kept > /data/note; ls /data/mnt/bin/busybox"), "/data/mnt/bin/busybox\n");
    assert_eq!(
        exec("cat /etc/app/config; echo new > /etc/app/config; ls /etc/app"),
        "old\nconfig\n"
    );
    assert_eq!(fs::read_to_string(here.join("config")).unwrap(), "new\n");
    // The first module is asked for by name, and the second by the kernel.
    let script = "modprobe dummy; mount -t binfmt_misc none /mnt; umount /mnt; cut -d ' ' -f 1 /proc/modules";
    let loaded = exec(script);
    assert!(loaded.contains("dummy\n") && loaded.contains("binfmt_misc\n"), "{loaded}");

    run(here, &["cp", "tree", "jobs:/data"]).assert_code(0);
    assert_eq!(exec("/data/tree/sub/script; chmod u+s /data/tree/sub/script"), "ran\n");
    run(here, &["cp", "jobs:/data/tree/.", "back"]).assert_code(0);
    assert_eq!(here.join("back/sub/script").metadata().unwrap().mode() & 0o7777, 0o755);
    for (paths, problem) in [
        (["jobs:/gone", "."], "in jobs: /gone: No such file"),
        (["gone", "jobs:/"], "copy: gone: No such file"),
        (["config", "jobs:/data/mnt"], "Read-only file system"),
        (["config", "nobody:/"], "no running VM"),
    ] {
        let stderr = run(here, &[&["cp"], &paths[..]].concat()).assert_code(1).stderr;
        assert!(stderr.contains(problem), "{stderr}");
    }

    // A child in a session of its own is told too, and another command is not.
    exec("sleep 1000 > /dev/null 2>&1 &");
    let script = "setsid sh -c 'trap \"echo child; exit\" TERM; while :; do sleep 0.1; done' &
                  trap 'wait; echo parent; exit 0' TERM; wait";
    let timed_out =
        run(here, &["exec", "--timeout", "3s", "jobs", "sh", "-c", script]).assert_code(137);
    assert_eq!(timed_out.stdout, "child\nparent\n");
    assert_eq!(exec("ps | grep -c '[s]leep 1000'"), "1\n");

    run(here, &["stop", "jobs"]).assert_code(0);
    assert_eq!(ext4.read("/note"), "kept\n");
    ext4.assert_clean_ext4();
    assert_eq!(differences(&Snapshot::of(root.path()), &before), [""; 0]);
}

#[test]
fn a_disk_on_a_mount_point_that_was_made_for_it_ends_clean() {
    let tree = Tree::new();
    let root = tree.ext4();
    let data = tree.ext4();
    let flags = ["--disk", &data.with_options("at=/new/data")];
    let output = Process::run(&mut shell(&root, &flags, "echo kept > /new/data/note"));
    assert_eq!(output.assert_code(0).stderr, "");
    assert_eq!(data.read("/note"), "kept\n");
    data.assert_clean_ext4();
    root.assert_clean_ext4();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_timeout_gives_each_process_one_sigterm_and_time_to_finish() {
    let child = "trap 'echo term; sleep 1; echo saved; exit' TERM; while :; do sleep 0.1; done";
    let script = format!("setsid sh -c \"{child}\" 2> /dev/null & wait");
    let output = Process::run(&mut shell(Tree::new().path(), &["--timeout", "3s"], &script));
    assert_eq!(output.assert_code(137).stdout, "term\nsaved\n");
}

#[test]
#[ignore = "it boots Linux four times; `scripts/test --long` runs it"]
fn modprobe_and_the_name_server_work_in_every_kind_of_root_and_leave_it_as_it_was() {
    let tree = Tree::new();
    let before = Snapshot::of(tree.path());
    let (ext4, erofs) = (tree.ext4(), tree.erofs());
    let script =
        "modprobe dummy && grep -c ^dummy /proc/modules && grep nameserver /etc/resolv.conf";
    for root in [ext4.path(), erofs.path(), tree.path()] {
        let output = Process::run(&mut shell(root, &["--net", "user"], script)).assert_code(0);
        assert_eq!((&*output.stdout, &*output.stderr), ("1\nnameserver 10.0.2.3\n", ""));
    }
    assert_eq!(differences(&Snapshot::of(tree.path()), &before), [""; 0]);
    assert_eq!(ext4.read("/etc/resolv.conf"), "");

    // What the guest makes in a directory that was only made up is kept.
    let script = "mkdir /lib/modules/other && echo kept > /lib/modules/other/file";
    Process::run(&mut shell(tree.path(), &[], script)).assert_code(0);
    assert_eq!(fs::read_to_string(tree.path().join("lib/modules/other/file")).unwrap(), "kept\n");
}
