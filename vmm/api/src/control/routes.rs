//! What the control socket answers.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{UnixListener, UnixStream};

use super::{CLIENT_PREFIX, SESSION_PATH, SessionHandler, StatsSource, prometheus};
use crate::http::{Request, Response, SWITCHING_PROTOCOLS, Server};

pub fn serve(
    listener: &UnixListener,
    id: &str,
    source: &StatsSource,
    sessions: Option<SessionHandler>,
) {
    let server = Server { max_body_len: 0, keeps_alive: false, admits: |_| true, refusal: text };
    let Some(sessions) = sessions else {
        return server.serve(listener, |request| route(&request, id, source));
    };
    let answer = |request: Request| {
        if request.method == "POST" && request.path == SESSION_PATH {
            Response::new(SWITCHING_PROTOCOLS, "", String::new())
        } else {
            route(&request, id, source)
        }
    };
    let upgraded = |client: UnixStream| {
        if has_bound_its_socket(&client) {
            sessions(client);
        }
    };
    server.serve_with_upgrades(listener, answer, upgraded);
}

fn has_bound_its_socket(client: &UnixStream) -> bool {
    let Ok(address) = client.peer_addr() else { return false };
    address.as_abstract_name().is_some_and(|name| name.starts_with(CLIENT_PREFIX.as_bytes()))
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
    Response::new("200 OK", prometheus::CONTENT_TYPE, body)
}

fn text(status: &'static str, text: &str) -> Response {
    Response::new(status, "text/plain", format!("{text}\n"))
}
