//! What reading and writing a share costs in faults and requests. `--nocapture` shows the counts.

use crate::guests::Guest;
use crate::support::{Cost, Dir, MIB, mount, pattern, vm};

const FILE_MIB: usize = 256;

/// What Cloud Hypervisor takes to read the file: one for each 4 KiB of its shared memory.
const PEER_VIOLATIONS: u64 = 67_000;

fn with_large_file() -> Dir {
    let dir = Dir::new();
    dir.write("large", pattern(1, FILE_MIB * MIB));
    dir
}

fn read(guest: &mut Guest, tag: &str) -> Cost {
    let dd = format!("dd if=/tmp/{tag}/large of=/dev/null bs=1M");
    Cost::of(guest, &format!("{dd} 2>&1 | grep '^{FILE_MIB}+0 records in'"))
}

#[test]
fn dax_reads_without_requests_and_eagerly_with_a_tenth_of_the_violations() {
    let dir = with_large_file();
    let share = |tag| dir.share(tag, &format!(",dax={tag},window=512M"));
    let mut guest = vm().flag("--share", share("eager")).flag("--share", share("lazy")).boot();
    let [eager, lazy] = ["eager", "lazy"].map(|tag| {
        mount(&mut guest, tag, "dax");
        let cost = read(&mut guest, tag).print(&format!("dax={tag}"));
        assert_eq!(cost.requests(tag, "read"), 0);
        cost
    });
    assert!(lazy.violations_in("dax") > 0);
    assert!(10 * eager.violations() <= lazy.violations());
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn huge_pages_and_prefault_remove_the_violations_of_a_first_read() {
    let dir = with_large_file();
    let [small, default, prefaulted] =
        [&["--huge-pages", "off"][..], &[], &["--prefault"]].map(|flags| {
            let mut guest = vm().flag("--share", dir.share("plain", "")).flags(flags).boot();
            mount(&mut guest, "plain", "rw");
            read(&mut guest, "plain").print(&format!("{flags:?}")).violations()
        });
    assert!(small > PEER_VIOLATIONS / 2);
    assert!(default <= PEER_VIOLATIONS / 10 && prefaulted <= PEER_VIOLATIONS / 100);
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn the_guests_cache_saves_a_second_read_and_gathers_small_writes() {
    const WRITES: u64 = 4096;
    let dir = with_large_file();
    let mut guest = vm()
        .flag("--share", dir.share("never", ",cache=never"))
        .flag("--share", dir.share("auto", ""))
        .flag("--share", dir.share("always", ",cache=always"))
        .flag("--share", dir.share("writeback", ",writeback"))
        .boot();
    let [never, auto, always] = ["never", "auto", "always"].map(|tag| {
        mount(&mut guest, tag, "rw");
        ["first", "second"].map(|pass| {
            read(&mut guest, tag).print(&format!("cache={tag}, {pass} read")).requests(tag, "read")
        })
    });
    assert!(never[0] > 0 && never[1] == never[0]);
    assert!(auto[0] > 0 && always[0] > 0 && always[1] <= always[0] / 100);

    mount(&mut guest, "writeback", "rw");
    let [through, back] = ["auto", "writeback"].map(|tag| {
        let dd = format!("dd if=/dev/zero of=/tmp/{tag}/{tag} bs=4k count={WRITES} conv=fsync");
        let cost = Cost::of(&mut guest, &dd).print(&format!("{tag}, small writes"));
        assert_eq!(dir.read(tag).len() as u64, WRITES * 4096);
        assert!(cost.requests(tag, "getattr") <= WRITES / 10, "{tag}");
        cost.requests(tag, "write")
    });
    assert!(through == WRITES && back <= WRITES / 10);
}
