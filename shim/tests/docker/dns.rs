//! A stand-in for the name server outside a node.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread::{self, JoinHandle};

use crate::node::NODE_ADDRESS;

pub const OUTSIDE_NAME: &str = "outside.test";
pub const OUTSIDE_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);

/// The question for the address of [`OUTSIDE_NAME`], as in RFC 1035, section 4.1.2.
const QUESTION: &[u8] = b"\x07outside\x04test\0\0\x01\0\x01";
const HEADER_LEN: usize = 12;
const NAME_ERROR: u8 = 3;

/// Answers at the node's address until it is dropped, and knows only [`OUTSIDE_NAME`].
pub struct Upstream {
    socket: UdpSocket,
    thread: Option<JoinHandle<()>>,
}

impl Upstream {
    pub fn start() -> Self {
        let socket = UdpSocket::bind((NODE_ADDRESS, 53)).unwrap();
        let server = socket.try_clone().unwrap();
        let thread = thread::spawn(move || {
            let mut query = [0; 512];
            while let (length @ HEADER_LEN.., client) = server.recv_from(&mut query).unwrap() {
                server.send_to(&answer(&query[..length]), client).unwrap();
            }
        });
        Self { socket, thread: Some(thread) }
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        // A datagram that is too short for a query ends the thread.
        self.socket.send_to(&[0], (NODE_ADDRESS, 53)).unwrap();
        if self.thread.take().unwrap().join().is_err() {
            eprintln!("the name server has failed");
        }
    }
}

fn answer(query: &[u8]) -> Vec<u8> {
    let (header, rest) = query.split_at(HEADER_LEN);
    let name_len = rest.iter().position(|&byte| byte == 0).unwrap() + 1;
    let question = &rest[..name_len + 4];
    let is_known = question == QUESTION;
    let code = if is_known { 0 } else { NAME_ERROR };
    // A response with recursion available, one question, and one answer or none.
    let mut reply = vec![header[0], header[1], 0x81, 0x80 | code, 0, 1, 0, is_known.into()];
    reply.extend([0; 4]);
    reply.extend(question);
    if is_known {
        // The question's name, type and class, a time to live of zero, and the data's length.
        reply.extend(question);
        reply.extend([0, 0, 0, 0, 0, 4]);
        reply.extend(OUTSIDE_ADDRESS.octets());
    }
    reply
}
