//! Trees of many files.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{XattrFlags, setxattr};
use turnstile_emulator::find_program;

use crate::guests::{Guest, run, tool};
use crate::support::{Cost, Dir, Snapshot, Tools, differences, mount, power_off, vm};

const FILES: u32 = 2000;

/// The options with which tar makes equal archives of equal trees.
const PACK: &str = "-c -b 512 --xattrs --numeric-owner --sort=name --format=posix \
                    --pax-option=exthdr.name=%d/Pax/%f,delete=atime,delete=ctime";

fn write_source_tree(root: &Path) {
    const FILES_PER_DIRECTORY: u32 = 16;
    for number in 0..FILES {
        let directory = number / FILES_PER_DIRECTORY;
        let directory = root.join(format!("part{}/module {directory}", directory % 7));
        fs::create_dir_all(&directory).unwrap();
        let ending: &[u8] = if number % 9 == 0 { b"\xff\xfe.c" } else { b".c" };
        let name = [number.to_string().as_bytes(), ending].concat();
        let path = directory.join(OsStr::from_bytes(&name));
        let owner = [0, 0, 1000, 70_000][number as usize % 4];
        if number % 20 == 1 {
            symlink(OsStr::from_bytes(b"../nowhere\xff"), &path).unwrap();
            lchown(&path, Some(1000), Some(1001)).unwrap();
            continue;
        }
        fs::write(&path, format!("line of {number}\n").repeat(number as usize % 400)).unwrap();
        lchown(&path, Some(owner), Some(owner / 2)).unwrap();
        let mode = [0o644, 0o755, 0o600, 0o444, 0o4755, 0o2750, 0][number as usize % 7];
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        if number % 11 == 0 {
            setxattr(&path, "user.origin", &number.to_le_bytes(), XattrFlags::empty()).unwrap();
        }
        if number % 25 == 0 {
            fs::hard_link(&path, root.join(format!("link{number}"))).unwrap();
        }
    }
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn a_source_tree_is_unpacked_compared_and_deleted() {
    let source = Dir::new();
    let dir = Dir::new();
    let tools = Tools::new(&find_program("tar", &[]).unwrap());
    write_source_tree(&source.join("tree"));
    let mut pack = tool("tar");
    pack.env("LC_ALL", "C").current_dir(source.path()).args(PACK.split(' '));
    run(pack.arg("-f").arg(tools.0.join("tree.tar")).arg("tree"));

    let mut guest = tools.boot(vm().flag("--share", dir.share("work", ",privileged")));
    // Each step is tens of thousands of requests.
    guest.process = guest.process.timeout(Duration::from_secs(900));
    mount(&mut guest, "work", "rw");
    guest.run("cd /tmp/work");
    let unpack = "/tmp/tools/tar -xp -b 512 --xattrs --numeric-owner -f /tmp/tools/tree.tar";
    Cost::of(&mut guest, unpack).print("unpack");
    let [original, unpacked] = [&source, &dir].map(|dir| Snapshot::of(&dir.join("tree")));
    assert_eq!(differences(&original, &unpacked), [""; 0]);

    // A new mount, so that nothing is answered from the guest's cache.
    guest.run("cd / && umount /tmp/work && mount -t virtiofs work /mnt && cd /mnt");
    Cost::of(&mut guest, &format!("/tmp/tools/tar {PACK} -f again.tar tree")).print("pack");
    assert!(dir.read("again.tar") == tools.0.read("tree.tar"));

    Cost::of(&mut guest, "rm -r tree again.tar").print("delete");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    power_off(guest);
}

/// How many descriptors the VM's descendants hold, which are its server.
fn descriptors_of_server(guest: &Guest) -> usize {
    let mut pending = children(&guest.process.id().to_string());
    let mut count = 0;
    while let Some(process) = pending.pop() {
        count += fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
        pending.extend(children(&process));
    }
    count
}

fn children(parent: &str) -> Vec<String> {
    let line = format!("PPid:\t{parent}\n");
    let is_child = |process: &String| {
        fs::read_to_string(format!("/proc/{process}/status")).is_ok_and(|text| text.contains(&line))
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_child).collect()
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn the_servers_descriptors_stay_bounded_on_a_tree_ten_times_as_large() {
    const PARTS: u32 = 10;
    const FILES_PER_DIRECTORY: u32 = 50;
    let dir = Dir::new();
    for directory in 0..PARTS * FILES / FILES_PER_DIRECTORY {
        let directory = dir.join(&format!("{}/{directory}", directory % PARTS));
        fs::create_dir_all(&directory).unwrap();
        for file in 0..FILES_PER_DIRECTORY {
            File::create(directory.join(file.to_string())).unwrap();
        }
    }
    dir.write("0/0/0", "first");
    let mut guest = vm().flag("--share", dir.share("work", ",cache=always")).boot();
    mount(&mut guest, "work", "rw");
    let walk = |part| {
        assert_eq!(guest.run(&format!("find /tmp/work/{part} -type f | wc -l")), FILES.to_string());
        descriptors_of_server(&guest)
    };
    let held: Vec<_> = (0..PARTS).map(walk).collect();
    println!("descriptors after each {FILES} files: {held:?}");
    assert!(held.iter().all(|count| (1..1100).contains(count)));
    // The guest still knows this file, whose descriptor has long been closed.
    assert_eq!(guest.run("cat /tmp/work/0/0/0"), "first");
    power_off(guest);
}
