//! `--vsock`, whose sockets stay on this host.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use turnstile_lab::{Process, eventually};

use crate::support::{Dir, TURNSTILE};

const BYTES: usize = 1 << 20;

#[test]
fn both_sides_connect_half_close_and_are_refused_and_the_last_data_is_delivered() {
    let dir = Dir::new();
    let socket = dir.path("v");
    let listener = UnixListener::bind(dir.path("v_53")).unwrap();
    let script = format!(
        "socat -u /dev/null VSOCK-CONNECT:2:54 2> /dev/null || echo refused
         socat -t 1000 VSOCK-LISTEN:51 EXEC:'wc -c'
         head -c {BYTES} /dev/zero | socat -u - VSOCK-CONNECT:2:53"
    );
    let mut command = Command::new(TURNSTILE);
    command.args(["--emulate", "always", "--rootfs", "/", "--ephemeral", "--vsock"]).arg(&socket);
    let mut vm = Process::spawn(command.args(["--", "sh", "-c", &script]));
    vm.wait_for("refused");

    let mut stream = eventually("the guest listens", || {
        let mut stream = BufReader::new(UnixStream::connect(&socket).ok()?);
        writeln!(stream.get_mut(), "CONNECT 51").ok()?;
        let mut answer = String::new();
        stream.read_line(&mut answer).ok()?;
        answer.starts_with("OK ").then_some(stream)
    });
    stream.get_mut().write_all(&vec![1; BYTES]).unwrap();
    stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), format!("{BYTES}\n"));

    let (mut stream, _) = listener.accept().unwrap();
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), BYTES);
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert!(!socket.exists());
}
