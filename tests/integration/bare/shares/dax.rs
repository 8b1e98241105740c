//! Files mapped into the guest through the window.

use std::os::unix::fs::FileExt;

use turnstile_bare::line::Accessed;
use turnstile_bare::step::Map;
use turnstile_lab::{Output, Process};

use super::*;

pub const RANGE: u64 = 2 << 20;
const PAGE: usize = 4096;

pub fn map(offset: u64, window_offset: u64, writable: bool) -> Step {
    Step::Map(Map { offset, bytes: RANGE, window_offset, writable })
}

pub fn peek(offset: u64) -> Step {
    Step::Window(Access::read(offset, 4096))
}

pub fn poke(offset: u64, fill: u8) -> Step {
    Step::Window(Access::write(offset, 4096, fill))
}

pub fn page(contents: &[u8], offset: u64) -> Accessed {
    Accessed { checksum: checksum(&contents[usize::try_from(offset).unwrap()..][..PAGE]) }
}

#[test]
fn guest_and_host_see_each_others_writes() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let at = 3 * RANGE;
        let steps =
            [lookup("file"), open(true), map(RANGE, at, true), peek(at), poke(at + 4096, 7)];
        let steps = [&steps[..], &[Step::Wait, peek(at)]].concat();
        let vm = start_until_waiting(&mut sharing(&scratch, transport, ",dax", &steps));
        let seen_by_host = page(&scratch.read(FILE), RANGE + 4096);
        let file = fs::File::options().write(true).open(scratch.path(FILE)).unwrap();
        file.write_all_at(&[9; PAGE], RANGE).unwrap();

        let expected = [page(&scratch.read(DISK), RANGE), page(&[7; PAGE], 0), page(&[9; PAGE], 0)];
        assert_eq!(resume(vm).all(pick!(Accessed)), expected);
        assert_eq!(seen_by_host, expected[1]);
    }
}

#[test]
fn a_new_mapping_replaces_the_one_in_its_place() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let session = |first, second| {
            let file = [mount(0), lookup("file"), open(false)];
            [&file[..], &[map(first, 0, false), peek(0), map(second, 0, false), peek(0)]].concat()
        };
        let steps = [session(0, RANGE), session(0, RANGE)].concat();
        let console = run(&mut sharing(&scratch, transport, ",dax", &steps));
        let expected = [0, RANGE, 0, RANGE].map(|offset| page(&scratch.read(FILE), offset));
        assert_eq!(console.all(pick!(Accessed)), expected);
    }
}

#[test]
fn a_file_is_read_without_a_fuse_read() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let scan = Step::WindowScan(Load { bytes: 2 << 20, check: Check::All, ..Load::default() });
        run(&mut sharing(&scratch, transport, ",dax", &[lookup("file"), open(false), scan]));
        let counts = operation_counts(&scratch);
        assert_eq!((counts.get("setupmapping"), counts.get("read")), (Some(&2), None));
    }
}

#[test]
fn a_mapping_outside_the_window_is_refused_and_the_vm_runs_on() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let window = run(&mut sharing(&scratch, transport, ",dax", &[mount(0)]));
        let end = window.first(pick!(Mounted)).window_bytes;
        let outside = [end, end - 4096, u64::MAX - 4095, 1].map(|at| map(0, at, false));
        let last = [map(0, end - RANGE, false), peek(end - 4096)];
        let steps = [&[lookup("file"), open(false)][..], &outside, &last].concat();
        let console = run(&mut sharing(&scratch, transport, ",dax", &steps));
        let succeeded: Vec<_> = console.all(pick!(Replied)).iter().map(|it| *it == DONE).collect();
        assert_eq!(succeeded, [true, false, false, false, false, true]);
        assert_eq!(console.all(pick!(Accessed)), [page(&scratch.read(FILE), RANGE - 4096)]);
    }
}

#[test]
fn a_read_only_share_cannot_be_written_through_the_window() {
    for transport in TRANSPORTS {
        let scratch = scratch_with_share();
        let maps = [map(0, 0, true), map(0, 0, false)];
        let steps = [&[lookup("file"), open(false)][..], &maps, &[peek(0), poke(0, 7)]].concat();
        let output = Process::run(&mut sharing(&scratch, transport, ",dax,ro", &steps));
        let console = assert_window_fault(output);
        assert_eq!(console.all(pick!(Replied)), [DONE, failed(libc::EROFS), DONE]);
        assert_eq!(console.all(pick!(Accessed)), [page(&scratch.read(DISK), 0)]);
        assert!(scratch.read(FILE) == scratch.read(DISK));
    }
}

#[test]
fn touching_what_the_host_has_truncated_ends_the_run_with_the_reason() {
    for transport in TRANSPORTS {
        for touch in [peek(8192), poke(8192, 7)] {
            let scratch = scratch_with_share();
            let before = [lookup("file"), open(true), map(0, 0, true), peek(8192)];
            let steps = [&before[..], &[Step::Wait, peek(0), touch]].concat();
            let mut vm = start_until_waiting(&mut sharing(&scratch, transport, ",dax", &steps));
            scratch.resize(FILE, 4096);
            vm.send("\n");
            let console = assert_window_fault(vm.finish());
            let expected = [8192, 0].map(|offset| page(&scratch.read(DISK), offset));
            assert_eq!(console.all(pick!(Accessed)), expected);
        }
    }
}

#[track_caller]
fn assert_window_fault(output: Output) -> Console {
    let console = Console::from(output.assert_code(125));
    assert!(console.stderr.contains("DAX"), "{}", console.stderr);
    console
}
