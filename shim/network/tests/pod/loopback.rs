//! Connections to `localhost` on the host's side of a pod all land on one listener.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use turnstile_pod_network::{Update, join};

use crate::rig::Namespace;

#[test]
fn each_port_of_localhost_is_accepted_until_the_drop() {
    let pod = Namespace::new();
    let mut joined = join(&pod.path).unwrap();
    let listener = joined.listen_on_loopback().unwrap();
    assert_eq!(joined.refresh().unwrap(), Update::default());
    for port in [1, 80, 8080, 65535] {
        let mut client = joined.inside(|| TcpStream::connect(("127.0.0.1", port))).unwrap();
        let (mut server, dialled) = listener.accept().unwrap();
        assert_eq!(dialled, port);
        client.write_all(b"ping").unwrap();
        drop(client);
        let mut text = String::new();
        server.read_to_string(&mut text).unwrap();
        assert_eq!(text, "ping");
    }

    let refusal = |address| pod.within(|| TcpStream::connect(address)).unwrap_err().kind();
    assert_eq!(refusal("127.0.0.2:80"), ErrorKind::ConnectionRefused);
    let other = pod.within(|| TcpListener::bind("127.0.0.11:80")).unwrap();
    let client = pod.within(|| TcpStream::connect("127.0.0.11:80")).unwrap();
    assert_eq!(other.accept().unwrap().1, client.local_addr().unwrap());

    let waiter = thread::spawn(move || listener.accept().is_none());
    drop(joined);
    assert!(waiter.join().unwrap());
    assert_eq!(refusal("127.0.0.1:81"), ErrorKind::ConnectionRefused);
}
