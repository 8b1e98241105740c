//! `format=qcow2`, `overlay=` and `ephemeral`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use turnstile_bare::Step;
use turnstile_bare::disk::lost_journal_blocks;
use turnstile_bare::line::Completed;
use turnstile_bare::random::Random;
use turnstile_bare::step::{Check, Journal, Load, Open, Operation};
use turnstile_lab::{Process, QemuImg, Signal};

use crate::pick;
use crate::support::*;

const OVERLAY: &str = "disk.img,overlay=top.qcow2";

fn qemu_img(scratch: &Scratch) -> QemuImg<'_> {
    QemuImg(scratch.dir())
}

#[test]
fn vms_share_a_base_and_each_sees_only_its_own_ephemeral_writes() {
    let scratch = Scratch::new();
    let base = scratch.read(DISK);
    let start = |fill| {
        let steps = [write(1, 512, fill), flush(), Step::Wait, read(0, 4096)];
        start_until_waiting(scratch.vm_with("disk.img,ephemeral", &steps).env("TMPDIR", "/dev/shm"))
    };
    let vms = [(7, start(7)), (8, start(8))];
    assert_refused(&mut scratch.vm_with(DISK, &[]), &["is in use"]);
    for (fill, vm) in vms {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", vm.id())).unwrap().flatten();
        let files: Vec<_> = descriptors.filter_map(|it| fs::read_link(it.path()).ok()).collect();
        assert!(!files.iter().any(|file| file.starts_with("/dev/shm")), "{files:?}");

        let mut expected = base[..4096].to_vec();
        expected[512..1024].fill(fill);
        assert_eq!(resume(vm).completions()[2], read_of(&expected));
    }
    assert!(scratch.read(DISK) == base);
}

#[test]
fn an_overlay_keeps_writes_for_the_next_run_and_for_qemu() {
    let scratch = Scratch::new();
    let mut expected = scratch.read(DISK);
    run(&mut scratch.vm_with(OVERLAY, &[write(1, 512, 7)]));
    expected[512..1024].fill(7);
    run(&mut scratch.vm_with(format!("{OVERLAY},overlay=next.qcow2"), &[write(2, 512, 8)]));
    run(&mut scratch.vm_with(format!("{OVERLAY},ephemeral"), &[write(0, 4096, 9)]));

    fs::create_dir(scratch.path("moved")).unwrap();
    for name in [DISK, "top.qcow2", "next.qcow2"] {
        fs::rename(scratch.path(name), scratch.path("moved").join(name)).unwrap();
    }
    let disk = "moved/disk.img,overlay=moved/top.qcow2,ro";
    let console = run(&mut scratch.vm_with(disk, &[read(0, 4096), write(0, 512, 9)]));
    assert_eq!(console.completions()[0], read_of(&expected[..4096]));
    assert_eq!(console.statuses()[1], Completed::IOERR);
    assert_eq!(console.stderr.matches("modified after").count(), 0);

    expected[1024..1536].fill(8);
    qemu_img(&scratch).run("check moved/next.qcow2");
    assert!(qemu_img(&scratch).contents("moved/next.qcow2") == expected);
}

#[test]
fn many_requests_in_flight_fill_the_same_clusters() {
    let scratch = Scratch::new();
    qemu_img(&scratch).run("convert -c -f raw -O qcow2 disk.img packed.qcow2");
    let load = Load { bytes: 1024, depth: 32, count: 1500, check: Check::All, ..Load::default() };
    let everything = Load { bytes: 64 << 10, count: 256, ..load };
    let steps = [Step::Load(Load { operation: Operation::Write, ..load }), Step::Load(everything)];
    let direct = "disk.img,overlay=direct.qcow2,direct";
    for disk in [OVERLAY, direct, "disk.img,ephemeral,direct", "packed.qcow2,format=qcow2"] {
        assert_eq!(run(&mut scratch.vm_with(disk, &steps)).all(pick!(Measured)).len(), 2);
        assert_eq!(scratch.disk_counter("errors"), 0, "{disk}");
    }
    let written = qemu_img(&scratch).contents("top.qcow2");
    assert!(written != scratch.read(DISK));
    for image in ["direct.qcow2", "packed.qcow2"] {
        qemu_img(&scratch).run(&format!("check {image}"));
        assert!(qemu_img(&scratch).contents(image) == written, "{image}");
    }
}

#[test]
fn what_cannot_be_used_safely_is_refused_with_the_way_out() {
    let scratch = Scratch::new();
    scratch.write("other.img", scratch.read(DISK));
    let secret = "--object secret,id=key,data=x";
    for args in [
        "create -f qcow2 -F raw -b disk.img top.qcow2",
        "create -f qcow2 -F qcow2 -u -b disk.img wrong-format.qcow2 4M",
        "create -f qcow2 plain.qcow2 4M",
        "create -f qcow2 snapshots.qcow2 4M",
        "snapshot -c first snapshots.qcow2",
        "create -f qcow2 -o data_file=data.raw external.qcow2 4M",
        "create -f qcow2 -o extended_l2=on subclusters.qcow2 4M",
        &format!(
            "create -f qcow2 {secret} -o encrypt.format=aes,encrypt.key-secret=key aes.qcow2 4M"
        ),
    ] {
        qemu_img(&scratch).run(args);
    }
    scratch.write("cut.qcow2", &scratch.read("plain.qcow2")[..4096]);
    for (disk, part) in [
        ("plain.qcow2", "`,format=qcow2`"),
        ("disk.img,format=qcow2", "is not a qcow2 image"),
        ("top.qcow2,format=qcow2", "BASE,overlay=top.qcow2"),
        ("other.img,overlay=top.qcow2", "overlay=top.qcow2: was made for another base"),
        ("disk.img,overlay=wrong-format.qcow2", "in the format \"qcow2\""),
        ("disk.img,overlay=plain.qcow2", "is no overlay"),
        ("disk.img,overlay=other.img", "is not a qcow2 image"),
        ("disk.img,overlay=disk.img", "is in use"),
        ("disk.img,overlay=missing/top.qcow2", "cannot be created"),
        ("disk.img,overlay=missing.qcow2,ro", "No such file"),
        ("disk.img,ro,ephemeral", "drop one"),
        ("snapshots.qcow2,format=qcow2", "internal snapshots"),
        ("external.qcow2,format=qcow2", "external data file"),
        ("subclusters.qcow2,format=qcow2", "subclusters"),
        ("aes.qcow2,format=qcow2", "is encrypted"),
        ("cut.qcow2,format=qcow2", "cut short"),
    ] {
        assert_refused(&mut scratch.vm_with(disk, &[]), &["--disk", part]);
    }
    let steps = [write(0, 512, 1)];
    run(&mut scratch.vm_with("snapshots.qcow2,format=qcow2,ephemeral", &steps));

    let top = fs::File::open(scratch.path("top.qcow2")).unwrap();
    top.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert!(run(&mut scratch.vm_with(OVERLAY, &[])).stderr.contains("modified after its overlay"));
}

#[test]
fn an_overlay_that_cannot_grow_fails_those_writes_and_stays_sound() {
    const LIMIT: u64 = 1 << 20;
    let scratch = Scratch::new();
    let mut expected = scratch.read(DISK);
    let steps = [
        write(0, 4096, 1),
        write(2048, 2 << 20, 2),
        write(8, 4096, 3),
        flush(),
        read(DISK_SECTORS - 8, 4096),
    ];
    let mut command = scratch.vm_with(OVERLAY, &steps);
    let limit = Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) };
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
    let console = Console::from(Process::run(&mut command));

    let ok = Completed::OK;
    assert_eq!(console.statuses(), [ok, Completed::IOERR, ok, ok, ok], "{}", console.stderr);
    qemu_img(&scratch).run("check top.qcow2");
    expected[..4096].fill(1);
    expected[4096..8192].fill(3);
    assert!(qemu_img(&scratch).contents("top.qcow2")[..1 << 20] == expected[..1 << 20]);
}

#[test]
fn a_flush_of_an_overlay_reaches_fdatasync_and_an_ephemeral_one_does_not() {
    let scratch = Scratch::new();
    run(&mut scratch.vm_with(OVERLAY, &[]));
    let flush_status = |disk| {
        let mut vm = scratch.vm_with(disk, &[write(0, 4096, 1), flush()]);
        let output = Process::run(fail_system_calls(&mut vm, &[libc::SYS_fdatasync], libc::EIO));
        Console::from(output).statuses()[1]
    };
    assert_eq!(flush_status(OVERLAY), Completed::IOERR);
    assert_eq!(flush_status("disk.img,ephemeral"), Completed::OK);
}

/// Small clusters have a guest make new L2 tables, refcount blocks and refcount tables within moments.
fn kill_9_rounds(rounds: usize) {
    let scratch = Scratch::new();
    let qemu_img = qemu_img(&scratch);
    let small = "-o cluster_size=512,refcount_bits=64";
    let small_overlay = format!("create -f qcow2 {small} -F raw -b disk.img top.qcow2");
    let compressed = "convert -c -f raw -O qcow2 -o cluster_size=4096 disk.img top.qcow2";
    let cases = [
        (None, OVERLAY),
        (Some(small_overlay.as_str()), OVERLAY),
        (Some(&small_overlay), "disk.img,overlay=top.qcow2,direct"),
        (Some(compressed), "top.qcow2,format=qcow2"),
    ];
    let mut random = Random::new(1);
    for (creation, disk) in cases.into_iter().cycle().take(rounds) {
        if let Some(args) = creation {
            qemu_img.run(args);
        }
        let batch = 1 << random.below(8);
        let mut vm =
            Process::spawn(&mut scratch.vm_with(disk, &[Step::Journal(Journal { batch })]));
        // Most rounds are killed at work, and the others while they start.
        if random.below(4) != 0 {
            vm.wait_for("flushed");
        }
        std::thread::sleep(Duration::from_micros(random.below(1 << 17) >> random.below(6)));
        vm.signal(Signal::KILL);
        let console = Console::from(vm.finish());
        let flushed = console.all(pick!(Flushed)).last().map_or(0, |it| it.blocks);

        if scratch.path("top.qcow2").exists() {
            qemu_img.has_leaks("top.qcow2");
            assert_eq!(lost_journal_blocks(&qemu_img.contents("top.qcow2"), flushed), [0; 0]);
        }
        // A cluster whose refcount had been lost would now be given out again.
        let steps = [read(0, 64 << 10), write(DISK_SECTORS - 256, 128 << 10, 9)];
        let console = run(&mut scratch.vm_with(disk, &steps));
        let contents = qemu_img.contents("top.qcow2");
        assert_eq!(console.completions()[0], read_of(&contents[..64 << 10]), "{disk}");
        assert!(contents[DISK_BYTES - (128 << 10)..].iter().all(|byte| *byte == 9));
        qemu_img.has_leaks("top.qcow2");
        fs::remove_file(scratch.path("top.qcow2")).unwrap();
    }
}

#[test]
fn kill_9_leaves_a_sound_qcow2_image_with_every_flushed_write() {
    kill_9_rounds(12);
}

#[test]
#[ignore = "takes minutes; `scripts/test --long` runs it"]
fn a_hundred_kills_leave_sound_qcow2_images() {
    kill_9_rounds(100);
}

/// Unlike the library, the command saves on a thread that is in the sandbox.
#[test]
fn the_command_saves_every_kind_of_layer_and_saves_the_clone_again() {
    let user = User::new();
    let scratch = &user.scratch;
    let mut expected = scratch.read(DISK)[..128 << 10].to_vec();
    expected[512..1024].fill(1);
    scratch.write("pmem.img", scratch.read(DISK));
    qemu_img(scratch).run("convert -c -f raw -O qcow2 disk.img own.qcow2");
    let disks = [OVERLAY, "disk.img,ephemeral,direct", "own.qcow2,format=qcow2"];
    let on_each =
        |step| (0..3).flat_map(move |disk| [Step::Open(Open { disk, ..Open::default() }), step]);
    let steps = on_each(write(1, 512, 1)).chain([Step::Wait]).chain(on_each(read(0, 128 << 10)));
    let mut vm = scratch.vm(&steps.collect::<Vec<_>>());
    vm.args(disks.iter().flat_map(|disk| ["--disk", disk])).args(["--pmem", "pmem.img"]);
    user.detach(&vm, "vm", "waiting\n");
    user.run(&["snapshot", "--stop", "vm", "saved"]).assert_code(0);
    user.run(&["--restore", "saved", "--detach", "--id", "clone"]).assert_code(0);
    user.run(&["snapshot", "--stop", "clone", "saved"]).assert_code(0);

    for name in ["top.qcow2", "own.qcow2", "pmem.img"] {
        fs::remove_file(scratch.path(name)).unwrap();
    }
    let clone = Process::spawn(&mut user.turnstile(["--restore", "saved"]));
    assert_eq!(resume(clone).completions(), [read_of(&expected); 3]);
    fs::remove_file(scratch.path(DISK)).unwrap();
    assert_refused(&mut user.turnstile(["--restore", "saved"]), &[DISK, "needs this image"]);
}
