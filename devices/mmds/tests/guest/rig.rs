//! A server, and a client that is wired to it.

use std::time::{Duration, Instant};

use serde_json::json;
use turnstile_mmds::testing::{Client, Stream};
use turnstile_mmds::{Server, Settings, Store};

pub struct Rig {
    pub store: Store,
    pub server: Server,
    pub client: Client,
    pub now: Instant,
}

impl Rig {
    pub fn new(settings: Settings) -> Self {
        let store = Store::new(1 << 20);
        let document = json!({ "id": "seven", "disk": { "size": 9, "tags": ["a"], "root": {} } });
        store.put(document).unwrap();
        Self::on(store, settings)
    }

    pub fn on(store: Store, settings: Settings) -> Self {
        let server = Server::new(store.clone(), settings).unwrap();
        Self { store, server, client: Client::default(), now: Instant::now() }
    }

    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        self.client.advance(time);
    }

    pub fn exchange(&mut self) -> Vec<Vec<u8>> {
        self.client.exchange(&mut self.server, self.now)
    }

    pub fn connect(&mut self) -> Stream {
        let stream = self.client.connect(80);
        self.exchange();
        stream
    }

    /// Returns all that comes back.
    pub fn send(&mut self, stream: Stream, text: &str) -> String {
        assert_eq!(self.client.socket(stream).send_slice(text.as_bytes()), Ok(text.len()));
        let mut received = String::new();
        loop {
            self.exchange();
            let more = self.client.read(stream);
            if more.is_empty() {
                return received;
            }
            received += str::from_utf8(&more).unwrap();
        }
    }

    /// Makes a request on a connection of its own, and returns the whole response.
    pub fn raw(&mut self, request: &str) -> String {
        let stream = self.connect();
        let response = self.send(stream, request);
        self.client.socket(stream).close();
        self.exchange();
        response
    }

    /// `line` is a method and a path. Returns the status and the body.
    pub fn ask(&mut self, line: &str, headers: &[&str]) -> (u16, String) {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        let response = self.raw(&format!("{line} HTTP/1.1\r\n{headers}\r\n"));
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}", body.len())));
        (head[9..12].parse().unwrap(), body.into())
    }
}
