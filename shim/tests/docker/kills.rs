//! `docker run --rm -it`, ended while it starts.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::{Duration, Instant};

use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::engine::Docker;

const SEED: u64 = 1;
const ROUNDS: u32 = 10;

pub fn a_run_that_is_ended_at_any_moment_leaves_nothing(docker: &Docker) {
    let run = |terminal: &Terminal| {
        let mut command = docker.run("doomed", "--rm -it", "echo started; read line");
        Process::spawn_on(terminal, &mut command)
    };
    // A run that nothing disturbs shows how long a start takes here.
    let terminal = Terminal::open();
    let start = Instant::now();
    let mut client = run(&terminal);
    client.wait_for("started");
    let start_time = start.elapsed();
    client.send("\n");
    client.finish().assert_code(0);

    for round in 0..ROUNDS {
        let terminal = Terminal::open();
        let mut client = run(&terminal);
        if round == ROUNDS - 1 {
            client.wait_for("started");
        } else {
            thread::sleep(moment(round, start_time));
        }
        eprintln!("ending the run of round {round}");
        // The other rounds remove the container under a client that is still there.
        if round % 2 == 0 {
            client.signal(Signal::KILL);
        }
        eventually("the client and its container are gone", || {
            // This fails while `--rm` is at work, and finds nothing before the container is made.
            Process::run(&mut docker.command("rm --force doomed"));
            (!client.is_running() && docker.ok("ps --all --quiet").is_empty()).then_some(())
        });
        docker.assert_nothing_is_left();
    }
}

/// A seeded moment in the round's own share of a start, so that the rounds cover all of it.
fn moment(round: u32, start_time: Duration) -> Duration {
    let mut hasher = DefaultHasher::new();
    (SEED, round).hash(&mut hasher);
    let percent = u32::try_from(hasher.finish() % 100).unwrap();
    start_time * (round * 100 + percent) / ((ROUNDS - 1) * 100)
}
