//! A client of the API, which keeps its one connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use turnstile_lab::{Process, eventually};

pub struct Client(pub BufReader<UnixStream>);

/// Starts `command` in `dir`, with the API on a new socket there.
pub fn serve_in(dir: &Path, mut command: Command) -> (Process, Client) {
    let socket = (0..).map(|index| format!("api{index}")).find(|name| !dir.join(name).exists());
    let socket = socket.expect("a name is free");
    let process = Process::spawn(command.current_dir(dir).args(["--api-sock", &socket]));
    (process, Client::connect(&dir.join(socket)))
}

/// The body that loads the file `state` with the memory at `path`, and resumes the guest.
pub fn load(backend: &str, path: &str) -> Value {
    let memory = json!({ "backend_type": backend, "backend_path": path });
    json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true })
}

impl Client {
    pub fn connect(socket: &Path) -> Self {
        Self(BufReader::new(eventually("the API is served", || UnixStream::connect(socket).ok())))
    }

    /// The status, and the body if there is one.
    pub fn ask(&mut self, method: &str, path: &str, body: impl ToString) -> (u16, Value) {
        let body = body.to_string();
        let length = if body.is_empty() {
            String::new()
        } else {
            format!("Content-Length: {}\r\n", body.len())
        };
        self.send(&format!("{method} {path} HTTP/1.1\r\n{length}\r\n{body}"));
        self.answer()
    }

    /// Sends a request that must succeed with an empty reply.
    #[track_caller]
    pub fn tell(&mut self, method: &str, path: &str, body: Value) {
        assert_eq!(self.ask(method, path, body), (204, Value::Null));
    }

    /// The body of a `GET` that must succeed.
    #[track_caller]
    pub fn get(&mut self, path: &str) -> Value {
        let (status, answer) = self.ask("GET", path, "");
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// Sends a request that must be refused, with `part` in the reason. Returns the reason.
    #[track_caller]
    pub fn refused(&mut self, method: &str, path: &str, body: impl ToString, part: &str) -> String {
        let (status, answer) = self.ask(method, path, body);
        let reason = answer["fault_message"].as_str().unwrap_or_default();
        assert!(status == 400 && reason.contains(part), "{status} {answer}");
        reason.into()
    }

    #[track_caller]
    pub fn act(&mut self, action: &str) {
        self.tell("PUT", "/actions", json!({ "action_type": action }));
    }

    #[track_caller]
    pub fn set_state(&mut self, state: &str) {
        self.tell("PATCH", "/vm", json!({ "state": state }));
    }

    /// Pauses the VM, and saves it in the file `state` and in `memory`.
    #[track_caller]
    pub fn snapshot(&mut self, kind: &str, memory: &str) {
        self.set_state("Paused");
        let body =
            json!({ "snapshot_type": kind, "snapshot_path": "state", "mem_file_path": memory });
        self.tell("PUT", "/snapshot/create", body);
    }

    pub fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).expect("send");
    }

    pub fn answer(&mut self) -> (u16, Value) {
        let lines = self.0.by_ref().lines().map(|line| line.expect("read a line"));
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length =
            head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body).expect("read the body");
        let status = head.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
        (status.expect("there is an answer"), serde_json::from_slice(&body).unwrap_or_default())
    }
}
