//! Firecracker's configuration file and HTTP API, as its version 1.16 has them.
//!
//! A request becomes an `action` by its route, and a file several. The `instance` carries them out:
//! before the start on its `config`, which `translate` makes a VM of, and afterwards on that VM.

mod action;
mod config;
mod instance;
mod log;
mod metrics;
mod translate;

use crate::http::{Response, Server};
pub use action::Action;
pub use config::{Logger, Metrics};
pub use instance::{Instance, Surroundings};
pub use log::{Level, Log};
use serde_json::{Value, json};

/// Of Firecracker's API.
pub const VERSION: &str = "1.16.0";

/// With Firecracker's limit on a body.
pub const SERVER: Server = Server { longest_body: 51_200, keeps_alive: true, refusal: fault };

/// The answer for what came of a request.
pub fn respond(outcome: anyhow::Result<Option<Value>>) -> Response {
    match outcome {
        Ok(Some(value)) => json_response("200 OK", value.to_string()),
        Ok(None) => json_response("204 No Content", String::new()),
        Err(error) => fault("400 Bad Request", &format!("{error:#}")),
    }
}

fn fault(status: &'static str, message: &str) -> Response {
    json_response(status, json!({ "fault_message": message }).to_string())
}

fn json_response(status: &'static str, body: String) -> Response {
    Response { status, content_type: "application/json", body }
}
