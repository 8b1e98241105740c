//! File-system tests that were written elsewhere: fio's verify mode, fsx and pjdfstest.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::guests::{Vm, cached};
use crate::support::{Dir, Tools, mount, power_off, vm};

const FSX_CONFIG: &str = "
[weights]
close_open = 1
fsync = 0.2
invalidate = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
copy_file_range = 1
";

const PJDFSTEST_CONFIG: &str = "
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}

[settings]
naptime = 0.02
";

/// Each group gets a run of its own, so that no wait is long.
const PJDFSTEST_GROUPS: &str = "chmod chown ftruncate link mkdir mkfifo mknod open posix_fallocate rename rmdir symlink truncate unlink utimensat";

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn fio_and_fsx_read_back_what_they_wrote() {
    let tools = Tools::new(&cached("fstests/bin/fsx"));
    tools.0.write("fsx.toml", FSX_CONFIG);
    let [plain, writeback, dax] = [(); 3].map(|()| Dir::new());
    let mut guest = tools.boot(
        vm().flag("--share", plain.share("plain", ""))
            .flag("--share", writeback.share("writeback", ",writeback"))
            .flag("--share", dax.share("dax", ",dax,window=64M")),
    );
    for (tag, options) in [("plain", "rw"), ("writeback", "rw"), ("dax", "dax")] {
        mount(&mut guest, tag, options);
        guest.run(&format!(
            "fio --directory=/tmp/{tag} --size=3M --rw=randwrite --bsrange=4k-64k \
             --verify=crc32c --verify_state_save=0 --name=buffered --name=mapped --ioengine=mmap \
             --name=direct --direct=1 --ioengine=libaio --iodepth=16"
        ));
        let fsx = "/tmp/tools/fsx -f /tmp/tools/fsx.toml -N 500 -S 1 -P /tmp";
        let verdict = guest.run(&format!("{fsx} /tmp/{tag}/fsx"));
        assert!(verdict.contains("A-OK"), "{tag}: {verdict}");
    }
    power_off(guest);
}

/// Nothing may fail, because nothing does on stock virtiofsd.
fn assert_pjdfstest_passes(vm: Vm, dir: &Dir, mount_options: &str) {
    fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
    let tools = Tools::new(&cached("fstests/bin/pjdfstest"));
    tools.0.write("config.toml", PJDFSTEST_CONFIG);
    tools.0.write("passwd", "root:x:0:0::/:\nnobody:x:65534:65534::/:\ntests:x:1000:1000::/:\n");
    tools.0.write("group", "root:x:0:\nnobody:x:65534:\ntests:x:1000:\n");
    // The suite runs a renamed `sleep` to keep a file busy. BusyBox would exit at once.
    fs::copy("/bin/sleep", tools.0.path().join("sleep")).unwrap();
    let mut guest = tools.boot(vm);
    guest.run("export PATH=/tmp/tools:$PATH; sleep=$(which sleep); $sleep --version");
    guest.run("mount -t tmpfs etc /etc && cp /tmp/tools/passwd /tmp/tools/group /etc");
    mount(&mut guest, "suite", mount_options);

    // Under a path of exactly 9 bytes, its tests of the longest path overflow in their own arithmetic.
    let suite = "NO_COLOR=1 /tmp/tools/pjdfstest -c /tmp/tools/config.toml -p /tmp/suite";
    for group in PJDFSTEST_GROUPS.split_whitespace() {
        // Into a file, because the console takes an exit for each byte.
        let line = format!("{suite} tests::{group}:: >/tmp/out 2>&1; cat /tmp/out >>/tmp/log");
        println!("{group}: {}", guest.run(&format!("{line}; grep Summary /tmp/out")));
    }
    let failed = guest.run("grep -A1 'FAILED$' /tmp/log || true");
    let passed: u32 = guest.run("grep -c ' ok$' /tmp/log").parse().unwrap();
    println!("{passed} passed");
    assert!(failed.is_empty() && passed > 370, "{passed} passed, and these failed:\n{failed}");
    power_off(guest);
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn pjdfstest_passes_without_dax() {
    let dir = Dir::new();
    assert_pjdfstest_passes(vm().flag("--share", dir.share("suite", "")), &dir, "rw");
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn pjdfstest_passes_with_dax() {
    let dir = Dir::new();
    assert_pjdfstest_passes(
        vm().flag("--share", dir.share("suite", ",dax,window=64M")),
        &dir,
        "dax",
    );
}
