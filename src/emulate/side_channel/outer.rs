//! The outer process's end of the side channel.

use std::collections::HashMap;
use std::io::{self, PipeReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use turnstile::{Process, Stats};
use turnstile_emulator::{Emulator, Mux};
use turnstile_sys::socket::connect_now;
use turnstile_sys::{Context, lock};

use super::connections::{Connections, Streams};
use super::{Call, MAX_MESSAGE_BYTES, Message, ProcessStreams, add_session_sink};
use crate::control::{Backend, Exec, NamedFiles, SaveOptions};
use crate::emulate::staging::Staging;
use crate::failure::Failure;
use crate::terminal::Sizes;
use crate::threads;

type Answer = Result<String, Failure>;

/// As many as the vsock device has. Only an emulated host that its guest has taken over asks for more.
const MAX_VSOCK_CONNECTIONS: usize = 1024;

/// The outer process's view of the inner one. A call waits for that to have started the VM.
pub struct Inner {
    mux: Mux<Message>,
    next_call: AtomicU64,
    /// Who waits for each call's answer. This is `None` once the inner process has gone.
    waiting: Mutex<Option<HashMap<u64, Sender<Answer>>>>,
    final_stats: OnceLock<Stats>,
    /// Where snapshots are staged, or why there is no such place.
    staging: Result<Arc<Staging>, String>,
    /// The socket of `--vsock`.
    vsock_path: OnceLock<PathBuf>,
    connections: Connections,
}

impl Inner {
    /// Sends `sizes` to the inner process on `emulator`. `on_up` is called once a detached VM is up.
    pub fn connect(
        emulator: &mut Emulator,
        staging: Result<Arc<Staging>, String>,
        sizes: Option<Sizes>,
        on_up: impl FnOnce() + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let (side_in, to_inner) = io::pipe()?;
        let (from_inner, side_out) = io::pipe()?;
        emulator.side_channel(side_in, side_out);
        let mux = Mux::new(to_inner);
        let inner = Arc::new(Self {
            connections: Connections::new(mux.clone(), true),
            vsock_path: OnceLock::new(),
            mux,
            next_call: AtomicU64::new(0),
            waiting: Mutex::new(Some(HashMap::new())),
            final_stats: OnceLock::new(),
            staging,
        });
        if let Some(sizes) = sizes {
            let inner = Arc::clone(&inner);
            threads::spawn("sizes", move || {
                for size in sizes {
                    inner.tell(Message::Resize(size));
                }
            })?;
        }
        let receiver = Arc::clone(&inner);
        threads::spawn("side-channel", move || receiver.receive(from_inner, on_up))?;
        Ok(inner)
    }

    /// Returns `None` if the inner process has ended without any statistics.
    pub fn stats(&self) -> Option<Stats> {
        if self.final_stats.get().is_none()
            && let Ok(json) = self.call(self.new_call(), Call::Stats)
        {
            return serde_json::from_str(&json).ok();
        }
        self.final_stats.get().cloned()
    }

    /// Joins the clients of `listener` to the guest, and the guest to the sockets beside `path`.
    pub fn relay_vsock(self: &Arc<Self>, listener: &UnixListener, path: &Path) -> io::Result<()> {
        self.vsock_path.get_or_init(|| path.into());
        let listener = listener.try_clone()?;
        let inner = Arc::clone(self);
        threads::spawn("vsock-relay", move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| inner.call_guest(client)) {
                    log::debug!("cannot relay a client of --vsock: {error}");
                    // A lack of descriptors would fail again at once.
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        Ok(())
    }

    /// Once the emulated host has ended, waits until the programs have all that the guest sent by vsock.
    pub fn flush_vsock(&self, timeout: Duration) -> Result<(), Failure> {
        self.connections.flush(timeout)
    }

    fn call_guest(&self, client: UnixStream) -> io::Result<()> {
        let call = self.new_call();
        self.connections.add_sink(Streams::of_call(call), &client)?;
        if self.call(call, Call::ConnectToGuest).is_ok() {
            self.connections.add_source(Streams::of_call(call), Some(client));
        } else if lock(&self.waiting).is_none() {
            // The side channel may have closed before the sink was added.
            self.mux.close();
        }
        Ok(())
    }

    fn call_host(&self, streams: Streams, port: u32) {
        let connect = |path: &PathBuf| {
            let socket = connect_now(&turnstile::vsock_port_path(path, port))?;
            socket.set_nonblocking(false)?;
            self.connections.add_sink(streams, &socket).map(|()| socket)
        };
        let socket = match self.vsock_path.get() {
            Some(path) if self.connections.count() < MAX_VSOCK_CONNECTIONS => connect(path).ok(),
            _ => None,
        };
        self.tell(Message::HostAnswer(socket.is_some()));
        self.connections.add_source(streams, socket);
    }

    fn receive(&self, port: PipeReader, on_up: impl FnOnce()) {
        let mut on_up = Some(on_up);
        let cause = self.mux.receive(port, MAX_MESSAGE_BYTES, |message| match message {
            Message::Answer(call, answer) => {
                if let Some(caller) = lock(&self.waiting).as_mut().and_then(|it| it.remove(&call)) {
                    // A caller always waits for its answer.
                    let _ = caller.send(answer);
                }
            }
            Message::Up => {
                if let Some(on_up) = on_up.take() {
                    on_up();
                    self.tell(Message::GoOn);
                }
            }
            Message::CallHost { number, port } => self.call_host(Streams::of_guest(number), port),
            Message::FinalStats(json) => {
                if let Ok(stats) = serde_json::from_str(&json) {
                    self.final_stats.get_or_init(|| stats);
                }
            }
            _ => {}
        });
        log::debug!("the side channel has closed: {cause}");
        lock(&self.waiting).take();
        self.mux.close();
    }

    fn tell(&self, message: Message) {
        // Sending fails only if the inner process has gone, which `receive` acts on.
        let _ = self.mux.control(message);
    }

    fn new_call(&self) -> u64 {
        self.next_call.fetch_add(1, Ordering::Relaxed)
    }

    fn call(&self, number: u64, call: Call) -> Answer {
        let has_ended = || Failure::host("reach the VM", "it has ended");
        let (sender, answer) = mpsc::channel();
        lock(&self.waiting).as_mut().ok_or_else(has_ended)?.insert(number, sender);
        self.tell(Message::Call(number, call));
        answer.recv().map_err(|_| has_ended())?
    }

    fn staging(&self) -> Result<&Staging, Failure> {
        self.staging.as_deref().map_err(|reason| Failure::host("save an emulated VM", reason))
    }
}

impl Backend for Inner {
    fn spawn(&self, exec: Exec) -> Result<Process, Failure> {
        const RELAY: &str = "relay the command's streams";
        let call = self.new_call();
        let streams = ProcessStreams::of(call);
        let has_stdin = exec.args.interactive;
        let (session, session_relay) = UnixStream::pair().context(RELAY)?;
        let (stdin, stdin_relay) = UnixStream::pair().context(RELAY)?;
        let (stdout, stdout_relay) = UnixStream::pair().context(RELAY)?;
        let (stderr, stderr_relay) = UnixStream::pair().context(RELAY)?;
        let mut process = Process::from_session(session).context(RELAY)?;
        process.stdout = Some(stdout);
        process.stderr = Some(stderr);

        add_session_sink(&self.mux, streams.reports, &session_relay).context(RELAY)?;
        self.mux.add_sink(streams.stdout, stdout_relay, drop);
        self.mux.add_sink(streams.stderr, stderr_relay, drop);
        self.call(call, Call::Spawn(exec))?;
        self.mux.add_source(streams.requests, session_relay);
        if has_stdin {
            process.stdin = Some(stdin);
            self.mux.add_source(streams.stdin, stdin_relay);
        }
        Ok(process)
    }

    fn kill(&self) {
        self.tell(Message::Kill);
    }

    fn snapshot_file_names(&self) -> Result<Vec<String>, Failure> {
        let staging = self.staging()?;
        self.call(self.new_call(), Call::CheckSnapshot)?;
        Ok(staging.file_names())
    }

    fn save(&self, files: NamedFiles, options: SaveOptions) -> Result<NamedFiles, Failure> {
        let staging = self.staging()?;
        self.call(self.new_call(), Call::Save { stop: options.stop })?;
        Ok(staging.collect(files).context("take the snapshot from the emulated host")?)
    }

    fn resume(&self) {
        self.tell(Message::Resume);
    }

    fn end_as_saved(&self) {
        self.tell(Message::EndAsSaved);
    }
}
