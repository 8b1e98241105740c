use std::io::{Cursor, PipeReader, pipe};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;
use crate::message::{Control, MAX_MESSAGE};

type Mux = super::Mux<Control>;
type Message = super::Message<Control>;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One end of a socket pair, and the control messages that reach it.
fn end(socket: UnixStream) -> (Mux, Receiver<Control>) {
    let mux = Mux::new(socket.try_clone().unwrap());
    let (arrived, controls) = mpsc::channel();
    let receiver = mux.clone();
    thread::spawn(move || {
        receiver.receive(socket, MAX_MESSAGE, |control| drop(arrived.send(control)))
    });
    (mux, controls)
}

fn connected() -> (Mux, Mux, Receiver<Control>) {
    let (near, far) = UnixStream::pair().unwrap();
    let (far, controls) = end(far);
    (end(near).0, far, controls)
}

fn piped_sink(mux: &Mux, stream: Stream) -> PipeReader {
    let (reader, writer) = pipe().unwrap();
    mux.add_sink(stream, writer, drop);
    reader
}

fn read_all(mut reader: PipeReader) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn pattern(words: u32) -> Vec<u8> {
    (0..words).flat_map(u32::to_le_bytes).collect()
}

/// An endless source that counts what is taken from it.
struct Counted(Arc<AtomicUsize>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.fetch_add(buffer.len(), Ordering::Relaxed);
        Ok(buffer.len())
    }
}

#[test]
fn streams_arrive_whole_in_both_directions() {
    let (near, far, _) = connected();
    let there = piped_sink(&far, Stream::Stdin);
    let here = piped_sink(&near, Stream::Stdout);
    near.add_source(Stream::Stdin, Cursor::new(pattern(300_000)));
    far.add_source(Stream::Stdout, Cursor::new(pattern(200_001)));
    assert!(read_all(there) == pattern(300_000));
    assert!(read_all(here) == pattern(200_001));
}

#[test]
fn a_blocked_sink_holds_up_only_its_own_source() {
    let (near, far, controls) = connected();
    let unread = piped_sink(&far, Stream::Stdout);
    let taken = Arc::new(AtomicUsize::new(0));
    near.add_source(Stream::Stdout, Counted(taken.clone()));

    let errors = piped_sink(&far, Stream::Stderr);
    near.add_source(Stream::Stderr, Cursor::new(pattern(1 << 20)));
    assert!(read_all(errors) == pattern(1 << 20));
    near.control(Control::Signal(2)).unwrap();
    assert_eq!(controls.recv_timeout(TIMEOUT), Ok(Control::Signal(2)));

    let pipe_bytes = rustix::pipe::fcntl_getpipe_size(&unread).unwrap();
    assert!(taken.load(Ordering::Relaxed) <= pipe_bytes + WINDOW * MAX_PAYLOAD);
}

#[test]
fn a_closed_sink_breaks_the_pipe_that_feeds_the_source() {
    let (near, far, _) = connected();
    drop(piped_sink(&far, Stream::Stdout));
    let (reader, mut writer) = pipe().unwrap();
    near.add_source(Stream::Stdout, reader);
    let error = io::copy(&mut io::repeat(0), &mut writer).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_peer_that_ignores_the_window_is_cut_off() {
    let mux = Mux::new(io::sink());
    let _unread = piped_sink(&mux, Stream::Stdout);
    let flood =
        frame::encode(&Message::Data(Stream::Stdout, vec![0; MAX_PAYLOAD])).unwrap().repeat(200);
    assert_eq!(mux.receive(&flood[..], MAX_MESSAGE, drop).kind(), io::ErrorKind::InvalidData);
}

#[test]
fn every_control_message_survives_the_wire() {
    let messages = || {
        let failed = Control::Failed("no disk".into());
        let time = Control::Time(i64::MAX);
        [Control::Started, Control::Exited(125 << 8), failed, Control::AskTime, time, Control::Wake]
    };
    let (near, _far, controls) = connected();
    for (sent, expected) in messages().into_iter().zip(messages()) {
        near.control(sent).unwrap();
        assert_eq!(controls.recv_timeout(TIMEOUT), Ok(expected));
    }
}

#[test]
fn malformed_frames_are_errors() {
    let unknown_kind = &[1, 0, 0, 0, 99][..];
    let huge_payload = &[0xff; 4];
    let signal_without_number = &[2, 0, 0, 0, 4, 1];
    for wire in [unknown_kind, huge_payload, signal_without_number] {
        assert_eq!(
            Mux::new(io::sink()).receive(wire, MAX_MESSAGE, drop).kind(),
            io::ErrorKind::InvalidData
        );
    }
}
