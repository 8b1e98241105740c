//! What the control socket answers.

use std::os::unix::net::UnixListener;

use super::{StatsSource, prometheus};
use crate::http::{Request, Response, Server};

pub fn serve(listener: &UnixListener, id: &str, source: &StatsSource) {
    let server = Server { max_body_len: 0, keeps_alive: false, refusal: text };
    server.serve(listener, |request| route(&request, id, source));
}

fn route(request: &Request, id: &str, source: &StatsSource) -> Response {
    if !matches!(request.path.as_str(), "/stats" | "/metrics") {
        return text("404 Not Found", "try /stats or /metrics");
    }
    if request.method != "GET" {
        return text("405 Method Not Allowed", "try GET");
    }
    let Some(stats) = source() else {
        return text("503 Service Unavailable", "the VM is not running");
    };
    if request.path == "/stats" {
        return Response::json("200 OK", serde_json::json!(stats).to_string() + "\n");
    }
    let body = prometheus::render(id, &stats);
    Response { status: "200 OK", content_type: "text/plain; version=0.0.4", body }
}

fn text(status: &'static str, text: &str) -> Response {
    Response { status, content_type: "text/plain", body: format!("{text}\n") }
}
