//! A container's root and volumes, as file systems.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use turnstile_lab::{Process, eventually, load_modules};

use crate::daemon::{Daemon, HOST_PROGRAMS};
use crate::network::host;

const WRITEBACK_INTERVAL: &str = "/proc/sys/vm/dirty_writeback_centisecs";

/// A file system in the daemon's directory, which is unmounted when this is dropped.
struct HostMount(PathBuf);

impl HostMount {
    fn ext4(daemon: &Daemon, name: &str) -> Self {
        load_modules(&["loop"]);
        let path = daemon.path(name);
        let dir = path.display();
        host(&format!("mkdir {dir}; mkfs.ext4 -q {dir}.img 8M; mount -o loop {dir}.img {dir}"));
        Self(path)
    }

    /// Mounts a tmpfs of one MiB.
    fn tmpfs(daemon: &Daemon, name: &str, flags: MountFlags) -> Self {
        let path = daemon.path(name);
        fs::create_dir_all(&path).unwrap();
        mount("tmpfs", &path, "tmpfs", flags, c"size=1m").unwrap();
        Self(path)
    }
}

impl Drop for HostMount {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

#[test]
fn the_flags_of_the_hosts_mounts_hold_and_a_failed_last_sync_is_the_status() {
    let daemon = Daemon::start();
    let strict = MountFlags::NOEXEC | MountFlags::NOSUID | MountFlags::NODEV;
    let mounts = [
        HostMount::tmpfs(&daemon, "plain", MountFlags::empty()),
        HostMount::tmpfs(&daemon, "plain/strict one", strict),
        HostMount::tmpfs(&daemon, "strict", strict),
        HostMount::tmpfs(&daemon, "strict/plain", MountFlags::empty()),
    ];
    for HostMount(dir) in &mounts {
        fs::copy("/usr/bin/true", dir.join("true")).unwrap();
    }
    File::create(daemon.path("strict/plain/sparse")).unwrap().set_len(2 << 20).unwrap();
    let file =
        format!("type=bind,src={},dst=/true,options=bind:ro", daemon.path("strict/true").display());
    let binds = [
        daemon.volume("plain", "/plain"),
        daemon.volume("strict", "/strict"),
        daemon.volume("plain", "/by-option") + ":noexec",
        file,
    ];
    let mut flags = [&HOST_PROGRAMS[..], &["--rm"]].concat();
    flags.extend(binds.iter().flat_map(|bind| ["--mount", bind]));
    // What is written to a mapping reaches the host, and finds it full, when no call can fail.
    let script = r#"
        for dir in /plain '/plain/strict one' /strict /strict/plain /by-option ''; do
            "$dir/true" 2> /dev/null; echo "$dir $?"
        done
        grep -c 'strict[^ /]* [^ ]* rw,nosuid,nodev,noexec' /proc/mounts
        perl -e 'open F, "+<", "/strict/plain/sparse" or die;
                 $at = syscall 9, 0, 2 << 20, 3, 1, fileno F, 0;
                 open R, "/dev/urandom"; print syscall(0, fileno R, $at, 2 << 20), "\n"'"#;
    let output = Process::run(&mut daemon.run("flags", &flags, script)).assert_code(125);
    assert_eq!(
        output.stdout,
        "/plain 0\n/plain/strict one 126\n/strict 126\n/strict/plain 0\n/by-option 126\n 126\n3\n2097152\n"
    );
    assert!(
        output.stderr.contains("last sync of /strict/plain failed: No space left"),
        "{output:?}"
    );
    drop(mounts.into_iter().rev().collect::<Vec<_>>());
    daemon.assert_nothing_is_left();
}

#[test]
fn a_root_and_its_volumes_are_file_systems_of_their_own_that_give_the_host_no_privilege() {
    let daemon = Daemon::start();
    let mounts = ["a", "b"].map(|name| HostMount::ext4(&daemon, name));
    let binds = ["a", "b", "acl"].map(|name| daemon.volume(name, &format!("/{name}")));
    host(&format!("setfacl -m u:1000:rx {}", daemon.path("acl").display()));
    let mut flags = HOST_PROGRAMS.to_vec();
    flags.extend(binds.iter().flat_map(|bind| ["--mount", bind]));
    daemon.detach("c", &flags, "touch /marker; sleep 1000");
    let inside = |script: &str| daemon.exec("c", script).assert_code(0).stdout;

    // Both volumes are new, so their files have the same inode numbers.
    let devices = inside("stat -c %d /marker /a/lost+found /b/lost+found");
    assert_eq!(devices.lines().collect::<BTreeSet<_>>().len(), 3, "{devices}");
    let snapshots = daemon.path("root/io.containerd.snapshotter.v1.overlayfs/snapshots");
    let layers = fs::read_dir(snapshots).unwrap().map(|it| it.unwrap().path().join("fs"));
    let snapshot = layers.into_iter().find(|layer| layer.join("marker").exists()).unwrap();
    let volume = daemon.path("a");

    assert_sync_reaches(&inside, &[&snapshot, &volume, &daemon.path("b")]);
    assert_only_the_snapshot_has_privileges(&inside, &snapshot, &volume);
    assert_locks_hold(&inside, &volume);
    assert_acls_hold(&inside, &daemon);
    daemon.remove("c");
    drop(mounts);
    daemon.assert_nothing_is_left();
}

fn assert_sync_reaches(inside: &dyn Fn(&str) -> String, dirs: &[&Path]) {
    // ext4 gives data its blocks when it writes it, which now only a sync makes it do.
    let interval = fs::read(WRITEBACK_INTERVAL).unwrap();
    fs::write(WRITEBACK_INTERVAL, "0").unwrap();
    let unwritten = || {
        let extents = |dir: &Path| host(&format!("filefrag -v {}/data", dir.display()));
        dirs.iter().filter(|dir| extents(dir).contains("delalloc")).count()
    };
    // The host may be writing back for another reason just now.
    eventually("no file is written yet", || {
        inside("for dir in / /a /b; do rm -f $dir/data; echo data >> $dir/data; done");
        (unwritten() == dirs.len()).then_some(())
    });
    inside("sync");
    assert_eq!(unwritten(), 0);
    fs::write(WRITEBACK_INTERVAL, interval).unwrap();
}

fn assert_only_the_snapshot_has_privileges(
    inside: &dyn Fn(&str) -> String,
    snapshot: &Path,
    volume: &Path,
) {
    let seen = inside(
        "set -e; for dir in / /a; do
            cd $dir; touch setuid capable; chmod 4755 setuid; mknod node c 1 3
            setcap cap_net_raw+ep capable
            stat -c '%a %F' setuid node; getcap capable
        done",
    );
    let expected = "4755 regular empty file\n644 character special file\ncapable cap_net_raw=ep\n";
    assert_eq!(seen, expected.repeat(2));
    let privileges = |dir: &Path| {
        [
            dir.join("setuid").metadata().unwrap().mode() & libc::S_ISUID != 0,
            dir.join("node").metadata().unwrap().file_type().is_char_device(),
            !host(&format!("getcap {}/capable", dir.display())).is_empty(),
        ]
    };
    assert_eq!(privileges(snapshot), [true; 3]);
    assert_eq!(privileges(volume), [false; 3]);
}

fn assert_locks_hold(inside: &dyn Fn(&str) -> String, volume: &Path) {
    let lock = File::create(volume.join("lock")).unwrap();
    lock.lock().unwrap();
    let try_lock = "flock -n /a/lock true; echo $?";
    assert_eq!(inside(try_lock), "1\n");
    drop(lock);
    assert_eq!(inside(try_lock), "0\n");
}

fn assert_acls_hold(inside: &dyn Fn(&str) -> String, daemon: &Daemon) {
    for volume in ["acl", "a"] {
        host(&format!(
            "cd {}; echo denied > denied; echo granted > granted; echo open > open
             chmod 644 denied open; chmod 600 granted
             setfacl -m u:1000:- denied; setfacl -m u:1000:r granted",
            daemon.path(volume).display()
        ));
    }
    // Only a volume whose top directory has an ACL can grant more than its modes do.
    let files = "/acl/denied /acl/granted /a/denied /a/open";
    let as_user = "/usr/bin/setpriv --reuid 1000 --regid 1000 --clear-groups";
    assert_eq!(inside(&format!("{as_user} cat {files}; true")), "granted\nopen\n");
}
