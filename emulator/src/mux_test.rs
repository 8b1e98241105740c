use std::io::{Cursor, PipeReader, pipe};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One end of a socket pair, and the control messages that reach it.
fn end(socket: UnixStream) -> (Mux, Receiver<Control>) {
    let mux = Mux::new(socket.try_clone().unwrap());
    let (arrived, controls) = mpsc::channel();
    let receiver = mux.clone();
    thread::spawn(move || receiver.receive(socket, |control| drop(arrived.send(control))));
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
    let (there, here) = (piped_sink(&far, Stream::STDIN), piped_sink(&near, Stream::STDOUT));
    near.add_source(Stream::STDIN, Cursor::new(pattern(300_000)));
    far.add_source(Stream::STDOUT, Cursor::new(pattern(200_001)));
    assert!(read_all(there) == pattern(300_000));
    assert!(read_all(here) == pattern(200_001));
}

#[test]
fn a_blocked_sink_holds_up_only_its_own_source() {
    let (near, far, controls) = connected();
    let unread = piped_sink(&far, Stream::STDOUT);
    let taken = Arc::new(AtomicUsize::new(0));
    near.add_source(Stream::STDOUT, Counted(taken.clone()));

    let errors = piped_sink(&far, Stream::STDERR);
    near.add_source(Stream::STDERR, Cursor::new(pattern(1 << 20)));
    assert!(read_all(errors) == pattern(1 << 20));
    near.control(Control::Signal(2)).unwrap();
    assert_eq!(controls.recv_timeout(TIMEOUT), Ok(Control::Signal(2)));

    let pipe_bytes = rustix::pipe::fcntl_getpipe_size(&unread).unwrap();
    assert!(taken.load(Ordering::Relaxed) <= pipe_bytes + WINDOW * MAX_PAYLOAD);
}

#[test]
fn a_closed_sink_breaks_the_pipe_that_feeds_the_source() {
    let (near, far, _) = connected();
    drop(piped_sink(&far, Stream::STDOUT));
    let (reader, mut writer) = pipe().unwrap();
    near.add_source(Stream::STDOUT, reader);
    let error = io::copy(&mut io::repeat(0), &mut writer).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_peer_that_ignores_the_window_is_cut_off() {
    let mux = Mux::new(io::sink());
    let _unread = piped_sink(&mux, Stream::STDOUT);
    let flood = Message::Data(Stream::STDOUT, vec![0; MAX_PAYLOAD]).encode().repeat(200);
    assert_eq!(mux.receive(&flood[..], drop).kind(), io::ErrorKind::InvalidData);
}
