//! The ways in which a run ends can be told apart, and the orderly ones leave the disks clean.

use turnstile_lab::Signal;

use crate::support::{Tree, Vm, initrd, kernel};

const CRASH: &str = "echo c >/proc/sysrq-trigger";

fn assert_ends_cleanly(line: &str, reason: &str) {
    let root = Tree::new().ext4();
    let data = Tree::new().ext4();
    let mut guest = Vm::with_root(&root).flag("--disk", &data).flag("--stop-timeout", "2").boot();
    guest.run("mount /dev/vdb /mnt && echo kept | tee /file /mnt/file");
    // This process ignores SIGHUP and SIGTERM, and its open file would keep the root writable.
    guest.run("(trap '' HUP TERM; sleep 1000 >/held &)");
    guest.end_with(line).assert(reason, 0);
    for image in [root, data] {
        assert_eq!(image.read("/file"), "kept\n");
        image.assert_clean_ext4();
    }
}

#[test]
fn reboot_leaves_every_disk_clean() {
    assert_ends_cleanly("reboot", "reboot");
}

#[test]
fn a_forced_poweroff_leaves_every_disk_clean() {
    assert_ends_cleanly("poweroff -n -f", "poweroff");
}

#[test]
fn a_panic_is_reported() {
    let root = Tree::new().ext4();
    // The kernel would now wait for ever, so only pvpanic can tell.
    let guest = Vm::with_root(&root).flag("--cmdline", "panic=0").boot();
    // Linux prints this line after its report.
    let ended = guest.end_with(CRASH).assert("panic", 1).assert_console_has("end Kernel panic");
    assert!(ended.output.stderr.contains("panic"), "{}", ended.output.stderr);
}

#[test]
fn a_panic_is_not_taken_for_a_reboot_without_pvpanic() {
    let initrd = initrd("");
    let guest = Vm::with_kernel(&kernel::vmlinux()).flag("--initrd", &initrd).boot();
    guest.end_with(CRASH).assert("panic", 1);
}

#[test]
fn sigterm_shuts_the_shell_down_cleanly() {
    let root = Tree::new().ext4();
    let mut guest = Vm::with_root(&root).boot();
    guest.run("echo unsynced >/file");
    let slow_writer = "trap 'sleep 6; echo slow >>/file; exit' TERM; echo >/ready; \
                       while :; do sleep 0.1; done";
    guest.run(&format!("(({slow_writer}) &); until test -e /ready; do sleep 0.1; done"));
    guest.process.signal(Signal::TERM);
    guest.finish().assert_console_has("Power down");
    assert_eq!(root.read("/file"), "unsynced\nslow\n");
    root.assert_clean_ext4();
}

#[test]
fn sigterm_reaches_the_init_of_the_image() {
    let inittab = "::respawn:-/bin/sh\n::shutdown:/bin/farewell\n";
    let farewell = "#!/bin/sh\necho goodbye >/file\nmount -o remount,ro /\npoweroff -f\n";
    let root = Tree::new().with_busybox_init(inittab).with_executable("bin/farewell", farewell);
    let root = root.ext4();
    let mut guest = Vm::with_root(&root).boot();
    assert_eq!(guest.run("readlink /proc/1/exe"), "/bin/busybox");
    guest.process.signal(Signal::TERM);
    guest.finish().assert_console_has("Power down");
    assert_eq!(root.read("/file"), "goodbye\n");
    root.assert_clean_ext4();
}

#[test]
fn a_press_that_comes_before_the_init_listens_is_not_lost() {
    let late = "#!/bin/sh\necho early; sleep 2; exec /bin/busybox init\n";
    let tree = Tree::new().with_busybox_init("::shutdown:/bin/umount -ar\n");
    let root = tree.with_executable("bin/late", late).ext4();
    let mut guest = Vm::with_root(&root).flag("--cmdline", "init=/bin/late").start();
    guest.process.wait_for("early");
    guest.process.signal(Signal::TERM);
    guest.finish().assert("poweroff", 0);
    root.assert_clean_ext4();
}

#[test]
fn a_panic_is_seen_without_pvpanic_under_firecrackers_usual_command_line() {
    let initrd = crate::support::initrd("");
    let vm = Vm::with_kernel(&crate::support::kernel::vmlinux()).flag("--initrd", &initrd);
    vm.flag("--cmdline", "reboot=k panic=1").boot().end_with("exit").assert("panic", 1);
}
