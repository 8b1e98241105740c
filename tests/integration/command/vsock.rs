//! Linux's own vsock driver, with socat in the guest.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use turnstile_lab::{Process, eventually};

use crate::shell;

/// A connection to the guest's `port`, once something listens there.
pub fn connect(socket: &Path, port: u32) -> BufReader<UnixStream> {
    eventually("the guest listens", || {
        let mut stream = BufReader::new(UnixStream::connect(socket).ok()?);
        writeln!(stream.get_mut(), "CONNECT {port}").ok()?;
        let mut answer = String::new();
        stream.read_line(&mut answer).ok()?;
        answer.starts_with("OK ").then_some(stream)
    })
}

fn rest_of(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn when_a_peer_half_closes_or_vanishes_the_other_direction_drains() {
    const BYTES: usize = 3 << 20;
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("v");
    let listener = UnixListener::bind(dir.path().join("v_53")).unwrap();
    let script = format!(
        "socat -t 1000 VSOCK-LISTEN:51 EXEC:'wc -c'
         head -c {BYTES} /dev/zero | socat -t 1000 - VSOCK-CONNECT:2:53
         socat -u /dev/zero VSOCK-LISTEN:52 2> /dev/null; echo \"writer: $?\"
         socat -u VSOCK-LISTEN:54 - | wc -c"
    );
    let flags = ["--ephemeral", "--vsock", socket.to_str().unwrap()];
    let mut vm = Process::spawn(&mut shell("/", &flags, &script));

    // The host half-closes, and the guest answers only then.
    let mut stream = connect(&socket, 51);
    stream.get_mut().write_all(&vec![1; BYTES]).unwrap();
    stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest_of(stream), format!("{BYTES}\n").as_bytes());

    // The other way round, on a connection that the guest makes.
    let (mut stream, _) = listener.accept().unwrap();
    assert_eq!(rest_of(&stream).len(), BYTES);
    stream.write_all(b"after the end\n").unwrap();
    drop(stream);
    vm.wait_for("after the end");

    // The host vanishes while the guest writes.
    connect(&socket, 52).read_exact(&mut [0; 4096]).unwrap();
    vm.wait_for("writer: 1");

    // The host vanishes with its own data still on the way.
    connect(&socket, 54).get_mut().write_all(&vec![1; BYTES]).unwrap();
    vm.wait_for(&BYTES.to_string());
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert!(!socket.exists());
}
