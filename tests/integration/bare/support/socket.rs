//! A VM's control socket, as any HTTP client sees it.

use std::env;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::process::geteuid;
use turnstile::Stats;
use turnstile_lab::Process;

pub struct Socket(pub PathBuf);

pub fn socket_path(id: &str) -> PathBuf {
    let directory = match env::var_os("XDG_RUNTIME_DIR") {
        _ if geteuid().is_root() => "/run/turnstile".into(),
        Some(runtime) => PathBuf::from(runtime).join("turnstile"),
        None => format!("/tmp/turnstile-{}", geteuid().as_raw()).into(),
    };
    directory.join(format!("{id}.sock"))
}

impl Socket {
    /// The control socket of a VM without `--id`.
    pub fn of(vm: &Process) -> Self {
        Self(socket_path(&vm.id().to_string()))
    }

    /// The status and the body of the response to `request`.
    pub fn exchange(&self, request: &str) -> (u16, String) {
        let mut stream = UnixStream::connect(&self.0).expect("connect");
        let mut response = String::new();
        stream
            .write_all(request.as_bytes())
            .and_then(|()| stream.read_to_string(&mut response))
            .expect("ask");
        let (head, body) = response.split_once("\r\n\r\n").expect("the response has a body");
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
        (head["HTTP/1.1 ".len()..][..3].parse().expect("the response has a status"), body.into())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.exchange(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
    }

    pub fn stats(&self) -> Stats {
        serde_json::from_str(&self.get("/stats").1).expect("the body is the statistics")
    }
}
