//! A client for the HTTP APIs of Firecracker and Cloud Hypervisor.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// One connection, which stays open between requests.
pub struct Api(BufReader<UnixStream>);

impl Api {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// Sends a request and checks its response. `request` is a method and a path.
    pub fn call(&mut self, request: &str, body: &Value) -> Result<()> {
        self.send(request, body)?;
        self.check_response().with_context(|| request.to_owned())
    }

    /// Sends a request, which has no body if that is null.
    pub fn send(&mut self, request: &str, body: &Value) -> Result<()> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let text = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        Ok(self.0.get_mut().write_all(text.as_bytes())?)
    }

    /// Waits for the next response, and fails unless that is a success.
    pub fn check_response(&mut self) -> Result<()> {
        let status = self.read_line()?;
        let mut body = Vec::new();
        loop {
            let header = self.read_line()?;
            if header.is_empty() {
                break;
            }
            if let Some(len) = header.strip_prefix("Content-Length: ") {
                body.resize(len.parse()?, 0);
            }
        }
        self.0.read_exact(&mut body)?;
        ensure!(status.starts_with("HTTP/1.1 2"), "{status}: {}", String::from_utf8_lossy(&body));
        Ok(())
    }

    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.0.read_line(&mut line)? > 0, "the VMM has closed its API's socket");
        Ok(line.trim_end().into())
    }
}
