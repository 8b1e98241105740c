//! A guest's own vsock connections and listeners across a restore.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use turnstile::{Share, Vm, Vsock};
use turnstile_lab::eventually;

use super::{sh, text};
use crate::vsock::connect;

#[track_caller]
fn assert_echoes(stream: &mut BufReader<UnixStream>) {
    writeln!(stream.get_mut(), "hello").unwrap();
    assert_eq!(stream.lines().next().unwrap().unwrap(), "hello");
}

#[test]
#[ignore = "it runs two Linux guests; `scripts/test --long` runs it"]
fn connections_end_in_the_clone_alone_and_listeners_move_to_its_socket() {
    let dir = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| dir.path().join(name));
    let builder = Vm::builder().root_share(Share::directory("root", "/"));
    let vm = builder.ephemeral(true).agent(true).vsock(Vsock::new(&old).cid(7)).start().unwrap();
    let _server = vm.spawn(&sh("socat VSOCK-LISTEN:51,fork PIPE")).unwrap();
    let mut incoming = connect(&old, 51);
    let listener = UnixListener::bind(dir.path().join("old_52")).unwrap();
    let _client = vm.spawn(&sh("socat VSOCK-CONNECT:2:52 PIPE; touch /tmp/ended")).unwrap();
    let mut outgoing = BufReader::new(listener.accept().unwrap().0);
    assert_echoes(&mut outgoing);

    let clone = vm.fork(1).unwrap().remove(0).vsock(Vsock::new(&new)).start().unwrap();
    assert_echoes(&mut connect(&new, 51));
    eventually("the clone's old connection has ended", || {
        (text(&clone, "ls /tmp/ended; true") == "/tmp/ended").then_some(())
    });
    let listener = UnixListener::bind(dir.path().join("new_52")).unwrap();
    let _client = clone.spawn(&sh("socat VSOCK-CONNECT:2:52 PIPE")).unwrap();
    assert_echoes(&mut BufReader::new(listener.accept().unwrap().0));

    assert_echoes(&mut incoming);
    assert_echoes(&mut outgoing);
}
