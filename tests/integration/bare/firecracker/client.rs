//! A client of the API, which keeps its one connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;
use turnstile_lab::eventually;

pub struct Client(pub BufReader<UnixStream>);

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
