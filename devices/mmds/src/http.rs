//! As much of HTTP/1 as the service needs: requests have no body.

use std::borrow::Cow;

/// The most bytes in a request's line and headers.
pub(crate) const MAX_REQUEST: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

pub(crate) struct Request<'a> {
    pub(crate) method: &'a str,
    pub(crate) target: &'a str,
    headers: &'a [httparse::Header<'a>],
}

impl<'a> Request<'a> {
    /// The first header that has one of `names`: its name as the guest spelt it, and its value.
    pub(crate) fn header(&self, names: &[&str]) -> Option<(&'a str, Cow<'a, str>)> {
        let is_wanted = |name: &str| names.iter().any(|wanted| wanted.eq_ignore_ascii_case(name));
        let header = self.headers.iter().find(|header| is_wanted(header.name))?;
        Some((header.name, String::from_utf8_lossy(header.value)))
    }

    pub(crate) fn has_header(&self, name: &str, value: &str) -> bool {
        self.header(&[name]).is_some_and(|(_, found)| found.eq_ignore_ascii_case(value))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Ok,
    BadRequest,
    Unauthorized,
    NotFound,
    MethodNotAllowed,
    HeadersTooLarge,
    NotImplemented,
}

impl Status {
    fn text(self) -> &'static str {
        match self {
            Self::Ok => "200 OK",
            Self::BadRequest => "400 Bad Request",
            Self::Unauthorized => "401 Unauthorized",
            Self::NotFound => "404 Not Found",
            Self::MethodNotAllowed => "405 Method Not Allowed",
            Self::HeadersTooLarge => "431 Request Header Fields Too Large",
            Self::NotImplemented => "501 Not Implemented",
        }
    }
}

pub(crate) struct Response {
    status: Status,
    content_type: &'static str,
    /// Further header lines, each with its end.
    headers: String,
    body: String,
}

impl Response {
    pub(crate) fn text(status: Status, body: impl Into<String>) -> Self {
        Self { status, content_type: "text/plain", headers: String::new(), body: body.into() }
    }

    pub(crate) fn json(body: String) -> Self {
        Self { content_type: "application/json", ..Self::text(Status::Ok, body) }
    }

    pub(crate) fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.extend([name, ": ", value, "\r\n"]);
        self
    }

    fn encode(self, minor_version: u8, keeps_alive: bool) -> Vec<u8> {
        let Self { status, content_type, headers, body } = self;
        let connection = if keeps_alive { "keep-alive" } else { "close" };
        format!(
            "HTTP/1.{minor_version} {}\r\nConnection: {connection}\r\nContent-Type: {content_type}\r\n\
             Content-Length: {}\r\n{headers}\r\n{body}",
            status.text(),
            body.len()
        )
        .into_bytes()
    }
}

/// A request that has been answered.
pub(crate) struct Exchange {
    pub(crate) request_len: usize,
    pub(crate) response: Vec<u8>,
    pub(crate) keeps_alive: bool,
}

/// Has `respond` answer the first request in `bytes`. Returns `None` while that is incomplete.
pub(crate) fn answer(
    bytes: &[u8],
    respond: impl FnOnce(&Request<'_>) -> Response,
) -> Option<Exchange> {
    let refuse = |status, reason: &str| {
        let response = Response::text(status, reason).encode(1, false);
        Some(Exchange { request_len: bytes.len(), response, keeps_alive: false })
    };
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    let request_len = match parsed.parse(bytes) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return refuse(Status::HeadersTooLarge, "The request is too large.");
        }
        Err(httparse::Error::Version) => {
            return refuse(Status::NotImplemented, "The HTTP version must be 1.0 or 1.1.");
        }
        Err(error) => return refuse(Status::BadRequest, &format!("Invalid request: {error}.")),
    };
    let request = Request { method: parsed.method?, target: parsed.path?, headers: parsed.headers };
    if request.header(&["Content-Length"]).is_some_and(|(_, len)| len.parse() != Ok(0_u64)) {
        return refuse(Status::BadRequest, "Invalid request: it must have no body.");
    }
    let minor_version = parsed.version?;
    let wants_more = match minor_version {
        0 => request.has_header("Connection", "keep-alive"),
        _ => !request.has_header("Connection", "close"),
    };
    // Some clients send an empty body in chunks. Those, or the body of the answer to a `HEAD`,
    // would be taken for the next message.
    let keeps_alive =
        wants_more && request.header(&["Transfer-Encoding"]).is_none() && request.method != "HEAD";
    let response = respond(&request).encode(minor_version, keeps_alive);
    Some(Exchange { request_len, response, keeps_alive })
}
