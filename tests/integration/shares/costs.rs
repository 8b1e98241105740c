//! What reading and writing a share costs in faults and requests. `--nocapture` shows the counts.

use std::fs::File;

use crate::guests::Guest;
use crate::support::{Cost, Dir, MIB, allocated, mount, pattern, vm};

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
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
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
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn sequential_dax_writes_and_pmem_reads_take_few_violations_and_holes_stay() {
    const PAGES: u64 = (FILE_MIB * MIB / 4096) as u64;
    let dir = with_large_file();
    let large = File::open(dir.join("large")).unwrap();
    // Pages that are dirty already would be mapped for writing in any case.
    large.sync_all().unwrap();
    File::create(dir.join("sparse")).unwrap().set_len((FILE_MIB * MIB) as u64).unwrap();
    let mut guest = vm()
        .flag("--share", dir.share("dax", ",dax,window=512M"))
        .flag("--pmem", format!("{},ro", dir.join("large").display()))
        .boot();
    mount(&mut guest, "dax", "dax");
    let modified = large.metadata().unwrap().modified().unwrap();
    let read = Cost::of(&mut guest, "dd if=/dev/pmem0 of=/dev/null bs=1M iflag=direct");
    // Each interrupt that comes while the guest waits adds one, and an emulator waits long.
    assert!(read.print("reading pmem").violations_in("pmem") <= PAGES / 20);
    assert_eq!(large.metadata().unwrap().modified().unwrap(), modified);

    let write = |file: &str, options: &str| {
        format!("dd if=/dev/zero of=/tmp/dax/{file} conv=notrunc {options}")
    };
    let written = Cost::of(&mut guest, &write("large", &format!("bs=1M count={FILE_MIB}")));
    // Each write-back of the host's that comes meanwhile adds 512.
    assert!(written.print("writing through DAX").violations_in("dax") <= PAGES / 20);
    assert!(dir.read("large") == vec![0; FILE_MIB * MIB]);

    // A short run fills nothing beyond its end, and a long one at most the next 2 MiB.
    guest.run(&write("sparse", "bs=1M count=5"));
    assert_eq!(allocated(&dir.join("sparse")), 5 * MIB);
    guest.run(&write("sparse", "bs=1M seek=10 count=20"));
    let page = write("sparse", "bs=4k count=1 seek=$((piece * 512))");
    guest.run(&format!("for piece in $(seq 15 24); do {page}; done"));
    assert!(allocated(&dir.join("sparse")) <= 27 * MIB + 10 * 4096);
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
