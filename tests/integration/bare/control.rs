//! The statistics of a running VM: its control socket, JSON lines and `turnstile top`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use turnstile::Stats;
use turnstile_bare::Step;
use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::support::*;

/// An ID that no other test has, in this run or in another.
fn id(name: &str) -> String {
    format!("{name}-{}", std::process::id())
}

#[test]
fn the_socket_serves_its_owner_and_goes_with_the_vm() {
    let scratch = Scratch::new();
    let vm = start_until_waiting(&mut scratch.vm_with(DISK, &[read(0, 1024), Step::Wait]));
    let socket = Socket::of(&vm);
    let modes =
        [&socket.0, socket.0.parent().unwrap()].map(|path| path.metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o600, 0o700]);

    let _stalled = UnixStream::connect(&socket.0).unwrap();
    assert_eq!(socket.stats().devices[0].total.bytes_read, 1024);
    assert_eq!(socket.get("/nothing").0, 404);
    assert_eq!(socket.exchange("PUT /stats HTTP/1.1\r\n\r\n").0, 405);
    assert_eq!(socket.exchange("\0\n").0, 400);
    resume(vm);
    assert!(!socket.0.exists());
}

#[test]
fn prometheus_text_has_each_family_once_and_each_sample_once() {
    let scratch = Scratch::new();
    let id = id("metrics");
    let _vm = start_until_waiting(
        scratch.vm_with(DISK, &[read(0, 1024), Step::Wait]).args(["--id", &id, "--cpus", "2"]),
    );
    let (status, text) = Socket(socket_path(&id)).get("/metrics");
    assert_eq!(status, 200);

    let mut seen = HashSet::new();
    let mut family = "";
    for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert!(seen.insert(series), "{series} is there twice");
        match series.strip_prefix("# TYPE ") {
            Some(name) => family = name,
            None => assert!(series.starts_with(family) && value.parse::<f64>().is_ok(), "{line}"),
        }
    }
    let queue = format!(r#"{{vm="{id}",device="disk0",queue="0""#);
    for sample in [
        format!("device_read_bytes_total{queue}}} 1024"),
        format!(r#"device_request_seconds_bucket{queue},le="+Inf"}} 1"#),
        format!(r#"device_operation_seconds_count{queue},operation="read"}} 1"#),
        format!(r#"device_operation_seconds_count{queue},operation="flush"}} 0"#),
        format!("device_throttled_seconds_total{queue}}} 0"),
    ] {
        assert!(text.contains(&format!("\nturnstile_{sample}\n")), "no {sample} in:\n{text}");
    }
}

#[test]
fn an_id_is_refused_while_its_vm_runs_and_free_once_that_is_killed() {
    let scratch = Scratch::new();
    let id = id("taken");
    let mut first = start_until_waiting(scratch.vm(&[Step::Wait]).args(["--id", &id]));
    assert_refused(
        scratch.vm(&[Step::Hello]).args(["--id", &id]),
        &["--id", "a running VM has this ID"],
    );
    assert_refused(scratch.vm(&[Step::Hello]).args(["--id", "../x"]), &["--id", "letters"]);
    first.signal(Signal::KILL);
    first.finish();
    run(scratch.vm(&[Step::Hello]).args(["--id", &id]));
}

#[test]
fn a_socket_that_cannot_be_in_its_usual_directory_says_where_it_is() {
    let scratch = Scratch::new();
    let script = r#"mount -t tmpfs -o ro none /run && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    command.arg(env!("CARGO_BIN_EXE_turnstile")).args(scratch.vm(&[]).get_args());
    command.current_dir(scratch.path("")).env("XDG_RUNTIME_DIR", scratch.path(""));
    let expected = format!(
        "the control socket is in {}: cannot use /run/turnstile: Read-only file system",
        scratch.path("turnstile").display()
    );
    let stderr = run(&mut command).stderr;
    assert!(stderr.contains(&expected), "{stderr}");
}

#[test]
fn json_lines_are_emptied_by_a_failed_start_unless_a_vm_writes_them() {
    let scratch = Scratch::new();
    let flags = ["--stats-lines", "lines"];
    let vm = start_until_waiting(scratch.vm(&[Step::Wait]).args(flags));
    assert_refused(scratch.vm(&[]).args(flags), &["--stats-lines", "a running VM writes it"]);
    resume(vm);
    assert!(!scratch.read("lines").is_empty());
    assert_refused(scratch.vm_with("gone", &[]).args(flags), &["gone"]);
    assert!(scratch.read("lines").is_empty());
}

#[test]
fn json_lines_come_at_intervals_and_end_with_the_final_statistics() {
    let scratch = Scratch::new();
    let mut command = scratch.vm(&[Step::Wait]);
    let vm =
        start_until_waiting(command.args(["--stats-lines", "lines", "--stats-interval", "20ms"]));
    let text = || String::from_utf8(scratch.read("lines")).unwrap();
    eventually("three lines", || (text().lines().count() >= 3).then_some(()));
    resume(vm);

    let mut lines: Vec<Stats> =
        text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.is_sorted_by_key(|stats| stats.elapsed_ns));
    assert_eq!(lines.pop(), Some(scratch.typed_stats()));
    assert!(lines.iter().all(|stats| stats.end.is_none()));
}

#[test]
fn a_report_never_overwrites_a_disk() {
    let scratch = Scratch::new();
    assert_refused(
        scratch.vm_with(DISK, &[Step::Hello]).args(["--stats-lines", DISK]),
        &["--stats-lines", "overwritten"],
    );
    assert_eq!(scratch.read(DISK).len(), DISK_BYTES);
}

#[test]
fn top_shows_a_vm_on_a_terminal_and_in_a_pipe() {
    let scratch = Scratch::new();
    let id = id("watched");
    let _vm = start_until_waiting(scratch.vm_with(DISK, &[Step::Wait]).args(["--id", &id]));
    let piped = Process::run(scratch.turnstile().args(["top", "--interval", "200ms"]))
        .assert_code(0)
        .stdout;
    assert!(
        piped.starts_with("ID ") && piped.contains(&format!("\n{id}: 1 vCPU, 512 MiB")),
        "{piped}"
    );

    for quit in [None, Some(Signal::TERM)] {
        let terminal = Terminal::open();
        let before = terminal.settings();
        let mut top = Process::spawn_on(&terminal, scratch.turnstile().arg("top"));
        top.wait_for(&id);
        top.send("\x1b[C");
        top.wait_for("by EPT/s");
        match quit {
            Some(signal) => top.signal(signal),
            None => top.send("q"),
        }
        top.finish().assert_code(0);
        assert_eq!(terminal.settings(), before);
    }
}
