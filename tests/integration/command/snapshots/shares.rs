//! A guest whose root is a share, with files open, deleted, locked and mapped.

use std::fs::{self, File};

use rustix::fs::{FlockOperation, flock};
use turnstile::{Dax, Share, Vm};

use super::text;
use crate::guests::Tree;

/// Starts a shell that runs from a deleted program, holds files open, and does what it is asked.
const WARM_UP: &str = r#"set -e
mkfifo /dev/shm/ask /dev/shm/answer
mkdir /tmp/bin /tmp/cwd
cp /bin/busybox /tmp/bin/sh
cd /tmp/cwd
echo deleted > /deleted
echo one > /mnt/plain/deleted
exec 3>> /mnt/plain/log 4< /deleted 5>> /mnt/plain/deleted 6< /mnt/plain/deleted 7< /mnt/plain/replaced
dd bs=3 count=1 <&4 > /dev/null 2>&1
setsid /tmp/bin/sh -c 'while :; do read -r line < /dev/shm/ask; eval "$line" > /dev/shm/answer 2>&1; done' \
    < /dev/null > /dev/null 2>&1 &
echo true > /dev/shm/ask; cat /dev/shm/answer
rm /tmp/bin/sh /deleted /mnt/plain/deleted
setsid sh -c 'chroot /mnt/host /usr/bin/flock -s 0 && touch /dev/shm/locked' \
    < /mnt/plain/locked > /dev/null 2>&1 &
until grep -qs '^73 ' /proc/[0-9]*/syscall; do kill -0 $!; sleep 0.5; done
"#;

#[track_caller]
fn ask(vm: &Vm, line: &str) -> String {
    text(vm, &format!("echo '{line}' > /dev/shm/ask; cat /dev/shm/answer"))
}

#[test]
#[ignore = "it runs three Linux guests; `scripts/test --long` runs it"]
fn two_clones_go_on_with_what_the_guest_held() {
    let root = Tree::new();
    let [plain, saved] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let saved = saved.path().join("saved");
    fs::write(plain.path().join("replaced"), "old").unwrap();
    let locked = File::create(plain.path().join("locked")).unwrap();
    flock(&locked, FlockOperation::LockExclusive).unwrap();
    let root_share = Share::directory("rootfs", root.path()).dax(Dax::Eager).dax_window_mib(64);
    let builder = Vm::builder().root_share(root_share).memory_mib(128).agent(true);
    // BusyBox has no `flock`.
    let builder = builder.share(Share::directory("host", "/").read_only(true));
    let vm = builder.share(Share::directory("plain", plain.path())).start().unwrap();
    text(&vm, WARM_UP);
    vm.snapshot(&saved).unwrap();
    assert_eq!(ask(&vm, "cat <&4; cat <&7"), "eted\nold");
    drop(vm);
    fs::remove_file(plain.path().join("replaced")).unwrap();
    fs::write(plain.path().join("replaced"), "new").unwrap();

    let clones =
        ["first", "second"].map(|name| (name, Vm::restore(&saved).unwrap().start().unwrap()));
    for (name, clone) in &clones {
        assert_eq!(ask(clone, &format!("echo {name} >&3; echo {name} >&5; touch {name}")), "");
    }
    for (name, clone) in &clones {
        assert_eq!(ask(clone, "cat <&4; cat <&6"), format!("eted\none\n{name}"));
        let stale = ask(clone, "cat <&7");
        assert!(stale.contains("Stale file handle"), "{stale}");
        assert_eq!(text(clone, "cat /mnt/plain/replaced; test ! -e /dev/shm/locked"), "new");
        assert!(root.path().join("tmp/cwd").join(name).exists());
    }
    assert_eq!(fs::read_to_string(plain.path().join("log")).unwrap(), "first\nsecond\n");
    drop(locked);
    for (_, clone) in &clones {
        text(clone, "until test -e /dev/shm/locked; do sleep 0.5; done");
    }
}
