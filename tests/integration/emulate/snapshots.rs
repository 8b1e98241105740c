//! Detached VMs, `exec`, snapshots and clones through the emulated host, for an ordinary user.

use std::fs;
use std::process::Command;

use serde_json::Value;
use turnstile_bare::Step;
use turnstile_lab::{Output, Process, Terminal};

use crate::support::{Dir, TURNSTILE};
use crate::user::OrdinaryUser;

/// Dropping this stops the user's VMs.
struct Vms(OrdinaryUser);

impl Vms {
    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.0.command();
        command.env("XDG_RUNTIME_DIR", self.0.home()).args(args);
        command
    }

    #[track_caller]
    fn run(&self, args: &[&str]) -> Output {
        Process::run(&mut self.command(args))
    }

    #[track_caller]
    fn shell(&self, id: &str, script: &str) -> String {
        self.run(&["exec", id, "sh", "-c", script]).assert_code(0).stdout
    }
}

impl Drop for Vms {
    fn drop(&mut self) {
        for id in self.run(&["ps", "--quiet"]).stdout.lines() {
            self.run(&["stop", "-t", "0", id]);
        }
    }
}

#[test]
#[ignore = "it boots the emulated host four times; `scripts/test --long` runs it"]
fn a_guest_is_warmed_saved_and_cloned() {
    let vms = Vms(OrdinaryUser::with_program(TURNSTILE));
    let home = vms.0.home();
    let shared = vms.0.make_dir("shared");
    fs::write(shared.join("note"), "one\ntwo\n").unwrap();
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.env("PATH", "/usr/sbin:/sbin").args(["-q", "-d"]);
    let bin = vms.0.make_dir("tree").join("bin");
    fs::create_dir(&bin).unwrap();
    let busybox = turnstile_initramfs::cache_dir().unwrap().join("root/tree/bin/busybox");
    fs::copy(busybox, bin.join("busybox")).unwrap();
    for applet in ["cat", "mkfifo", "sh", "stty", "sync"] {
        std::os::unix::fs::symlink("busybox", bin.join(applet)).unwrap();
    }
    mkfs.arg(home.join("tree"));
    Process::run(mkfs.arg(home.join("root.img")).arg("32M")).assert_code(0);
    Process::run(Command::new("chmod").arg("666").arg(home.join("root.img"))).assert_code(0);

    let flags = [
        "--emulate",
        "always",
        "--rootfs",
        "root.img",
        "--share",
        "work=shared",
        "--memory",
        "192M",
    ];
    let started =
        Process::run(vms.command(&flags).args(["--detach", "--id", "warm"])).assert_code(0);
    assert_eq!((&*started.stdout, &*started.stderr), ("warm\n", ""));
    let listed: Value = serde_json::from_str(&vms.run(&["ps", "--json"]).stdout).unwrap();
    assert_eq!((&listed[0]["emulated"], &listed[0]["agent"]), (&true.into(), &true.into()));

    let mut cat = Process::spawn(&mut vms.command(&[
        "exec",
        "-i",
        "warm",
        "sh",
        "-c",
        "cat; echo end >&2; exit 3",
    ]));
    let input = "0123456789abcdef".repeat(32 << 10);
    cat.send(&input);
    cat.close_stdin();
    let output = cat.finish().assert_code(3);
    assert!(output.stdout == input && output.stderr == "end\n");
    vms.run(&["exec", "warm", "gone"]).assert_code(127);
    let terminal = Terminal::open();
    terminal.resize(33, 101);
    let mut size =
        Process::spawn_on(&terminal, &mut vms.command(&["exec", "-it", "warm", "stty", "size"]));
    size.wait_for("33 101");
    size.finish().assert_code(0);

    // The server has read the first line of a shared file, and prints the next when it is asked.
    vms.shell("warm", "echo disk > /file; mkfifo /dev/shm/ask; \
                       (read first; (read next; echo $first $next) > /dev/shm/ask) < /mnt/work/note &");
    vms.run(&["snapshot", "warm", "saved"]).assert_code(0);
    vms.shell("warm", "echo memory > /dev/shm/file");
    // A client that fails leaves the guest running.
    vms.run(&["snapshot", "warm", "shared", "--stop"]).assert_code(2);
    vms.run(&["snapshot", "warm", "saved", "--diff", "--stop"]).assert_code(0);
    assert!(vms.run(&["ps", "--all"]).stdout.contains("Exited (0)"));
    let state = fs::read_to_string(home.join("saved/state")).unwrap();
    assert!(state.contains(shared.to_str().unwrap()) && !state.contains("/emulator/"));

    let restore = ["--emulate", "always", "--restore", "saved"];
    let script = "cat /file /dev/shm/file /dev/shm/ask; echo changed > /file; sync";
    let with_command = Process::spawn(vms.command(&restore).args(["--", "sh", "-c", script]));
    Process::run(vms.command(&restore).args(["--detach", "--id", "clone"])).assert_code(0);
    assert_eq!(with_command.finish().assert_code(0).stdout, "disk\nmemory\none two\n");
    assert_eq!(vms.shell("clone", "cat /file; echo clone > /file"), "disk\n");
    vms.run(&["snapshot", "clone", "again", "--diff"]).assert_code(0);
    assert_eq!(vms.run(&["stop", "clone"]).assert_code(0).stdout, "clone\n");

    fs::remove_dir_all(home.join("saved")).unwrap();
    let again = vms.run(&[
        "--emulate",
        "always",
        "--restore",
        "again",
        "--",
        "cat",
        "/file",
        "/dev/shm/ask",
    ]);
    assert_eq!(again.assert_code(0).stdout, "clone\none two\n");
    let names = home.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("turnstile-")).count(), 0);
}

#[test]
#[ignore = "it boots the emulated host three times; `scripts/test --long` runs it"]
fn a_working_set_that_one_emulated_host_records_serves_the_next() {
    let dir = Dir::new();
    let id = format!("emulated-{}", std::process::id());
    let mut vm =
        Process::spawn(dir.emulated(&[Step::Touch, Step::Wait, Step::Touch]).args(["--id", &id]));
    vm.wait_for("waiting\n");
    Process::run(Command::new(TURNSTILE).args(["snapshot", "--stop", &id]).arg(dir.path("saved")))
        .assert_code(0);
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert_eq!(dir.stats()["end"]["reason"], "snapshot");

    let working_sets = [(); 2].map(|()| {
        let mut restore = Command::new(TURNSTILE);
        restore.current_dir(dir.path("")).args(["--restore", "saved", "--emulate", "always"]);
        let mut clone = Process::spawn(restore.args(["--stats-json", "stats.json"]));
        clone.send("\n");
        assert!(clone.finish().assert_code(0).stdout.contains("touched"));
        dir.stats()["restore"]["working_set"].clone()
    });
    assert_eq!(working_sets, ["recorded", "mapped"]);
}
