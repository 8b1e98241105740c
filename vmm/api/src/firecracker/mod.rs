//! Firecracker's configuration file and HTTP API.
//!
//! The `broker`, a process of its own, takes each request and passes it on. It becomes an `action` by
//! its route, and a file several. The `instance` carries them out: before the start on its `config`,
//! which `translate` makes a VM of, and afterwards on that VM.

mod action;
pub mod broker;
mod config;
mod errors;
mod instance;
mod logger;
mod metrics;
mod state_file;
mod translate;

pub use action::Action;
pub use config::{Level, Logger, Metrics};
pub use instance::{Environment, Instance};
pub use logger::Log;
pub use metrics::StartUp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub use state_file::{describe_snapshot, snapshot_version};
use turnstile_mmds::StoreError;

use crate::http::{Response, Server};

/// The version of Firecracker's API that is served.
pub const VERSION: &str = "1.16.1";

/// The API's HTTP server, with Firecracker's limit on a body.
pub const SERVER: Server =
    Server { max_body_len: 51_200, keeps_alive: true, admits: |_| true, refusal: fault };

/// What has come of a request.
#[derive(Debug, Serialize, Deserialize)]
enum Answer {
    Done,
    Json(String),
    Refused(String),
    TooLarge(String),
}

impl Answer {
    fn of(outcome: anyhow::Result<Option<Value>>) -> Self {
        match outcome {
            Ok(None) => Self::Done,
            Ok(Some(value)) => Self::Json(value.to_string()),
            Err(error) => match error.downcast_ref() {
                Some(StoreError::TooLarge { .. }) => Self::TooLarge(format!("{error:#}")),
                _ => Self::Refused(format!("{error:#}")),
            },
        }
    }
}

impl From<Answer> for Response {
    fn from(answer: Answer) -> Self {
        match answer {
            Answer::Done => Self::json("204 No Content", String::new()),
            Answer::Json(body) => Self::json("200 OK", body),
            Answer::Refused(reason) => fault("400 Bad Request", &reason),
            Answer::TooLarge(reason) => fault("413 Payload Too Large", &reason),
        }
    }
}

fn fault(status: &'static str, message: &str) -> Response {
    Response::json(status, json!({ "fault_message": message }).to_string())
}
