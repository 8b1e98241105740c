//! The root needs no init and no mount points, and gains only what the command writes.

use std::ffi::OsStr;
use std::fs;

use turnstile_lab::Process;

use crate::guests::snapshot::{Snapshot, differences};
use crate::guests::{Tree, run, tool};
use crate::{shell, turnstile};

/// Uses each of the places that [`only_bin`] lacks.
const USES_EVERYTHING: &str = "set -e; cat /proc/version /sys/kernel/profiling > /dev/null; \
                               touch /tmp/a /run/b /dev/shm/c; cat /mnt/data/in > /mnt/data/out";

fn only_bin() -> Tree {
    let tree = Tree::new();
    for entry in fs::read_dir(tree.path()).unwrap().flatten().filter(|it| it.file_name() != "bin") {
        fs::remove_dir(entry.path()).unwrap();
    }
    tree
}

#[track_caller]
fn use_everything(root: &(impl AsRef<OsStr> + ?Sized), more: &str) {
    let data = tempfile::tempdir().unwrap();
    fs::write(data.path().join("in"), "shared").unwrap();
    let share = format!("data={}", data.path().display());
    let script = format!("{USES_EVERYTHING}; {more}");
    let output = Process::run(&mut shell(root, &["--share", &share], &script)).assert_code(0);
    assert_eq!((&*output.stdout, &*output.stderr), ("", ""));
    assert_eq!(fs::read_to_string(data.path().join("out")).unwrap(), "shared");
}

#[test]
fn a_directory_gains_only_what_the_command_writes() {
    let root = only_bin();
    let before = Snapshot::of(root.path());
    use_everything(root.path(), "sleep 1.1; echo > /note; test -e /proc/1");
    assert_eq!(differences(&before, &Snapshot::of(root.path())), ["note"]);
}

#[test]
fn a_writable_image_gains_only_what_the_command_writes() {
    let root = only_bin().ext4();
    use_everything(&root, "echo kept > /note");
    root.assert_clean_ext4();
    let listing = run(tool("debugfs").args(["-R", "ls -p /"]).arg(&root));
    let live = listing.lines().filter(|line| !line.starts_with("/0/"));
    let mut names: Vec<_> = live.filter_map(|line| line.split('/').nth(5)).collect();
    names.sort_unstable();
    assert_eq!(names, [".", "..", "bin", "lost+found", "note"]);
}

#[test]
fn a_read_only_image_needs_no_mount_points_either() {
    use_everything(
        &only_bin().erofs(),
        "! touch /note 2> /dev/null && ! touch /mnt/note 2> /dev/null",
    );
}

#[test]
fn a_read_only_directory_keeps_what_it_has_beside_a_mount_point() {
    let root = only_bin();
    fs::create_dir_all(root.path().join("mnt/cdrom/track")).unwrap();
    use_everything(&format!("{},ro", root.path().display()), "test -d /mnt/cdrom/track");
}

#[test]
fn an_ephemeral_root_takes_any_change_and_keeps_none() {
    let tree = only_bin();
    let script = "echo new > /note; mv /bin /sbin; cat /note; rm /sbin/cat";
    let image = tree.ext4();
    let before = (Snapshot::of(tree.path()), fs::read(image.path()).unwrap());
    for root in [tree.path(), image.path()] {
        let output = Process::run(&mut shell(root, &["--ephemeral"], script)).assert_code(0);
        assert_eq!(output.stdout, "new\n");
    }
    assert_eq!(differences(&before.0, &Snapshot::of(tree.path())), [""; 0]);
    assert!(before.1 == fs::read(image.path()).unwrap());
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn the_hosts_own_root_runs_make_where_the_user_is() {
    let project = tempfile::tempdir().unwrap();
    let results = tempfile::tempdir().unwrap();
    let recipe = "test:\n\t@echo $(GREETING) $(UNSET)> made\n\t@cp made /new/place\n";
    fs::write(project.path().join("Makefile"), recipe).unwrap();
    let share = format!("out={},at=/new/place", results.path().display());
    let flags = ["--ephemeral", "--share", &share, "--env", "GREETING", "--env", "UNSET"];
    let mut command = turnstile("/", &flags, &["make", "test"]);
    Process::run(command.current_dir(&project).env("GREETING", "a=b c")).assert_code(0);
    assert_eq!(fs::read_to_string(results.path().join("made")).unwrap(), "a=b c\n");
    assert!(!project.path().join("made").exists() && !fs::exists("/new").unwrap());
}
