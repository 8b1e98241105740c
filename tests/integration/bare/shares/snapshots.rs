//! Shares in snapshots, of sandboxed VMs in this process.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use turnstile::{Dax, End, Sandbox, Share, SnapshotOptions, Transport, Vm, VmBuilder};
use turnstile_bare::command_line;
use turnstile_lab::eventually;

use super::dax::{RANGE, map, page, peek, poke};
use super::stock::{SOCKET, Stock};
use super::*;

const SAVED: &str = "saved";

/// A test's `main` is not ours to write, so this runs before it.
#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_CHILD: extern "C" fn() = {
    extern "C" fn entry() {
        turnstile::serve_if_child();
    }
    entry
};

/// A VM, and the way to its console.
struct Guest {
    vm: Vm,
    input: PipeWriter,
}

impl Guest {
    /// Returns once the guest has reached its first [`Step::Wait`].
    fn boot(builder: VmBuilder) -> Self {
        let (console, input) = io::pipe().unwrap();
        let vm = builder.console_input(console).start().unwrap();
        eventually("the guest waits", || vm.console_tail().contains("waiting\n").then_some(()));
        Self { vm, input }
    }

    fn restore(scratch: &Scratch) -> Result<Self, turnstile::Error> {
        let (console, input) = io::pipe().unwrap();
        let restore = Vm::restore(scratch.path(SAVED))?.sandbox(Sandbox::On).working_set_dir(None);
        Ok(Self { vm: restore.console_input(console).start()?, input })
    }

    /// Lets the guest go on to its end.
    fn end(mut self) -> (End, Console) {
        self.input.write_all(b"\n").unwrap();
        let end = eventually("the guest ends", || self.vm.try_wait());
        (end, Console { stdout: self.vm.console_tail(), stderr: String::new() })
    }

    #[track_caller]
    fn finish(self) -> Console {
        let (end, console) = self.end();
        assert_eq!(end, End::Reboot, "{}", console.stdout);
        console
    }
}

fn builder(scratch: &Scratch, share: Share, steps: &[Step]) -> VmBuilder {
    let builder = Vm::builder().kernel(scratch.path(KERNEL)).cmdline(command_line(steps));
    builder.memory_mib(32).sandbox(Sandbox::On).share(share)
}

fn bundled(scratch: &Scratch) -> Share {
    Share::directory("tag", scratch.path(SHARED)).dax(Dax::Eager).dax_window_mib(8)
}

/// The socket's own path may be too long for an address, so the share names it through `dir`.
fn foreign(dir: &fs::File) -> Share {
    Share::socket("tag", format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
}

#[test]
fn clones_keep_an_open_file_and_its_mapping_and_each_has_its_own_deleted_one() {
    for transport in [Transport::Pci, Transport::Mmio] {
        let scratch = scratch_with_share();
        fs::write(scratch.path("shared/deleted"), [1; 8192]).unwrap();
        let steps = [
            [lookup("deleted"), open(true), map(0, 0, true), poke(0, 2)],
            [lookup("file"), open(true), map(RANGE, RANGE, true), Step::Wait],
            [peek(0), poke(0, 3), peek(0), peek(4096)],
            [peek(RANGE + 8192), poke(RANGE, 4), read_file(RANGE, 3), write_file(0, 1, 5)],
        ];
        let builder = builder(&scratch, bundled(&scratch), steps.as_flattened());
        let original = Guest::boot(builder.transport(transport));
        fs::remove_file(scratch.path("shared/deleted")).unwrap();
        original.vm.snapshot(scratch.path(SAVED)).unwrap();

        let filled = |fill| page(&[fill; 4096], 0);
        let from_file = page(&scratch.read(DISK), RANGE + 8192);
        let expected = [filled(2), filled(3), filled(3), filled(1), from_file, filled(4)];
        let [first, second] = [(); 2].map(|()| Guest::restore(&scratch).unwrap());
        assert_eq!(first.vm.stats().restore.unwrap().memory, "mapped");
        for guest in [first, original, second] {
            let console = guest.finish();
            assert!(console.all(pick!(Accessed)).ends_with(&expected), "{}", console.stdout);
            let replies = [data(&[4; 3]), Replied { bytes: 1, ..DONE }];
            assert!(console.all(pick!(Replied)).ends_with(&replies), "{}", console.stdout);
            assert_eq!(scratch.read(FILE)[0], 5);
        }
    }
}

#[test]
fn a_replaced_file_is_stale_and_its_mapping_ends_the_run_only_when_it_is_touched() {
    for (last, touches) in [(Step::Hello, false), (peek(0), true)] {
        let scratch = scratch_with_share();
        let steps =
            [lookup("file"), open(false), map(0, 0, false), Step::Wait, read_file(0, 1), last];
        let original = Guest::boot(builder(&scratch, bundled(&scratch), &steps));
        original.vm.snapshot(scratch.path(SAVED)).unwrap();
        fs::rename(scratch.path(DISK), scratch.path(FILE)).unwrap();

        let (end, console) = Guest::restore(&scratch).unwrap().end();
        assert_eq!(console.all(pick!(Replied)), [failed(libc::ESTALE)]);
        assert!(console.all(pick!(Accessed)).is_empty());
        assert_eq!((end == End::Reboot, format!("{end:?}").contains("DAX")), (!touches, touches));
    }
}

#[test]
fn a_damaged_session_is_refused_by_name() {
    let scratch = scratch_with_share();
    let original = Guest::boot(builder(&scratch, bundled(&scratch), &[lookup("file"), Step::Wait]));
    original.vm.snapshot(scratch.path(SAVED)).unwrap();
    let mut session = scratch.read("saved/fs0");
    *session.last_mut().unwrap() ^= 1;
    fs::remove_file(scratch.path("saved/fs0")).unwrap();
    scratch.write("saved/fs0", session);
    let error = Guest::restore(&scratch).map(drop).unwrap_err().to_string();
    assert!(error.contains("`tag` cannot be restored") && error.contains("checksum"), "{error}");
}

#[test]
fn a_save_to_a_full_disk_fails_and_the_share_works_on() {
    let scratch = scratch_with_share();
    let steps = [lookup("file"), open(false), Step::Wait, read_file(512, 100)];
    let original = Guest::boot(builder(&scratch, bundled(&scratch), &steps));
    // The file's contents are more than the channel to the server holds.
    fs::remove_file(scratch.path(FILE)).unwrap();
    let mut files = BTreeMap::new();
    for name in original.vm.snapshot_file_names().unwrap() {
        files.insert(name, tempfile::tempfile().unwrap());
    }
    files.insert("fs0".into(), fs::File::options().write(true).open("/dev/full").unwrap());
    let error = original.vm.save(files, SnapshotOptions::default()).unwrap_err().to_string();
    assert!(error.contains("No space left"), "{error}");

    original.vm.snapshot(scratch.path(SAVED)).unwrap();
    for guest in [original, Guest::restore(&scratch).unwrap()] {
        let last = guest.finish().all(pick!(Replied)).pop();
        assert_eq!(last, Some(data(&scratch.read(DISK)[512..612])));
    }
}

#[test]
fn a_diff_has_the_pages_that_only_the_server_has_written() {
    const DEPTH: u16 = 8;
    let scratch = scratch_with_share();
    let load = Load { count: u64::MAX, depth: DEPTH, check: Check::Nothing, ..Load::default() };
    let steps = [lookup("file"), open(false), Step::Wait, Step::FileLoad(load)];
    let mut guest = Guest::boot(builder(&scratch, bundled(&scratch), &steps));
    guest.input.write_all(b"\n").unwrap();
    let wait_for_reads = |vm: &Vm| {
        let reads = || vm.stats().shares[0].operations.as_ref()?.get("read").map(|it| it.count);
        let enough = reads().unwrap_or(0) + 10 * u64::from(DEPTH);
        eventually("the guest reads", || reads().filter(|reads| *reads > enough));
    };
    let file = fs::File::options().write(true).open(scratch.path(FILE)).unwrap();
    for fill in 0xa1..=0xa6 {
        // A clone's server writes to bounce buffers, and its relay to the guest.
        if fill == 0xa4 {
            guest = Guest::restore(&scratch).unwrap();
        }
        file.write_all_at(&vec![fill; DISK_BYTES], 0).unwrap();
        wait_for_reads(&guest.vm);
        guest.vm.snapshot_with(scratch.path(SAVED), SnapshotOptions::default().diff(true)).unwrap();
        let newest_layer = scratch.read("saved/memory");
        let pages = newest_layer.chunks(4096).filter(|page| *page == [fill; 4096]);
        assert_eq!(pages.count(), usize::from(DEPTH));
    }
    wait_for_reads(&Guest::restore(&scratch).unwrap().vm);
}

#[test]
fn the_rust_virtiofsd_is_saved_and_restored() {
    let scratch = scratch_with_share();
    let dir = fs::File::open(scratch.path(".")).unwrap();
    let steps = [lookup("file"), open(false), Step::Wait, read_file(512, 100)];
    let _server = Stock::Rust.serve(&scratch);
    let original = Guest::boot(builder(&scratch, foreign(&dir), &steps));
    original.vm.snapshot(scratch.path(SAVED)).unwrap();

    fs::remove_file(scratch.path(SOCKET)).unwrap();
    let _new_server = Stock::Rust.serve(&scratch);
    for guest in [original, Guest::restore(&scratch).unwrap()] {
        let last = guest.finish().all(pick!(Replied)).pop();
        assert_eq!(last, Some(data(&scratch.read(FILE)[512..612])));
    }
}

#[test]
fn a_server_that_cannot_be_saved_is_refused_by_name_and_the_vm_runs_on() {
    let scratch = scratch_with_share();
    let dir = fs::File::open(scratch.path(".")).unwrap();
    let _server = Stock::Packaged.serve(&scratch);
    let guest = Guest::boot(builder(&scratch, foreign(&dir), &[Step::Wait, lookup("file")]));
    let error = guest.vm.snapshot(scratch.path(SAVED)).unwrap_err().to_string();
    assert!(error.contains("`tag` (--fs) cannot hand its state over"), "{error}");
    assert!(!scratch.path(SAVED).exists());
    assert_eq!(guest.finish().all(pick!(Found)), [found(&scratch, FILE)]);
}

#[test]
fn the_command_saves_a_share_in_its_sandbox_and_warns_of_a_lost_file() {
    let user = User::new();
    let scratch = &user.scratch;
    fs::create_dir(scratch.path(SHARED)).unwrap();
    scratch.write(FILE, "contents");
    let steps = [lookup("file"), open(false), Step::Wait, read_file(0, 64)];
    let mut command = user.turnstile(sharing(scratch, "pci", ",dax", &steps).get_args());
    let vm = start_until_waiting(command.args(["--id", "vm", "--memory", "32M"]));
    for _ in 0..2 {
        user.run(&["snapshot", "vm", SAVED, "--diff"]).assert_code(0);
    }
    resume(vm);

    let restore =
        || resume(turnstile_lab::Process::spawn(&mut user.turnstile(["--restore", SAVED])));
    let console = restore();
    assert_eq!((console.all(pick!(Replied)), &*console.stderr), (vec![data(b"contents")], ""));
    fs::remove_file(scratch.path(FILE)).unwrap();
    let console = restore();
    assert_eq!(console.all(pick!(Replied)), [failed(libc::ESTALE)]);
    assert!(
        console.stderr.contains("`tag`: `file` has been moved or removed"),
        "{}",
        console.stderr
    );
}
