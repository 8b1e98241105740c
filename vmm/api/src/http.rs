//! Serves as much of HTTP/1.1 as `curl`, Prometheus and Firecracker's clients need.
//!
//! `httparse` does the parsing. A server crate is not used: the well-kept ones need an async
//! runtime, which the sandbox would have to allow and every VM would have to start.

use std::borrow::Borrow;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const MAX_HEAD_LEN: usize = 16 << 10;
const MAX_CLIENTS: usize = 64;

/// The time allowed for a whole request from its first byte, and for each write.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// The wait after a failed `accept`, which keeps a process that is out of descriptors from spinning.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The status after which a connection is no longer HTTP's.
pub(crate) const SWITCHING_PROTOCOLS: &str = "101 Switching Protocols";

/// What a client has asked.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// The path, without a query.
    pub path: String,
    /// The body, which may be empty.
    pub body: Vec<u8>,
}

/// What a client is answered.
#[derive(Debug)]
pub struct Response {
    /// Such as `200 OK`.
    pub status: &'static str,
    /// The body's media type.
    pub content_type: &'static str,
    /// The body, which may be empty.
    pub body: String,
    /// Whether the request has used something that is deprecated.
    pub is_deprecated: bool,
}

impl Response {
    pub(crate) fn new(status: &'static str, content_type: &'static str, body: String) -> Self {
        Self { status, content_type, body, is_deprecated: false }
    }

    pub(crate) fn json(status: &'static str, body: String) -> Self {
        Self::new(status, "application/json", body)
    }
}

/// How a socket is served.
#[derive(Clone, Copy)]
pub struct Server {
    /// The limit on a request's body, in bytes.
    pub max_body_len: usize,
    /// Whether a connection may idle, and carry further requests.
    pub keeps_alive: bool,
    /// Says whether a new connection is served. Any other is closed.
    pub admits: fn(&UnixStream) -> bool,
    /// Makes the response to a request that is refused unread, from a status and a reason.
    pub refusal: fn(&'static str, &str) -> Response,
}

/// What the bytes from a client amount to.
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    /// More must come.
    Partial {
        /// Whether the client waits for `100 Continue` to send its body.
        expects_continue: bool,
    },
    /// A request, which has been taken from the bytes.
    Whole {
        /// The request.
        request: Request,
        /// Whether the client wants the connection closed afterwards.
        is_last: bool,
    },
}

impl Server {
    /// Never returns. Each client has a thread, so that one that stalls holds up no other. What
    /// `answer` returns is dropped once it has been sent.
    pub fn serve<R: Borrow<Response>>(
        self,
        listener: &UnixListener,
        answer: impl Fn(Request) -> R + Sync,
    ) {
        self.serve_with_upgrades(listener, answer, drop);
    }

    /// Like [`serve`](Self::serve), but a client that is answered [`SWITCHING_PROTOCOLS`] then goes
    /// to `upgraded`. It has no timeout there, and no longer counts against the limit on clients.
    pub(crate) fn serve_with_upgrades<R: Borrow<Response>>(
        self,
        listener: &UnixListener,
        answer: impl Fn(Request) -> R + Sync,
        upgraded: impl Fn(UnixStream) + Sync,
    ) {
        let upgraded = &upgraded;
        // Each client's thread holds a clone, so that the count of references counts the clients.
        let clients = Arc::new(());
        let answer = &answer;
        thread::scope(|scope| {
            let admit = |mut client: UnixStream| {
                if !(self.admits)(&client) {
                    return Ok(());
                }
                client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
                if Arc::strong_count(&clients) > MAX_CLIENTS {
                    let busy = (self.refusal)("503 Service Unavailable", "too many are connected");
                    return send(&mut client, &busy, true);
                }
                let counted = Arc::clone(&clients);
                let serve = move || {
                    let served = self.serve_client(client, answer);
                    drop(counted);
                    match served {
                        Ok(Some(client)) => upgraded(client),
                        Ok(None) => {}
                        Err(error) => log::trace!("an HTTP connection has ended: {error}"),
                    }
                };
                thread::Builder::new().spawn_scoped(scope, serve).map(drop)
            };
            for client in listener.incoming() {
                if let Err(error) = client.and_then(admit) {
                    log::debug!("cannot serve an HTTP client: {error}");
                    thread::sleep(ACCEPT_RETRY);
                }
            }
        });
    }

    /// Takes a whole request from the start of `bytes`, or fails with the reason to refuse it.
    pub fn parse(self, bytes: &mut Vec<u8>) -> Result<Parsed, String> {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Request::new(&mut headers);
        let start = match head.parse(bytes).map_err(|error| format!("this is not HTTP: {error}"))? {
            httparse::Status::Complete(len) if len <= MAX_HEAD_LEN => len,
            _ if bytes.len() > MAX_HEAD_LEN => return Err("the request's head is too long".into()),
            _ => return Ok(Parsed::Partial { expects_continue: false }),
        };
        let header = |name: &str| {
            let found = head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
            found.map(|it| String::from_utf8_lossy(it.value).trim().to_lowercase())
        };
        if header("transfer-encoding").is_some_and(|it| it != "identity") {
            return Err("a body needs a Content-Length".into());
        }
        let len = header("content-length").map_or(Ok(0), |it| it.parse::<usize>());
        let len = len.map_err(|error| format!("Content-Length: {error}"))?;
        if len > self.max_body_len {
            return Err(format!(
                "the body has {len} bytes, and the limit is {}",
                self.max_body_len
            ));
        }
        let Some(body) = bytes[start..].get(..len) else {
            return Ok(Parsed::Partial { expects_continue: header("expect").is_some() });
        };
        let is_last =
            head.version == Some(0) || header("connection").is_some_and(|it| it == "close");
        let (method, target) = head.method.zip(head.path).unwrap_or_default();
        let request =
            Request { method: method.into(), path: path_of(target).into(), body: body.into() };
        bytes.drain(..start + len);
        Ok(Parsed::Whole { request, is_last })
    }

    /// Returns the connection if it has been upgraded.
    fn serve_client<R: Borrow<Response>>(
        self,
        mut client: UnixStream,
        answer: impl Fn(Request) -> R,
    ) -> io::Result<Option<UnixStream>> {
        let mut bytes = Vec::new();
        loop {
            let (status, is_last) = match self.receive(&mut client, &mut bytes)? {
                Ok((request, is_last)) => {
                    log::debug!("HTTP request: {} {:?}", request.method, request.path);
                    let is_last = is_last || !self.keeps_alive;
                    let response = answer(request);
                    send(&mut client, response.borrow(), is_last)?;
                    (response.borrow().status, is_last)
                }
                Err(reason) => {
                    let refusal = (self.refusal)("400 Bad Request", &reason);
                    send(&mut client, &refusal, true)?;
                    (refusal.status, true)
                }
            };
            if status == SWITCHING_PROTOCOLS {
                client.set_read_timeout(None)?;
                client.set_write_timeout(None)?;
                return Ok(Some(client));
            }
            if is_last {
                // A socket that is closed with data unread could lose the answer.
                client.shutdown(std::net::Shutdown::Write)?;
                client.set_read_timeout(Some(ACCEPT_RETRY))?;
                io::copy(&mut client.take(1 << 20), &mut io::sink())?;
                return Ok(None);
            }
        }
    }

    fn receive(
        self,
        client: &mut UnixStream,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Result<(Request, bool), String>> {
        let mut deadline = None;
        let mut has_sent_continue = false;
        loop {
            match self.parse(bytes) {
                Ok(Parsed::Whole { request, is_last }) => return Ok(Ok((request, is_last))),
                Ok(Parsed::Partial { expects_continue: true }) if !has_sent_continue => {
                    client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
                    has_sent_continue = true;
                }
                Ok(Parsed::Partial { .. }) => {}
                Err(reason) => return Ok(Err(reason)),
            }
            if !bytes.is_empty() || !self.keeps_alive {
                deadline = deadline.or(Some(Instant::now() + CLIENT_TIMEOUT));
            }
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let mut more = [0; 4096];
            match client.set_read_timeout(left).and_then(|()| client.read(&mut more)) {
                Ok(len @ 1..) => bytes.extend(&more[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ if bytes.is_empty() => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ => return Ok(Err("the request is not complete".into())),
            }
        }
    }
}

/// The path of a request's target, which may be a whole URL.
fn path_of(target: &str) -> &str {
    let path =
        target.strip_prefix("http://").map_or(target, |it| &it[it.find('/').unwrap_or(it.len())..]);
    path.split('?').next().unwrap_or_default()
}

fn send(client: &mut UnixStream, response: &Response, is_last: bool) -> io::Result<()> {
    let Response { status, content_type, body, is_deprecated } = response;
    let deprecation = if *is_deprecated { "Deprecation: true\r\n" } else { "" };
    let connection = match *status {
        SWITCHING_PROTOCOLS => "upgrade\r\nUpgrade: turnstile",
        _ if is_last => "close",
        _ => "keep-alive",
    };
    let body_headers = match body.len() {
        0 => String::new(),
        len => format!("Content-Type: {content_type}\r\nContent-Length: {len}\r\n"),
    };
    client.write_all(
        format!(
            "HTTP/1.1 {status}\r\n{deprecation}{body_headers}Connection: {connection}\r\n\r\n{body}"
        )
        .as_bytes(),
    )
}
