//! Firecracker's configuration file and HTTP API, as its version 1.16 has them.
//!
//! A request becomes an `action` by its route, and a file several. The `instance` carries them out:
//! before the start on its `config`, which `translate` makes a VM of, and afterwards on that VM.

mod action;
mod config;
mod instance;
mod logger;
mod metrics;
mod translate;

pub use action::Action;
pub use config::{Level, Logger, Metrics};
pub use instance::{Environment, Instance};
pub use logger::Log;
use serde_json::{Value, json};

use crate::http::{Response, Server};

/// The version of Firecracker's API that is served.
pub const VERSION: &str = "1.16.0";

/// The API's HTTP server, with Firecracker's limit on a body.
pub const SERVER: Server = Server { max_body_len: 51_200, keeps_alive: true, refusal: fault };

/// The answer for what came of a request.
pub fn respond(outcome: anyhow::Result<Option<Value>>) -> Response {
    match outcome {
        Ok(Some(value)) => Response::json("200 OK", value.to_string()),
        Ok(None) => Response::json("204 No Content", String::new()),
        Err(error) => fault("400 Bad Request", &format!("{error:#}")),
    }
}

fn fault(status: &'static str, message: &str) -> Response {
    Response::json(status, json!({ "fault_message": message }).to_string())
}
