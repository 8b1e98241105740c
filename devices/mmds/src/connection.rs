//! One connection's stream of requests and responses.

use std::time::Instant;

use smoltcp::socket::tcp::{Socket, State};

use crate::api::Api;
use crate::http::{self, MAX_REQUEST};

/// A request is read only once the last response is in the socket, so a guest that reads nothing
/// makes the host hold one response.
#[derive(Default)]
pub(crate) struct Connection {
    unparsed: Vec<u8>,
    response: Vec<u8>,
    /// How much of `response` the socket has taken.
    sent: usize,
    is_last_response: bool,
}

impl Connection {
    /// Answers requests until the socket has no more of them, or no more room.
    pub(crate) fn serve(&mut self, socket: &mut Socket<'_>, api: &Api, now: Instant) {
        while socket.may_send() && self.flush(socket) {
            if self.is_last_response {
                return socket.close();
            }
            self.fill(socket);
            let Some(exchange) = http::answer(&self.unparsed, |request| api.respond(request, now))
            else {
                if socket.state() == State::CloseWait {
                    socket.close();
                }
                return;
            };
            self.unparsed.drain(..exchange.request_len);
            self.response = exchange.response;
            self.is_last_response = !exchange.keeps_alive;
        }
    }

    /// Returns whether all of the response is in the socket.
    fn flush(&mut self, socket: &mut Socket<'_>) -> bool {
        self.sent += socket.send_slice(&self.response[self.sent..]).unwrap_or(0);
        if self.sent < self.response.len() {
            return false;
        }
        self.response = Vec::new();
        self.sent = 0;
        true
    }

    fn fill(&mut self, socket: &mut Socket<'_>) {
        let old_len = self.unparsed.len();
        self.unparsed.resize(MAX_REQUEST.min(old_len + socket.recv_queue()), 0);
        let added = socket.recv_slice(&mut self.unparsed[old_len..]).unwrap_or(0);
        self.unparsed.truncate(old_len + added);
    }
}
