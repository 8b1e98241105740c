//! The console on every kind of stdin and stdout.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::pipe::fcntl_setpipe_size;
use turnstile_bare::line::Flood;
use turnstile_bare::step::Load;
use turnstile_bare::{END_OF_ECHO, Line, Step, lines};
use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::support::*;

/// Far more than the serial port's FIFO holds.
fn long_text() -> String {
    (0..600).map(|number| format!("{number} é\t\x1dq\r\n")).collect()
}

/// A pipe that fills soon.
fn small_pipe() -> (PipeReader, PipeWriter) {
    let (reader, writer) = io::pipe().expect("create a pipe");
    fcntl_setpipe_size(&writer, 4096).expect("shrink the pipe");
    (reader, writer)
}

/// Waits until the guest has filled `pipe`, and the VMM waits for room.
fn wait_until_stuck(vm: &Process, pipe: &PipeReader) {
    eventually("the guest prints", || rustix::io::ioctl_fionread(pipe).ok().filter(|&len| len > 0));
    wait_until_at_rest(vm);
}

#[test]
fn input_from_a_pipe_or_a_file_arrives_whole_and_has_no_escape_key() {
    let scratch = Scratch::new();
    let input = [long_text().as_bytes(), &[END_OF_ECHO]].concat();
    scratch.write("input", &input);
    let (pipe, mut writer) = io::pipe().unwrap();
    writer.write_all(&input).unwrap();
    drop(writer);

    for stdin in [Stdio::from(pipe), File::open(scratch.path("input")).unwrap().into()] {
        let vm = Process::spawn_with(&mut scratch.vm(&[Step::Echo]), stdin, Stdio::piped());
        let output = vm.finish().assert_code(0);
        assert_eq!(output.stdout.split_once("waiting\n").unwrap().1, long_text());
    }
}

#[track_caller]
fn assert_rests_and_runs_on(command: &mut Command, stdin: impl Into<Stdio>) {
    let mut vm = Process::spawn_with(command, stdin, Stdio::piped());
    vm.wait_for("idle\n");
    wait_until_at_rest(&vm);
    assert!(vm.is_running());
}

#[test]
fn input_at_its_end_or_never_read_neither_spins_nor_ends_the_vm() {
    let scratch = Scratch::new();
    scratch.write("empty", "");
    let idle = || scratch.vm(&[Step::Idle]);
    let open = |name| File::open(scratch.path(name)).unwrap();
    for file in ["/dev/null", "/dev/zero", "empty", "."].map(open) {
        assert_rests_and_runs_on(&mut idle(), file);
    }
    let (ended_pipe, _) = io::pipe().unwrap();
    assert_rests_and_runs_on(&mut idle(), ended_pipe);
    assert_rests_and_runs_on(close_in_child(&mut idle(), libc::STDIN_FILENO), Stdio::null());
}

fn close_in_child(command: &mut Command, fd: libc::c_int) -> &mut Command {
    // SAFETY: the closure only makes a system call, and nothing in the child uses `fd` after it.
    unsafe {
        command.pre_exec(move || {
            rustix::io::close(fd);
            Ok(())
        })
    }
}

#[test]
fn a_vm_comes_to_rest_after_a_load() {
    let load = Step::Load(Load { depth: 8, count: 5000, ..Load::default() });
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        scratch.evict_disk();
        let mut vm = scratch.vm_with(DISK, &[load, flush(), Step::Idle]);
        assert_rests_and_runs_on(vm.args(["--transport", transport]), Stdio::piped());
    }
}

#[test]
fn a_closed_stdout_does_not_send_the_console_into_the_image() {
    let scratch = Scratch::new();
    let before = scratch.read(DISK);
    let mut vm = scratch.vm_with(DISK, &[Step::Hello, read(0, 512)]);
    assert_eq!(run(close_in_child(&mut vm, libc::STDOUT_FILENO)).stderr, "");
    assert_eq!(scratch.disk_counter("requests"), 1);
    assert!(scratch.read(DISK) == before);
}

#[test]
fn the_guest_runs_to_its_end_after_the_reader_has_gone() {
    let scratch = Scratch::new();
    let (reader, writer) = io::pipe().unwrap();
    let mut command = scratch.vm_with(DISK, &[Step::Wait, Step::Hello, read(0, 512)]);
    let vm = Process::spawn_with(&mut command, Stdio::piped(), writer);
    assert!(BufReader::new(reader).lines().any(|line| line.unwrap() == "waiting"));
    assert_eq!(resume(vm).stderr, "");
    assert_eq!(scratch.disk_counter("requests"), 1);
}

#[test]
fn signals_end_a_vm_whose_output_nobody_reads_and_its_flags_stay() {
    let scratch = Scratch::new();
    let (reader, writer) = small_pipe();
    let flags = fcntl_getfl(&writer).unwrap();
    let stdout = writer.try_clone().unwrap();
    let mut command = scratch.vm(&[Step::Flood]);
    let mut vm = Process::spawn_with(command.args(["--stop-timeout", "1"]), Stdio::null(), stdout);
    wait_until_stuck(&vm, &reader);
    assert_eq!(fcntl_getfl(&writer).unwrap(), flags);
    vm.signal(Signal::TERM);
    vm.finish().assert_code(143);
    assert_eq!(fcntl_getfl(&writer).unwrap(), flags);
}

#[test]
fn a_signal_ends_the_process_even_if_its_own_words_are_stuck_in_that_pipe() {
    let scratch = Scratch::new();
    let (reader, writer) = small_pipe();
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" 2>&1"#, "sh", env!("CARGO_BIN_EXE_turnstile")]);
    command
        .args(scratch.vm(&[Step::Flood]).get_args())
        .args(["--stats", "--stop-timeout", "1"])
        .current_dir(scratch.path(""));
    let mut vm = Process::spawn_with(&mut command, Stdio::null(), writer.try_clone().unwrap());
    wait_until_stuck(&vm, &reader);
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while rustix::io::write(&writer, b".").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();

    let socket = Socket::of(&vm);
    vm.signal(Signal::TERM);
    vm.finish().assert_code(143);
    assert!(!socket.0.exists());
}

#[test]
fn a_slow_reader_loses_nothing_even_on_a_pipe_that_does_not_block() {
    for flags in [OFlags::empty(), OFlags::NONBLOCK] {
        let scratch = Scratch::new();
        let (reader, writer) = small_pipe();
        fcntl_setfl(&writer, flags).unwrap();
        let vm = Process::spawn_with(&mut scratch.vm(&[Step::Flood]), Stdio::null(), writer);
        wait_until_stuck(&vm, &reader);

        let text: String =
            BufReader::new(reader).lines().take(401).map(|line| line.unwrap() + "\n").collect();
        let expected = (0..400).map(|number| Line::Flood(Flood { number }));
        assert!(lines(&text).skip(1).eq(expected), "{text}");
    }
}

#[test]
fn on_a_terminal_every_key_but_the_escape_key_reaches_the_guest() {
    let scratch = Scratch::new();
    let terminal = Terminal::open();
    let mut vm = Process::spawn_on(&terminal, &mut scratch.vm(&[Step::Echo]));
    vm.wait_for("waiting\r\n");
    assert!(terminal.is_raw());
    // Ctrl-C, Ctrl-Z, Ctrl-\, Ctrl-S, Return, the escape key twice, and that key before no command.
    vm.send("\x03\x1a\x1c\x13\r\x1d\x1dq\x1dx.");
    assert_eq!(vm.wait_for("."), "\x03\x1a\x1c\x13\r\x1dq\x1dx");
    vm.send([END_OF_ECHO]);
    vm.finish().assert_code(0);
}
