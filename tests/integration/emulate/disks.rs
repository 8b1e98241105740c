//! What reaches the images on this host, and who may use them meanwhile.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use turnstile_bare::line::Completed;
use turnstile_bare::pattern::checksum;
use turnstile_bare::step::{Access, Journal, Open, Request};
use turnstile_bare::{Line, Step, disk, lines};
use turnstile_lab::{Process, QemuImg, Signal, eventually};

use crate::support::{Dir, Qemu, TURNSTILE, linux_kernel};

const MIB: u32 = 1 << 20;

fn open(disk: usize) -> Step {
    Step::Open(Open { disk, ..Open::default() })
}

fn statuses(console: &str) -> Vec<u8> {
    let status = |line| if let Line::Completed(done) = line { Some(done.status) } else { None };
    lines(console).filter_map(status).collect()
}

#[test]
fn disks_keep_their_order_sizes_options_and_writes() {
    let dir = Dir::new();
    let awkward = OsStr::from_bytes(b"a b=c,d\xff");
    let mut odd = vec![1; 2 * MIB as usize + 100];
    fs::write(dir.path(awkward), &odd).unwrap();
    fs::write(dir.path("ro"), [2; 1024]).unwrap();
    // What a guest is free to write at the start of a raw disk.
    fs::write(dir.path("raw"), [&b"QFI\xfb\0\0\0\x03"[..], &[0; 4088]].concat()).unwrap();

    let write = |sector| Step::Request(Request::write(sector, 512, 9));
    let discard = Request { kind: Request::DISCARD, bytes: MIB, ..Request::default() };
    let mut command = dir.emulated(&[
        Step::Request(discard),
        write(4095),
        write(4096),
        open(1),
        write(0),
        Step::Request(Request::flush()),
        Step::Identify,
        open(2),
        write(1),
    ]);
    command.args(["--disk", "ro,ro,serial=second", "--disk", "raw,format=raw,direct"]);
    command.arg("--rootfs").arg(OsStr::from_bytes(b"a b=c,,d\xff"));
    let output = Process::run(&mut command).assert_code(0);

    let ok = Completed::OK;
    let failed = Completed::IOERR;
    assert_eq!(statuses(&output.stdout), [ok, ok, failed, failed, ok, ok]);
    let size = |line| if let Line::Disk(disk) = line { Some(disk.sectors) } else { None };
    assert_eq!(lines(&output.stdout).filter_map(size).collect::<Vec<_>>(), [4096, 2, 8]);
    assert!(lines(&output.stdout).any(|line| line == Line::Id("second")));
    assert_eq!(output.stderr.matches("not a multiple of 512").count(), 1, "{}", output.stderr);

    odd[..MIB as usize].fill(0);
    odd[4095 * 512..4096 * 512].fill(9);
    assert!(fs::read(dir.path(awkward)).unwrap() == odd);
    assert!(dir.path(awkward).metadata().unwrap().blocks() < 4096);
    assert_eq!(fs::read(dir.path("ro")).unwrap(), [2; 1024]);
    assert_eq!(fs::read(dir.path("raw")).unwrap()[512..1024], [9; 512]);
}

#[test]
fn a_write_arrives_at_once_and_only_an_honoured_flush_reaches_fdatasync() {
    let dir = Dir::new();
    let write = Step::Request(Request::write(0, 512, 9));
    let flush = Step::Request(Request::flush());
    let mut turnstile =
        dir.emulated(&[write, flush, open(1), write, Step::Wait, flush, Step::Wait]);
    for (name, options) in [("unsafe.img", ",cache=unsafe"), ("safe.img", "")] {
        disk::create(&dir.path(name), 1).unwrap();
        turnstile.args(["--disk", &format!("{name}{options}")]);
    }
    let mut strace = Command::new("strace");
    // strace runs as a grandchild, which leaves Turnstile to be the process that a failed test kills.
    strace.current_dir(dir.path("")).args(["-D", "-f", "--seccomp-bpf", "-y", "-o", "trace"]);
    strace.args(["-e", "trace=fdatasync"]).arg(turnstile.get_program()).args(turnstile.get_args());
    let synced = |name| fs::read_to_string(dir.path("trace")).unwrap().contains(name);

    let mut vm = Process::spawn(&mut strace);
    vm.wait_for("waiting");
    assert_eq!(fs::read(dir.path("safe.img")).unwrap()[..512], [9; 512]);
    assert!(!synced("/safe.img"));
    vm.send("\n");
    vm.wait_for("waiting");
    assert!(synced("/safe.img"));
    vm.send("\n");
    vm.finish().assert_code(0);
    assert!(!synced("/unsafe.img"));
}

#[test]
fn an_image_is_locked_until_kill_9_which_loses_nothing_flushed_and_ends_qemu() {
    let dir = Dir::new();
    disk::create(&dir.path("img"), 4).unwrap();
    let journal = [Step::Journal(Journal::default())];
    let mut vm = Process::spawn(dir.emulated(&journal).args(["--disk", "img"]));
    vm.wait_for("flushed blocks=80\n");

    let second = || turnstile::Vm::builder().kernel(dir.path("bare"));
    let take = || second().disk(turnstile::Disk::new(dir.path("img"))).prepare();
    assert!(take().unwrap_err().to_string().contains("in use"));
    let qemu = Qemu::of(&vm);
    let mut handed_in = [dir.path("img"), linux_kernel()].map(|path| path.canonicalize().unwrap());
    handed_in.sort();
    assert_eq!(qemu.open_paths(), handed_in);

    vm.signal(Signal::KILL);
    let console = vm.finish().stdout;
    eventually("QEMU has gone", || qemu.is_gone().then_some(()));
    eventually("the image is free", || take().ok());
    let count = |line| if let Line::Flushed(seen) = line { Some(seen.blocks) } else { None };
    let flushed = lines(&console).filter_map(count).last().unwrap();
    let lost = disk::lost_journal_blocks(&fs::read(dir.path("img")).unwrap(), flushed);
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn an_image_that_is_truncated_ends_the_run_by_name() {
    let dir = Dir::new();
    disk::create(&dir.path("img"), 1).unwrap();
    let mut vm = Process::spawn(dir.emulated(&[Step::Idle]).args(["--disk", "img"]));
    vm.wait_for("idle\n");
    fs::File::options().write(true).open(dir.path("img")).unwrap().set_len(512).unwrap();
    let stderr = vm.finish().assert_code(125).stderr;
    assert!(stderr.contains("/img was truncated under the guest"), "{stderr}");
}

#[test]
fn qcow2_overlays_and_ephemeral_writes_behave_as_on_kvm() {
    let dir = Dir::new();
    let base = dir.path("base");
    let qemu_img = QemuImg(base.parent().unwrap());
    disk::create(&base, 1).unwrap();
    let original = fs::read(&base).unwrap();
    qemu_img.run("convert -c -f raw -O qcow2 base shared.qcow2");
    qemu_img.run("convert -f raw -O qcow2 base own.qcow2");

    let mut steps = Vec::new();
    for disk in 0..3 {
        let requests = [Request::write(1, 512, 9), Request::read(0, 4096)];
        steps.push(open(disk));
        steps.extend(requests.map(Step::Request));
    }
    let mut command = dir.emulated(&steps);
    command.args(["--disk", "shared.qcow2,format=qcow2,overlay=top.qcow2"]);
    command.args(["--disk", "shared.qcow2,format=qcow2,ephemeral"]);
    command.args(["--disk", "own.qcow2,format=qcow2,direct"]);
    let output = Process::run(&mut command).assert_code(0);

    let mut expected = original.clone();
    expected[512..1024].fill(9);
    assert_eq!(statuses(&output.stdout), [Completed::OK; 6]);
    let sum = |line| if let Line::Completed(done) = line { Some(done.checksum) } else { None };
    let reads: Vec<_> = lines(&output.stdout).filter_map(sum).skip(1).step_by(2).collect();
    assert_eq!(reads, [checksum(&expected[..4096]); 3]);
    for image in ["top.qcow2", "own.qcow2"] {
        qemu_img.run(&format!("check {image}"));
        assert!(qemu_img.contents(image) == expected, "{image}");
    }
    assert!(qemu_img.contents("shared.qcow2") == original);
}

#[test]
#[ignore = "boots Linux twice; `scripts/test --long` runs it"]
fn linux_keeps_its_root_in_an_overlay_on_qcow2() {
    let dir = Dir::new();
    let place = dir.path("");
    let qemu_img = QemuImg(&place);
    fs::copy(turnstile_initramfs::cache_dir().unwrap().join("root/ext4"), dir.path("ext4"))
        .unwrap();
    qemu_img.run("convert -c -f raw -O qcow2 ext4 base.qcow2");
    let shell = |options: &str, script: &str| {
        let mut command = Command::new(TURNSTILE);
        command.current_dir(&place).args(["--emulate", "always", "--rootfs"]);
        command.arg(format!("base.qcow2,format=qcow2,overlay=top.qcow2{options}"));
        Process::run(command.args(["--", "sh", "-c", script])).assert_code(0).stdout
    };
    shell("", "echo kept > /new");
    let overlay = fs::read(dir.path("top.qcow2")).unwrap();
    assert_eq!(shell(",ephemeral", "echo lost >> /new; sync; cat /new"), "kept\nlost\n");
    assert!(fs::read(dir.path("top.qcow2")).unwrap() == overlay);
    qemu_img.run("check top.qcow2");
}

#[test]
#[ignore = "boots the emulated host three times; `scripts/test --long` runs it"]
fn every_kind_of_image_is_saved_and_its_clone_is_saved_again() {
    let dir = Dir::new();
    let place = dir.path("");
    for name in ["base", "pmem"] {
        disk::create(&dir.path(name), 2).unwrap();
    }
    let mut expected = fs::read(dir.path("base")).unwrap()[..4096].to_vec();
    expected[512..1024].fill(9);
    QemuImg(&place).run("convert -c -f raw -O qcow2 base base.qcow2");
    let turnstile = |args: &str| {
        let mut command = Command::new(TURNSTILE);
        command.current_dir(&place).args(args.split(' '));
        command
    };
    let id = format!("layers-{}", std::process::id());
    let save = |vm: Process| {
        let mut snapshot = turnstile(&format!("snapshot --stop {id} saved"));
        Process::run(&mut snapshot).assert_code(0);
        vm.finish().assert_code(0);
    };

    let on_each = |request| (0..2).flat_map(move |disk| [open(disk), Step::Request(request)]);
    let mut steps: Vec<_> = on_each(Request::write(1, 512, 9)).collect();
    steps.extend([Step::Pmem(Access::write(512, 512, 9)), Step::Wait, Step::Wait]);
    steps.extend(on_each(Request::read(0, 4096)).chain([Step::Pmem(Access::read(0, 4096))]));
    let mut command = dir.emulated(&steps);
    command.args([
        "--disk",
        "base,overlay=top.qcow2",
        "--disk",
        "base.qcow2,format=qcow2,ephemeral",
    ]);
    command.args(["--pmem", "pmem", "--pmem", "base,ro", "--id", &id]);
    let mut vm = Process::spawn(&mut command);
    vm.wait_for("waiting\n");
    save(vm);

    let restore = format!("--emulate always --restore saved --id {id}");
    let mut clone = Process::spawn(&mut turnstile(&restore));
    clone.send("\n");
    clone.wait_for("waiting\n");
    save(clone);

    let mut clone = Process::spawn(&mut turnstile(&restore));
    clone.send("\n");
    let output = clone.finish().assert_code(0);
    let sum = |line| match line {
        Line::Completed(done) => Some(done.checksum),
        Line::Accessed(done) => Some(done.checksum),
        _ => None,
    };
    assert_eq!(lines(&output.stdout).filter_map(sum).collect::<Vec<_>>(), [checksum(&expected); 3]);

    fs::write(dir.path("base.qcow2"), [0; 512]).unwrap();
    let refusal = Process::run(&mut turnstile(&restore)).assert_code(2).stderr;
    assert!(refusal.contains("base.qcow2: has changed"), "{refusal}");
}
