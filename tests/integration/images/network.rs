//! `--net user` and `-p` with a Linux guest.

use std::io::Write;
use std::net::TcpListener;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use turnstile_image::testing::ImageBuilder;
use turnstile_lab::Process;

use crate::job::fetch;
use crate::unprivileged::{User, busybox, ip};

/// Answers each client with `text`, and returns the port.
fn greet(address: &str, text: &'static str) -> u16 {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming() {
            writeln!(client.unwrap(), "{text}").unwrap();
        }
    });
    port
}

#[test]
fn a_guest_reaches_what_is_allowed_serves_its_ports_and_ends_with_its_helper() {
    let user = User::new();
    let layer = busybox().symlink("etc/resolv.conf", "/run/gone").file("index.html", "page");
    ImageBuilder::new().layer(layer).entrypoint(&["sh", "-c"]).write_layout(user.path("work/app"));
    ip("address add 10.1.0.1/32 dev lo");
    ip("address add fd11::1/128 dev lo");
    let [loopback, private, six] =
        [("127.0.0.1", "loopback"), ("10.1.0.1", "private"), ("fd11::1", "six")]
            .map(|(at, text)| greet(at, text));
    let script = format!(
        "for to in '10.0.2.2 {loopback}' '10.1.0.1 {private}' 'fd11::1 {six}'; do
             nc $to 2> /dev/null || echo closed
         done"
    );
    let reached = |net: &str| user.output(&format!("--image ./app --net {net} --"), &[&script]);
    assert_eq!(reached("user"), "closed\nclosed\nclosed\n");
    assert_eq!(reached("user,allow=10.1.0.0/16,allow=fd11::/16"), "closed\nprivate\nsix\n");
    assert_eq!(reached(&format!("user,allow=127.0.0.1:{loopback}")), "loopback\nclosed\nclosed\n");

    for (flags, problem) in [
        (format!("--net user -p {loopback}:80"), "in use"),
        ("--net user -p 80:80".into(), "no right to bind port 80"),
        ("-p 8000:80".into(), "has no --net user"),
    ] {
        let stderr =
            user.run(&format!("--image ./app {flags} -- true"), &[]).assert_code(125).stderr;
        assert!(stderr.contains(problem), "{stderr}");
    }

    let serve = "httpd -p 80 && cat /etc/resolv.conf && echo ready && sleep 1000";
    let mut vm =
        Process::spawn(&mut user.command("--image ./app --net user -p 8000:80 --", &[serve]));
    assert!(vm.wait_for("ready").contains("nameserver 10.0.2.3"));
    assert_eq!(fetch(8000), "page");

    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", vm.id())).unwrap();
    let name = |id: &&str| fs::read_to_string(format!("/proc/{id}/comm")).unwrap();
    let helper = children.split_whitespace().find(|id| name(id).contains("net")).unwrap();
    kill_process(Pid::from_raw(helper.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    assert!(vm.finish().assert_code(125).stderr.contains("the helper of --net user has ended"));
}
