//! Serves the counters of all of the node's VMs as one page for Prometheus.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use turnstile_api::control::{METRICS_CONTENT_TYPE, MetricsPage, fetch_all_stats};
use turnstile_api::http::{Parsed, Response, Server};

const PORT: u16 = 9464;
const SOCKET_DIRECTORY: &str = "/run/turnstile";

/// So many clients are served at once, and the others wait.
const WORKERS: usize = 4;
/// The time allowed for a whole request, and for each write.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait after a failure, which keeps a process that is out of descriptors from spinning.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

const HTTP: Server =
    Server { max_body_len: 0, keeps_alive: false, admits: |_| true, refusal: text };

/// Serves in the background from now on.
pub fn start() -> Result<()> {
    // The first takes IPv4 too, and the second is for a kernel without IPv6.
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, PORT).into(), (Ipv4Addr::UNSPECIFIED, PORT).into()];
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    for _ in 0..WORKERS {
        let listener = listener.try_clone()?;
        thread::spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(serve) {
                    log::debug!("cannot serve a client: {error}");
                    thread::sleep(ACCEPT_RETRY);
                }
            }
        });
    }
    Ok(())
}

fn serve(mut client: TcpStream) -> io::Result<()> {
    let deadline = Instant::now() + CLIENT_TIMEOUT;
    let mut bytes = Vec::new();
    let response = loop {
        // A timeout of zero is an error, which ends a client whose time is up.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let mut more = [0; 1024];
        match client.read(&mut more)? {
            0 => return Ok(()),
            len => bytes.extend(&more[..len]),
        }
        match HTTP.parse(&mut bytes) {
            Ok(Parsed::Partial { .. }) => {}
            Ok(Parsed::Whole { request, .. }) => break route(&request.method, &request.path),
            Err(reason) => break text("400 Bad Request", &reason),
        }
    };
    let Response { status, content_type, body, .. } = response;
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n",
        body.len()
    );
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all((head + &body).as_bytes())
}

fn route(method: &str, path: &str) -> Response {
    match (method, path) {
        ("GET", "/metrics") => response("200 OK", METRICS_CONTENT_TYPE, render()),
        (_, "/metrics") => text("405 Method Not Allowed", "try GET"),
        _ => text("404 Not Found", "try /metrics"),
    }
}

fn render() -> String {
    let mut page = MetricsPage::default();
    for (id, answer) in fetch_all_stats() {
        // An ID with a slash is of another user's VM, which is no pod and may forge its answer.
        if let Some(answer) = answer
            && !id.contains('/')
        {
            let pod_file = Path::new(SOCKET_DIRECTORY).join(format!("{id}.pod"));
            let pod = fs::read_to_string(pod_file).unwrap_or_default();
            let labels: Vec<_> = ["namespace", "pod"].into_iter().zip(pod.lines()).collect();
            page.add_vm(&id, &labels, &answer.stats);
        }
    }
    page.into_text()
}

fn text(status: &'static str, text: &str) -> Response {
    response(status, "text/plain", format!("{text}\n"))
}

fn response(status: &'static str, content_type: &'static str, body: String) -> Response {
    Response { status, content_type, body, is_deprecated: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_get_of_the_metrics_is_served() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        for (request, status) in [
            ("GET / HTTP/1.1\r\n\r\n", "404"),
            ("PUT /metrics HTTP/1.1\r\n\r\n", "405"),
            ("\0\r\n\r\n", "400"),
        ] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            client.write_all(request.as_bytes()).unwrap();
            serve(listener.accept().unwrap().0).unwrap();
            let response = io::read_to_string(client).unwrap();
            assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{response}");
        }
    }
}
