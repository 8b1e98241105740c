//! A share behaves as the host's file systems do: mounts, overlays, ACLs and privileges.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};

use crate::guests::{Guest, run, tool};
use crate::host_mounts::{LoopDevice, Mount};
use crate::support::{Cost, Dir, Tools, mount, power_off, vm};

const AS_USER: &str = "/tmp/tools/setpriv --reuid=1000 --regid=1000 --clear-groups";

fn on_host(dir: &Dir, script: &str) -> String {
    run(tool("sh").args(["-ec", script]).current_dir(dir.path()))
}

fn assert_mounts_are_file_systems_that_sync_reaches(guest: &mut Guest, images: &Dir) {
    assert_eq!(guest.run("stat -c %d . disk/. overlay/. | sort -u | wc -l"), "3");
    guest.run("echo unsynced-in-a-mount >disk/note && sync");
    on_host(images, "grep -q unsynced-in-a-mount disk");
}

fn assert_only_the_written_link_changes(guest: &mut Guest, dir: &Dir) {
    guest.run("exec 8<overlay/a; echo new >overlay/b; exec 8<&-");
    assert_eq!(guest.run("echo $(cat overlay/a overlay/b)"), "old new");
    assert_eq!(on_host(dir, "cat overlay/a overlay/b"), "old\nnew\n");
    guest.run("ln overlay/b overlay/c && echo both >overlay/c");
    assert_eq!(guest.run("echo $(cat overlay/a overlay/b)"), "old both");
    // Each name may have an inode of its own in the guest, with its own idea of the size.
    guest.run("(cd /tmp/writeback/overlay; exec 7>>b 8>>c; echo 1 >&7; echo 2 >&8)");
    assert_eq!(on_host(dir, "cat overlay/b"), "both\n1\n2\n");
}

fn assert_acls_hold(guest: &mut Guest, dir: &Dir) {
    on_host(
        dir,
        "echo text | tee denied >granted; chmod 644 denied; chmod 600 granted; mkdir team
         setfacl -m u:1000:- denied; setfacl -m u:1000:r granted; setfacl -dm u:1000:rw team",
    );
    guest.run(&format!("! {AS_USER} cat denied && {AS_USER} cat granted"));
    guest.run(&format!("(umask 077; touch team/new) && {AS_USER} sh -c 'echo >team/new'"));
    // On a submount only the server knows of ACLs. A mount whose root has one is no submount.
    on_host(dir, "cp -a denied disk; cp -a denied granted with-acl");
    guest.run(&format!("! {AS_USER} cat disk/denied && {AS_USER} cat disk/note"));
    guest.run(&format!("! {AS_USER} cat with-acl/denied && {AS_USER} cat with-acl/granted"));
}

fn assert_privileges_stay_in_the_guest(guest: &mut Guest, dir: &Dir, privileged: &Dir) {
    for tag in ["data", "privileged"] {
        guest.run(&format!("cd /tmp/{tag} && touch program && chmod 4755 program"));
        guest.run("mknod zero c 1 5 && touch ping && setcap cap_net_raw+ep ping");
        assert_eq!(guest.run("stat -c %a program; getcap ping"), "4755\nping cap_net_raw=ep");
        assert_eq!(guest.run("head -c 3 $(find . -maxdepth 1 -type c) | wc -c"), "3");
    }
    for (dir, is_live) in [(dir, false), (privileged, true)] {
        let status = |name| fs::metadata(dir.join(name)).unwrap();
        assert_eq!(status("program").mode() & libc::S_ISUID != 0, is_live);
        assert_eq!(status("zero").file_type().is_char_device(), is_live);
        assert_eq!(on_host(dir, "getcap ping").contains("cap_net_raw"), is_live);
    }
    guest.run("cd /tmp/data && echo >>ping && test -z \"$(getcap ping)\"");
    guest.run(&format!("chmod 4777 program && {AS_USER} /tmp/tools/fallocate -l 1M program"));
    assert_eq!(guest.run("stat -c %a program"), "777");
}

fn assert_the_host_copies(guest: &mut Guest, dir: &Dir) {
    dir.write("source", "copied");
    let cost = Cost::of(guest, "/tmp/tools/cp source copy");
    assert!(cost.requests("data", "copy_file_range") > 0);
    assert_eq!(cost.requests("data", "write"), 0);
    assert_eq!(dir.read("copy"), b"copied");
}

#[test]
fn a_share_behaves_as_the_hosts_file_systems_do() {
    let [dir, privileged, images] = [(); 3].map(|()| Dir::new());
    fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
    File::create(images.join("disk")).unwrap().set_len(16 << 20).unwrap();
    let device = LoopDevice::attach(&images.join("disk"), 512);
    let _disk = Mount::ext4(&device, dir.join("disk"));
    on_host(&images, "mkdir lower upper work; echo old >lower/a; ln lower/a lower/b");
    let layers =
        format!("lowerdir={0}/lower,upperdir={0}/upper,workdir={0}/work", images.path().display());
    let _overlay = Mount::in_memory("overlay", &format!("{layers},index=off"), dir.join("overlay"));

    let _with_acl = Mount::in_memory("tmpfs", "mode=755", dir.join("with-acl"));
    on_host(&dir, "setfacl -m u:1000:rx with-acl");

    let tools = Tools::installed(&["cp", "fallocate", "getcap", "setcap", "setpriv"]);
    fs::set_permissions(tools.0.path(), Permissions::from_mode(0o755)).unwrap();
    let mut guest = tools.boot(
        vm().flag("--share", dir.share("data", ""))
            .flag("--share", dir.share("writeback", ",writeback"))
            .flag("--share", privileged.share("privileged", ",privileged")),
    );
    mount(&mut guest, "data", "rw");
    mount(&mut guest, "writeback", "rw");
    mount(&mut guest, "privileged", "rw");
    guest.run("cd /tmp/data");
    assert_mounts_are_file_systems_that_sync_reaches(&mut guest, &images);
    assert_only_the_written_link_changes(&mut guest, &dir);
    assert_acls_hold(&mut guest, &dir);
    assert_privileges_stay_in_the_guest(&mut guest, &dir, &privileged);
    assert_the_host_copies(&mut guest, &dir);
    power_off(guest);
}
