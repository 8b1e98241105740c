//! `turnstile snapshot` and `--restore`, for an ordinary user, and what goes wrong around them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use turnstile_bare::Step;
use turnstile_lab::Process;

use crate::support::*;

/// A guest with the ID `vm` that echoes its input, and whose memory is in use.
fn start_echo(user: &User) -> Process {
    let mut command = user.turnstile(user.scratch.vm(&[Step::Touch, Step::Echo]).get_args());
    start_until_waiting(command.args(["--id", "vm", "--memory", "64M"]))
}

#[track_caller]
fn assert_runs(vm: &mut Process, word: &str) {
    vm.send(word);
    vm.wait_for(word);
}

fn contents(user: &User, dir: &str) -> BTreeMap<OsString, Vec<u8>> {
    let entries = user.scratch.path(dir).read_dir().unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn a_client_that_could_be_a_sandboxed_vm_gets_no_session() {
    let scratch = Scratch::new();
    let id = format!("unnamed-{}", std::process::id());
    let mut vm = start_until_waiting(scratch.vm(&[Step::Echo]).args(["--id", &id]));
    let path = turnstile_api::control::find_socket(&id).unwrap();
    // This is the frame of a request for a description.
    let describe = |mut client: UnixStream| {
        let _ = client.write_all(&[1, 0, 0, 0, 0]);
        client.read(&mut [0; 64]).unwrap_or(0)
    };
    let mut unnamed = UnixStream::connect(&path).unwrap();
    unnamed.write_all(b"POST /session/2 HTTP/1.1\r\n\r\n").unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(0);
        unnamed.read_exact(head.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    assert_eq!(describe(unnamed), 0);
    assert!(describe(turnstile_api::control::open_session(&path, None).unwrap()) > 0);
    assert_runs(&mut vm, "still");
}

#[test]
fn a_saved_vm_runs_on_or_ends_quietly_and_its_clones_have_the_console() {
    let user = User::new();
    let steps = [write(0, 512, 1), Step::Wait, write(1, 512, 2), Step::Wait, read(0, 1024)];
    let mut command = user.turnstile(user.scratch.vm_with(DISK, &steps).get_args());
    let mut vm = start_until_waiting(command.args(["--id", "vm"]));
    let saved = user.run(&["snapshot", "vm", "first"]).assert_code(0);
    assert_eq!(saved.stdout + &saved.stderr, "");
    vm.send("\n");
    vm.wait_for("waiting\n");
    user.run(&["snapshot", "vm", "second", "--diff", "--stop"]).assert_code(0);
    assert!(user.vms().is_empty());
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert_eq!(user.scratch.stats()["end"]["reason"], "snapshot");

    let expected = read_of(&[[1; 512], [2; 512]].concat());
    let clones = [("first", "\n\n"), ("second", "\n"), ("second", "\n")].map(|(dir, input)| {
        (Process::spawn(&mut user.turnstile(["--restore", dir, "--stats"])), input)
    });
    for (mut clone, input) in clones {
        clone.send(input);
        let console = Console::from(clone.finish().assert_code(0));
        assert_eq!(console.completions().last(), Some(&expected));
        assert!(console.stderr.contains("disk0"), "{}", console.stderr);
    }
}

#[test]
fn a_detached_vm_is_saved_and_a_detached_clone_is_saved_again() {
    let user = User::new();
    user.detach(&user.scratch.vm(&[Step::Wait, Step::Hello]), "vm", "waiting\n");
    user.run(&["snapshot", "--stop", "vm", "saved"]).assert_code(0);
    assert_eq!(user.vms()[0]["exit_status"], 0);
    assert_eq!(
        user.run(&["--restore", "saved", "-d", "--id", "clone"]).assert_code(0).stdout,
        "clone\n"
    );
    user.run(&["snapshot", "--diff", "--stop", "clone", "saved"]).assert_code(0);

    let mut clone = Process::spawn(&mut user.turnstile(["--restore", "saved"]));
    clone.send("\n");
    assert!(clone.finish().assert_code(0).stdout.contains("cmdline"));
}

#[test]
fn what_a_snapshot_has_settled_is_refused_by_name() {
    let user = User::new();
    let _vm = start_echo(&user);
    user.run(&["snapshot", "vm", "saved"]).assert_code(0);
    let before = contents(&user, "saved");
    let flags = "--kernel=k --rootfs=. --ephemeral --initrd=i --cmdline=c --cpus=1 --memory=64M \
                 --huge-pages=off --shared-memory --transport=pci --disk=d --pmem=p --share=t=. \
                 --fs=t=s --rng --balloon --device=01:00.0 --net=tap=t --vsock=v --stats-json=saved/state";
    for flag in flags.split(' ') {
        let name = flag.split('=').next().unwrap();
        assert_refused(&mut user.turnstile(["--restore", "saved", flag]), &[name]);
    }
    assert_refused(&mut user.turnstile(["--restore", "gone", "--detach"]), &["--restore gone"]);
    let stderr = user.run(&["--restore", "saved", "--", "true"]).assert_code(125).stderr;
    assert!(stderr.contains("COMMAND: the guest in saved has no agent"), "{stderr}");
    assert!(contents(&user, "saved") == before);
}

#[test]
fn a_client_that_fails_or_is_killed_leaves_the_vm_running_and_the_earlier_snapshot_whole() {
    let user = User::new();
    let mut vm = start_echo(&user);
    user.run(&["snapshot", "vm", "saved"]).assert_code(0);
    let before = contents(&user, "saved");
    let args = ["snapshot", "vm", "saved", "--stop"];

    // The client makes the folder, sends the files, takes the answer, and syncs and renames the folder.
    for call in [
        libc::SYS_flock,
        libc::SYS_sendmsg,
        libc::SYS_recvmsg,
        libc::SYS_fsync,
        libc::SYS_renameat2,
    ] {
        let failed =
            Process::run(fail_system_calls(&mut user.turnstile(args), &[call], libc::ENOSPC));
        assert!(
            !failed.status.success() && failed.stderr.contains("No space left"),
            "{call}: {failed:?}"
        );
        assert_runs(&mut vm, "failed");
        let killed = Process::run(kill_at_system_call(&mut user.turnstile(args), call));
        assert_eq!(killed.status.signal(), Some(libc::SIGSYS), "{call}");
        assert_runs(&mut vm, "killed");
        assert!(contents(&user, "saved") == before, "{call}");
    }

    // The VM's process itself finds the disk full.
    fs::create_dir(user.scratch.path("small")).unwrap();
    let line = r#"exec unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=16k none small &&
                  exec unshare --map-user=4321 "$@"' sh "$@""#;
    let full = Process::run(&mut user.shell(line, ["snapshot", "vm", "small/saved", "--stop"]));
    assert!(!full.status.success() && full.stderr.contains("No space left"), "{full:?}");
    assert_runs(&mut vm, "full");

    user.run(&args).assert_code(0);
    vm.finish().assert_code(0);
    assert!(!user.scratch.path(".saved.partial").exists());
    assert_runs(&mut Process::spawn(&mut user.turnstile(["--restore", "saved"])), "restored");
}
