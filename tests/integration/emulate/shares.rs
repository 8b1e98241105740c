//! Shares and pmem reach a Linux guest through the emulated host, and its writes come back.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use turnstile_bare::step::{Access, Lookup, OpenFile};
use turnstile_bare::{Name, Step};
use turnstile_lab::{Process, eventually};

use crate::support::{Dir, Qemu, TURNSTILE, linux_kernel};
use crate::user::OrdinaryUser;

const SCRIPT: &str = "set -e
for tag in plain ro; do mount -t virtiofs $tag /$tag; done
mount -t virtiofs -o dax dax /dax
cat /plain/given /ro/given /dax/given >/seen
echo written >/plain/new
echo mapped | dd of=/dax/given conv=notrunc,fsync
touch /ro/new 2>/refusal || true
head -c 4 /dev/pmem0 >>/seen
echo stored | dd of=/dev/pmem0 conv=fsync
";

fn write_root(root: &Path) {
    for name in ["bin", "dax", "dev", "plain", "proc", "ro", "sys", "tmp"] {
        fs::create_dir_all(root.join(name)).unwrap();
    }
    let busybox = turnstile_initramfs::cache_dir().unwrap().join("root/tree/bin/busybox");
    fs::copy(busybox, root.join("bin/busybox")).unwrap();
    for applet in ["cat", "dd", "head", "mount", "poweroff", "sh", "touch"] {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    fs::write(root.join("script"), SCRIPT).unwrap();
}

fn status_of(process: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default()
}

fn servers_of(vm: &Process) -> Vec<String> {
    let parent = format!("PPid:\t{}\n", vm.id());
    let is_server = |process: &String| {
        let status = status_of(process);
        status.starts_with("Name:\tturnstile-fsd") && status.contains(&parent)
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_server).collect()
}

#[test]
fn a_root_directory_shares_and_pmem_hold_the_guests_writes_and_no_server_is_left() {
    let dir = Dir::new();
    write_root(&dir.path("root"));
    for tag in ["plain", "ro", "dax"] {
        fs::create_dir(dir.path(tag)).unwrap();
        fs::write(dir.path(tag).join("given"), format!("{tag:6}\n")).unwrap();
    }
    fs::write(dir.path("pmem"), b"pmem".repeat(1 << 20)).unwrap();

    let mut command = Command::new(TURNSTILE);
    command.current_dir(dir.path("")).arg("--kernel").arg(linux_kernel());
    command.args(["--emulate", "always", "--stats-json", "stats.json", "--rootfs", "root"]);
    command.args(["--share", "plain=plain", "--share", "ro=ro,ro", "--share", "dax=dax,dax"]);
    let mut vm = Process::spawn(command.args(["--pmem", "pmem"]));
    vm.wait_for(" # ");
    let servers = servers_of(&vm);
    // One more serves the directory in which snapshots are staged.
    assert_eq!(servers.len(), 5);
    vm.send("sh /script; echo status $?.; poweroff\n");
    let console = vm.finish().assert_code(0).stdout;
    assert!(console.contains("status 0."), "{console}");

    let read = |name| fs::read_to_string(dir.path(name)).unwrap();
    assert_eq!(read("root/seen"), "plain \nro    \ndax   \npmem");
    assert_eq!([read("plain/new"), read("dax/given")], ["written\n", "mapped\n"]);
    assert!(read("pmem").starts_with("stored\nmpmem"));
    assert!(read("root/refusal").contains("Read-only") && !dir.path("ro/new").exists());
    let stats = dir.stats();
    let dax = stats["shares"].as_array().unwrap().iter().find(|share| share["tag"] == "dax");
    assert!(dax.unwrap()["operations"]["setupmapping"]["count"].as_u64() > Some(0), "{stats}");

    // An orphan stays a zombie where nothing reaps it.
    let is_gone = |status: String| status.is_empty() || status.contains("State:\tZ");
    eventually("the servers have ended", || {
        servers.iter().all(|server| is_gone(status_of(server))).then_some(())
    });
}

#[test]
fn a_socket_cannot_cross_and_is_refused_by_name() {
    let dir = Dir::new();
    let output = Process::run(dir.emulated(&[]).args(["--fs", "tag=server.sock"]));
    assert!(!output.status.success(), "{output:?}");
    assert!(["--fs", "--share"].iter().all(|flag| output.stderr.contains(flag)), "{output:?}");
}

/// A shell on the emulated host that has the host's own root, and `share` as its directory.
fn start_shell(mut command: Command, share: &Path, flags: &[&str]) -> Process {
    command.args(["--emulate", "always", "--rootfs", "/", "--ephemeral", "--workdir", "/mnt/data"]);
    command.arg("--share").arg(format!("data={}", share.display()));
    Process::spawn(command.args(flags).args(["--", "sh", "-e"]))
}

/// Runs a line that must succeed, and returns what it printed.
#[track_caller]
fn ask(shell: &mut Process, line: &str) -> String {
    shell.send(format!("{{ {line}; }} || exit; echo '<done>'\n"));
    shell.wait_for("<done>\n").trim().to_owned()
}

fn end(mut shell: Process) {
    shell.close_stdin();
    assert_eq!(shell.finish().assert_code(0).stderr, "");
}

#[test]
fn an_ordinary_user_is_root_in_the_hosts_root_and_keeps_owners_in_a_share() {
    let user = OrdinaryUser::with_program(TURNSTILE);
    let share = user.make_dir("share");
    let mut shell = start_shell(user.command(), &share, &[]);
    ask(&mut shell, "mount -t tmpfs none /tmp && echo >$HOME/note");
    assert_eq!(ask(&mut shell, "su -s /bin/sh -c 'id -un' daemon"), "daemon");
    ask(&mut shell, "touch program && chown 7:8 program && chmod 4755 program");

    for contents in ["1", "123456789"] {
        fs::write(share.join("file"), contents).unwrap();
        assert_eq!(ask(&mut shell, "cat file"), contents);
    }
    ask(&mut shell, "exec 9<file && flock 9");
    let file = File::open(share.join("file")).unwrap();
    assert_eq!(flock(&file, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    end(shell);
    assert_eq!(flock(&file, FlockOperation::NonBlockingLockShared), Ok(()));
    assert_eq!(fs::metadata(share.join("program")).unwrap().mode(), 0o100755);

    let mut shell = start_shell(user.command(), &share, &["--user", "daemon"]);
    let owners = ask(&mut shell, "touch new && stat -c %U new && stat -c '%u:%g %a' program");
    assert_eq!(owners, "daemon\n7:8 4755");
    end(shell);
}

#[test]
#[ignore = "it needs user namespaces on this machine; `scripts/test --long` runs it"]
fn mounts_and_an_overlays_hard_links_cross() {
    let dir = Dir::new();
    let mount = "mkdir -p share/overlay layers && mount -t tmpfs none layers && cd layers && \
                 mkdir lower upper work && echo old >lower/a && ln lower/a lower/b && \
                 mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work none \
                 ../share/overlay && exec \"$@\"";
    let mut command = Command::new("unshare");
    command.current_dir(dir.path(""));
    command.args(["--map-root-user", "--mount", "sh", "-c", mount, "sh", TURNSTILE]);
    let mut shell = start_shell(command, &dir.path("share"), &[]);
    assert_eq!(ask(&mut shell, "stat -c %d . overlay/. | uniq | wc -l"), "2");
    ask(&mut shell, "cd overlay && exec 8<a && echo new >b && sync -f .");
    assert_eq!(ask(&mut shell, "cat a b"), "old\nnew");
    assert_eq!(ask(&mut shell, "flock 8; flock -w 0.5 -E 7 a true || echo $?"), "7");
    end(shell);
}

#[test]
fn a_server_that_is_killed_ends_the_run() {
    let dir = Dir::new();
    let mut vm = Process::spawn(dir.emulated(&[Step::Idle]).args(["--share", "data=."]));
    Qemu::of(&vm);
    let servers = servers_of(&vm);
    // The server of the staging directory is started first.
    let [_, server] = &servers[..] else { panic!("there are not two servers") };
    kill_process(Pid::from_raw(server.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    vm.close_stdin();
    let stderr = vm.finish().assert_code(125).stderr;
    let shared = dir.path("").canonicalize().unwrap();
    let reason = format!("the file server of {} has ended", shared.display());
    assert!(stderr.contains(&reason), "{stderr}");
}

#[test]
#[ignore = "it boots the emulated host twice; `scripts/test --long` runs it"]
fn a_restore_tells_a_changed_file_from_a_replaced_one() {
    let dir = Dir::new();
    let runtime_dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path("shared")).unwrap();
    let mut steps = Vec::new();
    for name in ["replaced", "changed"] {
        fs::write(dir.path("shared").join(name), "old").unwrap();
        steps.push(Step::Lookup(Lookup { name: Name::new(name), descend: false }));
        steps.push(Step::OpenFile(OpenFile { writable: false }));
    }
    steps.extend([Step::Wait, Step::File(Access::read(0, 64))]);
    let turnstile = |args: &[&str]| {
        let mut command = Command::new(TURNSTILE);
        command.current_dir(dir.path("")).env("XDG_RUNTIME_DIR", runtime_dir.path()).args(args);
        command
    };
    let mut command = turnstile(&["--id", "vm", "--share", "tag=shared"]);
    let mut vm = Process::spawn(command.args(dir.emulated(&steps).get_args()));
    vm.wait_for("waiting\n");
    Process::run(&mut turnstile(&["snapshot", "vm", "saved", "--stop"])).assert_code(0);
    vm.finish().assert_code(0);
    fs::write(dir.path("shared/changed"), "longer").unwrap();
    fs::remove_file(dir.path("shared/replaced")).unwrap();
    fs::write(dir.path("shared/replaced"), "new").unwrap();

    let mut clone = Process::spawn(&mut turnstile(&["--emulate", "always", "--restore", "saved"]));
    clone.send("\n");
    let output = clone.finish().assert_code(0);
    assert!(output.stdout.contains("replied error=0 bytes=6"), "{output:?}");
    assert!(output.stderr.contains("`replaced` has been replaced"), "{output:?}");
}
