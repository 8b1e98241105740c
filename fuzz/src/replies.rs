//! What the VMM is told by a vhost-user server, and by the agent in a guest.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use turnstile_devices::virtio::fs::{Connection, Dax};
use turnstile_devices::window::Window;
use turnstile_init::protocol::{DeviceReply, GUEST_LIMIT, Report, encode, receive};
use vhost::vhost_user::VhostUserFrontendReqHandler;
use vhost::vhost_user::message::{FrontendReq, VhostUserMMap, VhostUserShMemConfig};

use crate::Input;

const WINDOW_BYTES: u64 = 4 << 20;

/// The protocol's version, and the bit of a reply.
const REPLY: u32 = 5;

/// A server's greeting and its requests for mappings, and the agent's messages.
pub fn replies(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    input.one_of::<fn(Input<'_>)>(&[agent, greeting, mappings])(input);
}

fn agent(input: Input<'_>) {
    let bytes = input.rest();
    let framed = [&u32::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat();
    for wire in [bytes, &framed] {
        let _ = receive::<DeviceReply>(wire, GUEST_LIMIT);
        if let Ok(report) = receive::<Report>(wire, GUEST_LIMIT) {
            assert_eq!(receive(&*encode(&report).unwrap(), GUEST_LIMIT).ok(), Some(report));
        }
    }
}

fn greeting(mut input: Input<'_>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let dax = input.any();
    thread::scope(|scope| {
        scope.spawn(move || serve(theirs, input));
        if let Ok(connection) = Connection::new(ours, 1..=4, dax) {
            assert!(!dax || connection.window_len() > Some(0));
        }
    });
}

/// Hangs up after a reply that is out of shape, or the frontend would wait for the rest.
fn serve(mut socket: UnixStream, mut input: Input<'_>) -> io::Result<()> {
    use FrontendReq::*;
    loop {
        let mut header = [[0; 4]; 3];
        socket.read_exact(header.as_flattened_mut())?;
        let [code, _, len] = header.map(u32::from_le_bytes);
        io::copy(&mut (&socket).take(len.into()), &mut io::sink())?;
        let (mut body, len) = match code.try_into() {
            Ok(GET_FEATURES | GET_PROTOCOL_FEATURES) => ((!input.number()).to_le_bytes().into(), 8),
            Ok(GET_QUEUE_NUM) => (input.number().to_le_bytes().into(), 8),
            Ok(GET_SHMEM_CONFIG) => (input.record(8), size_of::<VhostUserShMemConfig>()),
            _ => continue,
        };
        body.resize(len, 0);
        let mut header = [code, REPLY, len.try_into().unwrap()];
        let spoilt = header.get_mut(usize::from(input.below(16).wrapping_sub(1)));
        let is_spoilt = spoilt.map(|field| *field = input.word()).is_some();
        socket.write_all(&[header.map(u32::to_le_bytes).as_flattened(), &body].concat())?;
        if is_spoilt {
            return Ok(());
        }
    }
}

fn mappings(mut input: Input<'_>) {
    let window = Arc::new(Window::new(0..WINDOW_BYTES).unwrap());
    let dax = Dax::new(window, Some(Box::new(|range| assert!(range.end <= WINDOW_BYTES))));
    let file = tempfile::tempfile().unwrap();
    while !input.is_spent() {
        let [shm_offset, len, fd_offset] =
            [(); 3].map(|()| input.number() << input.one_of(&[12, 12, 0]));
        let shmid = input.below(8) / 7;
        let flags = input.number();
        let request =
            VhostUserMMap { shmid, shm_offset, len, fd_offset, flags, ..Default::default() };
        let outcome =
            if input.any() { dax.shmem_unmap(&request) } else { dax.shmem_map(&request, &file) };
        assert!(outcome.is_err() || shm_offset.checked_add(len).unwrap() <= WINDOW_BYTES);
    }
}
