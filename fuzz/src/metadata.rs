//! The metadata service, under a guest that sends any HTTP and damages its own frames.

use std::time::{Duration, Instant};

use turnstile_mmds::testing::{Client, SETTINGS, Stream};
use turnstile_mmds::{Server, Settings, Store, Version};

use crate::Input;

const MAX_STREAMS: usize = 40;
const MAX_FRAME: usize = 1514;

/// The offset of TCP's sequence number, after which comes the acknowledgement's.
const SEQUENCE: usize = 38;

const PIECES: [&str; 12] = [
    "GET /long HTTP/1.1\r\n\r\n",
    "GET /list/0 HTTP/1.1\r\n",
    "GET / HTTP/1.0\r\n",
    "PUT /latest/api/token HTTP/1.1\r\n",
    "GET /",
    " HTTP/1.1\r\n",
    "Accept: application/json\r\n",
    "X-metadata-token: ",
    "X-metadata-token-ttl-seconds: ",
    "Content-Length: ",
    "60\r\n",
    "\r\n",
];

struct Guest {
    server: Server,
    client: Client,
    streams: Vec<Stream>,
    /// The last frame that the client made.
    frame: Vec<u8>,
    now: Instant,
}

/// Whatever came before, the service must fall silent, and then answer a new client.
pub fn metadata(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let store = Store::new(1 << 16);
    let document = format!(r#"{{"long":"{}","list":[1,"two",{{}}]}}"#, "a".repeat(40_000));
    store.put(document.parse().unwrap()).unwrap();
    let version = input.one_of(&[Version::V1, Version::V2]);
    let settings = Settings { version, imds_compat: input.any(), ..SETTINGS };
    let mut guest = Guest {
        server: Server::new(store.clone(), settings).unwrap(),
        client: Client::default(),
        streams: Vec::new(),
        frame: Vec::new(),
        now: Instant::now(),
    };
    guest.streams.push(guest.client.connect(80));
    guest.client.exchange(&mut guest.server, guest.now);
    while !input.is_spent() {
        guest.step(&mut input);
        let counters = store.counters();
        assert!(counters.connections_created - counters.connections_destroyed <= 32);
    }
    // A response to a request that was still waiting starts its connection's timeout anew.
    for _ in 0..2 {
        guest.now += Duration::from_secs(3600);
        guest.take_frames();
    }
    assert_eq!(guest.server.deadline(guest.now), None);

    let mut client = Client::default();
    let stream = client.connect(80);
    client.exchange(&mut guest.server, guest.now);
    client.socket(stream).send_slice(b"PUT / HTTP/1.1\r\n\r\n").unwrap();
    client.exchange(&mut guest.server, guest.now);
    assert!(client.read(stream).starts_with(b"HTTP/1.1 404"));
}

impl Guest {
    /// The client's socket may be in any state, so what it refuses is ignored.
    fn step(&mut self, input: &mut Input<'_>) {
        let stream = input.one_of(&self.streams);
        match input.below(16) {
            0 if self.streams.len() < MAX_STREAMS => self.streams.push(self.client.connect(80)),
            1..5 => _ = self.client.socket(stream).send_slice(input.one_of(&PIECES).as_bytes()),
            5 => _ = self.client.socket(stream).send_slice(&raw_bytes(input)),
            6 => drop(self.client.read(stream)),
            7 if input.below(4) == 0 => self.client.socket(stream).close(),
            8 => {
                let time = Duration::from_millis(input.any::<u8>().into()) * 10;
                self.now += time;
                self.client.advance(time);
            }
            9 => self.server.receive(&raw_bytes(input), self.now),
            10..13 => self.send_damaged(input),
            _ => {
                let mut outgoing = self.client.poll(None);
                for frame in self.take_frames() {
                    outgoing.extend(self.client.poll(Some(&frame)));
                }
                for frame in outgoing {
                    self.server.receive(&frame, self.now);
                    self.frame = frame;
                }
            }
        }
    }

    /// The service checks no checksum, so any change reaches its TCP.
    fn send_damaged(&mut self, input: &mut Input<'_>) {
        let mut frame = self.frame.clone();
        frame.resize(frame.len().max(SEQUENCE + 16), 0);
        for _ in 0..=input.below(3) {
            if input.any() {
                let index = usize::from(input.below(80)) % frame.len();
                frame[index] = input.any();
            } else {
                let field =
                    frame[input.one_of(&[SEQUENCE, SEQUENCE + 4])..].first_chunk_mut().unwrap();
                let distance = input.word().wrapping_sub(input.word());
                *field = u32::from_be_bytes(*field).wrapping_add(distance).to_be_bytes();
            }
        }
        self.server.receive(&frame, self.now);
    }

    fn take_frames(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while let Some(frame) = self.server.next_frame(self.now) {
            assert!(frame.len() <= MAX_FRAME && frames.len() < 100_000);
            frames.push(frame);
        }
        assert!(self.server.deadline(self.now).is_none_or(|deadline| deadline > self.now));
        frames
    }
}

fn raw_bytes(input: &mut Input<'_>) -> Vec<u8> {
    (0..input.below(80)).map(|_| input.any()).collect()
}
