//! Mapped reads, where a mapping differs from a system call.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;
use turnstile_devices::testing::{Via, wait_until};
use turnstile_devices::virtio::block::{Engine, allow_mapped_disks};

use crate::rig::*;

fn with_engine(image: NamedTempFile, engine: Engine) -> Rig {
    Rig::on(image, Via::Mmio, |_, options| options.engine = engine)
}

fn mapped(image: NamedTempFile) -> Rig {
    let mut rig = with_engine(image, Engine::Mmap);
    warm_up(&mut rig);
    assert!(is_mapped(&rig));
    rig
}

fn is_mapped(rig: &Rig) -> bool {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.contains(rig.image.path().file_name().unwrap().to_str().unwrap())
}

fn warm_up(rig: &mut Rig) {
    for _ in 0..200 {
        rig.read(0, 512).unwrap();
    }
}

fn page_table_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPTE:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn reads_see_writes_and_zeroes_up_to_the_last_sector() {
    let mut rig = mapped(new_image(&original()));
    assert_eq!(rig.send(WRITE, 7, &[9; 1024]), OK);
    assert_eq!(rig.clear(WRITE_ZEROES, 16, 64, 1), OK);
    let expected = rig.contents();
    assert_eq!((expected[7 * 512], expected[20 * 512]), (9, 0));
    for (sector, expected) in (0..).zip(expected.chunks(512)) {
        assert_eq!(rig.read(sector, 512).unwrap(), expected, "{sector}");
    }
}

#[test]
fn what_is_cut_off_fails_even_within_a_page_that_is_left() {
    let mut rig = mapped(new_image(&original()));
    for kept in [SECTORS - 1, SECTORS - 12, 1024, 9] {
        rig.image.as_file().set_len(kept * 512).unwrap();
        warm_up(&mut rig);
        assert_eq!(rig.read(kept, 512), Err(IOERR), "{kept}");
        assert_eq!(
            rig.read(kept - 1, 512).unwrap(),
            original()[rig.contents().len() - 512..][..512]
        );
    }
}

#[test]
fn cold_reads_go_to_the_background_again() {
    let image = new_image(&original().repeat(64));
    image.as_file().sync_data().unwrap();
    fadvise(&image, 0, None, Advice::DontNeed).unwrap();
    let mut rig = mapped(image);
    let before = rig.counters[0].deferred.get();
    for mib in 4..64 {
        assert_eq!(rig.read(mib * SECTORS, 512).unwrap(), original()[..512]);
    }
    assert!(rig.counters[0].deferred.get() > before);
}

#[test]
fn page_tables_stay_bounded_on_an_image_of_one_tebibyte() {
    const PLACES: u64 = 10_000;
    let image = new_image(&[]);
    image.as_file().set_len(1 << 40).unwrap();
    fadvise(&image, 0, None, Advice::Random).unwrap();
    let before = page_table_kib();
    let mut rig = mapped(image);
    for sector in (0..PLACES).map(|place| place * ((1 << 31) / PLACES)) {
        rig.image.as_file().read_exact_at(&mut [0; 512], sector * 512).unwrap();
        assert_eq!(rig.read(sector, 512).unwrap(), [0; 512]);
    }
    // A table for each place would be 40 MiB.
    let grown = page_table_kib() - before;
    assert!((4 << 10..17 << 10).contains(&grown), "{grown} KiB");
}

#[test]
fn holes_on_tmpfs_take_no_memory() {
    let image = NamedTempFile::new_in("/dev/shm").unwrap();
    image.as_file().set_len(SECTORS * 512).unwrap();
    let mut rig = with_engine(image, Engine::Mmap);
    for sector in 0..SECTORS {
        assert_eq!(rig.read(sector, 512).unwrap(), [0; 512]);
    }
    assert_eq!(rig.image.as_file().metadata().unwrap().blocks(), 0);
}

#[test]
fn the_default_engine_maps_only_during_a_long_run_of_small_reads() {
    allow_mapped_disks();
    let mut rig = with_engine(new_image(&original()), Engine::Auto);
    warm_up(&mut rig);
    assert!(!is_mapped(&rig));
    for _ in 0..4096 {
        rig.read(0, 512).unwrap();
    }
    assert!(is_mapped(&rig));
    assert_eq!(rig.read(9, 512).unwrap(), original()[9 * 512..][..512]);
    wait_until(|| !is_mapped(&rig));
}
