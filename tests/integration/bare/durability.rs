//! What a flush promises.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use turnstile_bare::Step;
use turnstile_bare::disk::lost_journal_blocks;
use turnstile_bare::line::Completed;
use turnstile_bare::step::Journal;
use turnstile_lab::{Process, Signal};

use crate::pick;
use crate::support::*;

#[test]
fn every_flushed_write_is_in_the_image_after_sigkill() {
    let cases = [("pci", "engine=auto", 3), ("mmio", "engine=threads", 17), ("pci", "direct", 40)];
    for (transport, mode, flushes) in cases {
        let scratch = Scratch::new();
        let journal = [Step::Journal(Journal { batch: 32 })];
        let mut command = scratch.vm_with(format!("{DISK},{mode}"), &journal);
        let mut vm = Process::spawn(command.args(["--transport", transport]));
        vm.wait_for(&format!("flushed blocks={}\n", 32 * flushes));
        vm.signal(Signal::KILL);
        let output = vm.finish();

        assert_eq!(output.status.signal(), Some(libc::SIGKILL));
        let flushed = Console::from(output).all(pick!(Flushed)).last().unwrap().blocks;
        assert_eq!(lost_journal_blocks(&scratch.read(DISK), flushed), [0; 0], "{mode}");
    }
}

#[test]
fn kill_9_at_any_moment_loses_nothing_flushed_and_never_stops_the_next_start() {
    let scratch = Scratch::new();
    let mut random = turnstile_bare::random::Random::new(1);
    let same = ["--id", &format!("killed-{}", std::process::id()), "--vsock", "vsock"];
    for mode in ["engine=auto", "direct"].repeat(10) {
        let disk = format!("{DISK},{mode}");
        let mut vm = Process::spawn(
            scratch.vm_with(&disk, &[Step::Journal(Journal { batch: 8 })]).args(same),
        );
        std::thread::sleep(Duration::from_micros(1 << random.below(17)));
        vm.signal(Signal::KILL);
        let flushed =
            Console::from(vm.finish()).all(pick!(Flushed)).last().map_or(0, |it| it.blocks);
        assert_eq!(
            run(scratch.vm_with(&disk, &[read(0, 512)]).args(same)).statuses(),
            [Completed::OK]
        );
        assert_eq!(lost_journal_blocks(&scratch.read(DISK), flushed), [0; 0], "{mode}");
    }
}

/// The guest can only see this failure if its flush waits for the host's.
fn statuses_when_fdatasync_fails(disk: &str) -> Vec<u8> {
    let scratch = Scratch::new();
    let mut vm = scratch.vm_with(disk, &[write(0, 4096, 1), flush(), read(0, 4096)]);
    run(fail_system_calls(&mut vm, &[libc::SYS_fdatasync], libc::EIO)).statuses()
}

#[test]
fn a_flush_reaches_fdatasync_and_reports_its_result() {
    for disk in [DISK, "disk.img,cache=writeback,engine=threads", "disk.img,direct"] {
        let expected = [Completed::OK, Completed::IOERR, Completed::OK];
        assert_eq!(statuses_when_fdatasync_fails(disk), expected, "{disk}");
    }
}

#[test]
fn an_unsafe_cache_ignores_flushes() {
    assert_eq!(statuses_when_fdatasync_fails("disk.img,cache=unsafe"), [Completed::OK; 3]);
}
