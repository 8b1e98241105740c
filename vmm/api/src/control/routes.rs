//! What the control socket answers.

use std::os::unix::net::UnixListener;

use super::{SESSION_PATH, SessionHandler, StatsSource, prometheus};
use crate::http::{Request, Response, SWITCHING_PROTOCOLS, Server};

pub fn serve(
    listener: &UnixListener,
    id: &str,
    source: &StatsSource,
    sessions: Option<SessionHandler>,
) {
    let server = Server { max_body_len: 0, keeps_alive: false, refusal: text };
    let Some(sessions) = sessions else {
        return server.serve(listener, |request| route(&request, id, source));
    };
    let answer = |request: Request| {
        if request.method == "POST" && request.path == SESSION_PATH {
            Response { status: SWITCHING_PROTOCOLS, content_type: "", body: String::new() }
        } else {
            route(&request, id, source)
        }
    };
    server.serve_with_upgrades(listener, answer, sessions);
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
