//! What each request is answered with. Clients match the texts of the errors, so those are fixed.
//!
//! The path of a `GET` is a JSON pointer. The answer is JSON if the client accepts that and
//! `imds_compat` is off. Otherwise a string is itself, an object is a list of its keys, and any
//! other value gets status 501. Version 1 answers without a valid token too, and counts that.

use std::io;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::http::{Request, Response, Status};
use crate::settings::{Settings, Version};
use crate::store::Store;
use crate::token::TokenKey;

const TOKEN_POINTER: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const TTL_HEADERS: [&str; 2] =
    ["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];
const TTL_SECONDS: RangeInclusive<u32> = 1..=6 * 3600;

pub(crate) struct Api {
    store: Store,
    settings: Settings,
    token_key: TokenKey,
}

impl Api {
    pub(crate) fn new(store: Store, settings: Settings) -> io::Result<Self> {
        Ok(Self { token_key: store.token_key()?, store, settings })
    }

    pub(crate) fn respond(&self, request: &Request<'_>, now: Instant) -> Response {
        let Some(path) = path_of(request.target) else { return bad_request("Invalid URI.".into()) };
        match request.method {
            "GET" => match self.check_token(request, now) {
                Err(reason) if self.settings.version == Version::V2 => {
                    Response::text(Status::Unauthorized, reason)
                }
                _ => self.read(request, path),
            },
            "PUT" => self.issue_token(request, path, now),
            _ => Response::text(Status::MethodNotAllowed, "Not allowed HTTP method.")
                .with_header("Allow", "GET, PUT"),
        }
    }

    fn check_token(&self, request: &Request<'_>, now: Instant) -> Result<(), String> {
        let Some((_, token)) = request.header(&TOKEN_HEADERS) else {
            self.store.count().rx_no_token += 1;
            let [own, ec2] = TOKEN_HEADERS;
            return Err(format!(
                "No MMDS token provided. Use `{own}` or `{ec2}` header to specify the session token."
            ));
        };
        if !self.token_key.is_valid(&token, now) {
            self.store.count().rx_invalid_token += 1;
            return Err("MMDS token not valid.".into());
        }
        Ok(())
    }

    fn read(&self, request: &Request<'_>, path: &str) -> Response {
        let is_json =
            !self.settings.imds_compat && request.has_header("Accept", "application/json");
        let format = |value: &Value| {
            if is_json { Response::json(value.to_string()) } else { in_imds_format(value) }
        };
        self.store.read(&pointer_to(path), format).unwrap_or_else(|| not_found(path))
    }

    fn issue_token(&self, request: &Request<'_>, path: &str, now: Instant) -> Response {
        // A proxy in the guest must not fetch tokens for its clients.
        if let Some((name, _)) = request.header(&["X-Forwarded-For"]) {
            return bad_request(format!(
                "Invalid header. Reason: Unsupported header name. Key: {name}"
            ));
        }
        if pointer_to(path) != TOKEN_POINTER {
            return not_found(path);
        }
        let Some((name, value)) = request.header(&TTL_HEADERS) else {
            let [own, ec2] = TTL_HEADERS;
            return bad_request(format!(
                "Token time to live value not found. Use `{own}` or `{ec2}` header to specify the \
                 token's lifetime."
            ));
        };
        let Ok(seconds) = value.parse::<u32>() else {
            return bad_request(format!(
                "Invalid header. Reason: Invalid value. Key:{name}; Value:{value}"
            ));
        };
        if !TTL_SECONDS.contains(&seconds) {
            let (least, most) = TTL_SECONDS.into_inner();
            return bad_request(format!(
                "Invalid time to live value provided for token: {seconds}. Please provide a value \
                 between {least} and {most}."
            ));
        }
        let token = self.token_key.issue(now + Duration::from_secs(seconds.into()));
        // AWS's SDKs read the token's lifetime from the response.
        Response::text(Status::Ok, token).with_header(name, &seconds.to_string())
    }
}

/// The path in a request's target, which may be a whole URL (RFC 9112, 3.2.2).
fn path_of(target: &str) -> Option<&str> {
    match target.strip_prefix("http://") {
        Some(rest) => rest.get(rest.find('/')?..),
        None if target.starts_with('/') => Some(target),
        None => None,
    }
}

/// Repeated and trailing slashes mean nothing.
fn pointer_to(path: &str) -> String {
    path.split('/').filter(|name| !name.is_empty()).flat_map(|name| ["/", name]).collect()
}

/// EC2's format: a string is itself, and an object is listed like a directory.
fn in_imds_format(value: &Value) -> Response {
    match value {
        Value::String(text) => Response::text(Status::Ok, text),
        Value::Object(members) => {
            let line = |(name, member): (&String, &Value)| {
                if member.is_object() { format!("{name}/") } else { name.clone() }
            };
            Response::text(Status::Ok, members.iter().map(line).collect::<Vec<_>>().join("\n"))
        }
        _ => Response::text(
            Status::NotImplemented,
            "Cannot retrieve value. The value has an unsupported type.",
        ),
    }
}

fn bad_request(reason: String) -> Response {
    Response::text(Status::BadRequest, reason)
}

fn not_found(path: &str) -> Response {
    Response::text(Status::NotFound, format!("Resource not found: {path}."))
}
