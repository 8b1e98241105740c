//! The command's input and output, and nothing else.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use turnstile_lab::{Process, eventually};

use crate::guests::Tree;
use crate::{shell, turnstile};

const MIB: usize = 1 << 20;

#[test]
fn output_errors_and_the_status_are_the_commands_own() {
    let root = Tree::new();
    let stats = tempfile::NamedTempFile::new().unwrap();
    let script = "echo '<0>kernel noise' > /dev/kmsg; cat /dev/stdin; printf \"$1\" > /dev/stderr; \
                  sleep 1000 & exit 2";
    let flags = ["--stats-json", stats.path().to_str().unwrap()];
    let mut vm = Process::spawn(shell(root.path(), &flags, script).args(["sh", "a 'b' --"]));
    vm.send("hi\r\n\0\x04");
    vm.close_stdin();
    let output = vm.finish().assert_code(2);
    assert_eq!((&*output.stdout, &*output.stderr), ("hi\r\n\0\x04", "a 'b' --"));
    let stats: turnstile::Stats = serde_json::from_reader(stats).unwrap();
    assert_eq!(stats.end.unwrap().reason, "command");
}

/// Every byte value, and no two alike.
fn block(number: usize) -> Vec<u8> {
    let mut block = (0..=255).collect::<Vec<u8>>().repeat(MIB / 256);
    for (page, bytes) in block.chunks_mut(4096).enumerate() {
        bytes[..8].copy_from_slice(&(number << 8 | page).to_le_bytes());
    }
    block
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_quarter_of_a_gib_comes_back_identical_and_waits_for_a_slow_reader() {
    const BLOCKS: usize = 256;
    let root = Tree::new();
    let (stdin, mut input) = io::pipe().unwrap();
    let (mut output, stdout) = io::pipe().unwrap();
    let vm = Process::spawn_with(&mut turnstile(root.path(), &[], &["cat"]), stdin, stdout);
    let sent = Arc::new(AtomicUsize::new(0));
    let progress = Arc::clone(&sent);
    let writer = thread::spawn(move || {
        for number in 0..BLOCKS {
            input.write_all(&block(number)).unwrap();
            progress.store(number + 1, Relaxed);
        }
    });

    let mut received = vec![0; MIB];
    for number in 0..BLOCKS {
        output.read_exact(&mut received).unwrap();
        assert!(received == block(number), "block {number} differs");
        if number == 0 {
            let taken = eventually("the writer has to wait", || {
                let before = sent.load(Relaxed);
                thread::sleep(Duration::from_secs(2));
                (sent.load(Relaxed) == before).then_some(before)
            });
            assert!(taken < 10, "{taken} MiB were taken while nobody read");
        }
    }
    writer.join().unwrap();
    assert_eq!(output.read(&mut received).unwrap(), 0);
    vm.finish().assert_code(0);
}

#[test]
fn streams_that_lead_to_one_place_keep_their_order_until_the_reader_goes() {
    let root = Tree::new();
    let (mut output, both) = io::pipe().unwrap();
    let mut command = shell(root.path(), &[], "while echo a && echo b >&2; do :; done");
    command.stdin(Stdio::null()).stdout(both.try_clone().unwrap()).stderr(both);
    let mut vm = command.spawn().unwrap();
    let mut text = [0; 400];
    output.read_exact(&mut text).unwrap();
    assert_eq!(text[..], b"a\nb\n".repeat(100));
    drop(output);
    let status = eventually("the command has a broken pipe", || vm.try_wait().unwrap());
    assert_eq!(status.code(), Some(128 + libc::SIGPIPE));
}

#[test]
fn output_that_cannot_be_stored_is_a_failure() {
    let root = Tree::new();
    let full = File::create("/dev/full").unwrap();
    let vm = Process::spawn_with(&mut shell(root.path(), &[], "echo lost"), Stdio::null(), full);
    assert!(vm.finish().assert_code(125).stderr.contains("cannot write to stdout: No space"));
}
