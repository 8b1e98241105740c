//! All of a process's output reaches a reader that pauses.

use std::io::{self, PipeReader, Read};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::daemon::Daemon;

/// More than the host's pipes hold, and little enough that the process can write it and exit.
const LEN: usize = 450_000;

/// Longer than a guest's kernel keeps a closed vsock connection that has data on its way.
const PAUSE: Duration = Duration::from_secs(10);

/// A `ctr` whose output and errors nobody reads yet.
struct Paused {
    ctr: Process,
    output: PipeReader,
}

impl Paused {
    fn spawn(ctr: &Command) -> Self {
        let (output, writer) = io::pipe().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec ctr \"$@\" 2>&1", "sh"]).args(ctr.get_args());
        Self { ctr: Process::spawn_with(&mut shell, Stdio::null(), writer), output }
    }

    /// How many of the process's bytes arrive, and the status of `ctr`.
    fn resume(mut self) -> (usize, Option<i32>) {
        let mut bytes = Vec::new();
        self.output.read_to_end(&mut bytes).unwrap();
        let len = bytes.iter().filter(|byte| **byte == 0).count();
        (len, self.ctr.finish().status.code())
    }
}

fn exec(daemon: &Daemon, id: &str, flags: &[&str], script: &str) -> Command {
    let mut command = daemon.command(&["task", "exec", "--exec-id", id]);
    command.args(flags).args(["writer", "sh", "-c", script]);
    command
}

fn wait_for_file(daemon: &Daemon, name: &str) {
    let path = daemon.path("volume").join(name);
    eventually(&format!("{name} is in the volume"), || path.exists().then_some(()));
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_reader_that_pauses_gets_all_output_even_of_a_container_that_is_deleted() {
    let daemon = Daemon::start();
    let flags = ["--rm", "--mount", &daemon.volume("volume", "/v")];
    let print = format!("head -c {LEN} /dev/zero");
    let script =
        format!("touch /v/up; until [ -e /v/end ]; do sleep 1; done; {print}; touch /v/run");
    let run = Paused::spawn(&daemon.run("writer", &flags, &script));
    wait_for_file(&daemon, "up");

    let [stdout, stderr, outliving] =
        [("stdout", 1), ("stderr", 2), ("outliving", 1)].map(|(id, fd)| {
            let paused =
                Paused::spawn(&exec(&daemon, id, &[], &format!("{print} >&{fd}; touch /v/{id}")));
            wait_for_file(&daemon, id);
            paused
        });
    let terminal = Terminal::open();
    let script = format!("echo ready; until [ -e /v/go ]; do sleep 1; done; {print}; touch /v/tty");
    let mut tty = Process::spawn_on(&terminal, &mut exec(&daemon, "tty", &["--tty"], &script));
    tty.wait_for("ready");
    tty.signal(Signal::STOP);
    fs::write(daemon.path("volume/go"), "").unwrap();
    wait_for_file(&daemon, "tty");
    thread::sleep(PAUSE);
    tty.signal(Signal::CONT);
    assert_eq!(tty.finish().assert_code(0).stdout.matches('\0').count(), LEN);
    assert_eq!(stdout.resume(), (LEN, Some(0)));
    assert_eq!(stderr.resume(), (LEN, Some(0)));

    fs::write(daemon.path("volume/end"), "").unwrap();
    wait_for_file(&daemon, "run");
    thread::sleep(PAUSE);
    thread::scope(|scope| {
        let run = scope.spawn(|| run.resume());
        // `ctr run` goes on to delete the container, of which one process has yet to be read.
        eventually("it has stopped", || (daemon.task("writer").1 == "STOPPED").then_some(()));
        thread::sleep(PAUSE / 2);
        assert_eq!(outliving.resume(), (LEN, Some(0)));
        assert_eq!(run.join().unwrap(), (LEN, Some(0)));
    });
    daemon.assert_nothing_is_left();
}

#[test]
#[ignore = "it waits for timeouts; `scripts/test --long` runs it"]
fn a_reader_that_never_reads_cannot_keep_a_container_and_sees_no_success() {
    let daemon = Daemon::start();
    daemon.detach("writer", &["--mount", &daemon.volume("volume", "/v")], "sleep 1000");
    let late = daemon.exec("writer", "(sleep 0.2; echo late) &").assert_code(0);
    assert_eq!(late.stdout, "late\n");
    let script = format!("head -c {LEN} /dev/zero; touch /v/done");
    let stuck = Paused::spawn(&exec(&daemon, "stuck", &[], &script));
    wait_for_file(&daemon, "done");
    daemon.remove("writer");
    daemon.assert_nothing_is_left();
    let (len, status) = stuck.resume();
    assert!(len < LEN && status != Some(0), "{len} bytes, and {status:?}");
}
