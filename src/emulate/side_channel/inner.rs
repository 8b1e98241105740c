//! The inner process's end of the side channel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use turnstile::Process;
use turnstile_api::control::StatsSource;
use turnstile_emulator::Mux;
use turnstile_sys::Context;

use super::connections::{Connections, Streams};
use super::{Call, MAX_MESSAGE_BYTES, Message, ProcessStreams, add_session_sink};
use crate::control::{Backend, Exec};
use crate::emulate::dialer::Dialer;
use crate::emulate::stager::Stager;
use crate::failure::Failure;
use crate::terminal::{Size, Sizes};
use crate::threads;

/// The inner process's view of the outer one.
pub struct Outer {
    mux: Mux<Message>,
    port: File,
    sizes: Sender<Size>,
    guest_calls: (Sender<GuestCall>, Receiver<GuestCall>),
}

/// A port of the host's that the guest connects to, and where the connection is awaited.
type GuestCall = (u32, Sender<UnixStream>);

/// A side channel that is being served. Dropping this sends the final statistics.
pub struct Served {
    service: Arc<Service>,
    go_on: Receiver<()>,
}

struct Service {
    mux: Mux<Message>,
    vm: Arc<dyn Backend>,
    stats: StatsSource,
    stager: Stager,
    dialer: Option<Dialer>,
    connections: Connections,
}

impl Outer {
    /// The sizes come once [`serve`](Self::serve) has been called.
    pub fn connect() -> io::Result<(Self, Sizes)> {
        let (port, to_outer) = turnstile_emulator::open_side_channel()?;
        let (sender, sizes) = mpsc::channel();
        Ok((
            Self { mux: Mux::new(to_outer), port, sizes: sender, guest_calls: mpsc::channel() },
            sizes,
        ))
    }

    /// The function by which the vsock device reaches the real host's sockets. It waits for the outer
    /// process, so that the guest is refused where nobody listens.
    pub fn vsock_connector(&self) -> impl Fn(u32) -> Option<UnixStream> + Send + Sync + use<> {
        let calls = self.guest_calls.0.clone();
        move |port| {
            let (sender, connection) = mpsc::channel();
            calls.send((port, sender)).ok()?;
            connection.recv().ok()
        }
    }

    /// Answers in the background, until the outer process has gone.
    pub fn serve(
        self,
        vm: Arc<dyn Backend>,
        stats: StatsSource,
        stager: Stager,
        dialer: Option<Dialer>,
    ) -> Result<Served, Failure> {
        let Self { mux, port, sizes, guest_calls: (_, guest_calls) } = self;
        let connections = Connections::new(mux.clone(), false);
        let service = Arc::new(Service { mux, vm, stats, stager, dialer, connections });
        let (answer, host_answers) = mpsc::channel();
        if service.dialer.is_some() {
            let service = Arc::clone(&service);
            threads::spawn("vsock-relay", move || service.call_host(&guest_calls, &host_answers))?;
        }
        let (let_go_on, go_on) = mpsc::channel();
        let served = Served { service: Arc::clone(&service), go_on };
        threads::spawn("side-channel", move || {
            service.mux.receive(port, MAX_MESSAGE_BYTES, |message| match message {
                Message::Call(number, call) => service.start(number, call),
                // Nobody receives once the command has ended.
                Message::Resize(size) => _ = sizes.send(size),
                Message::GoOn => _ = let_go_on.send(()),
                Message::HostAnswer(listens) => _ = answer.send(listens),
                Message::Kill => service.vm.kill(),
                Message::Resume => service.vm.resume(),
                Message::EndAsSaved => service.vm.end_as_saved(),
                Message::Answer(..)
                | Message::Up
                | Message::FinalStats(_)
                | Message::CallHost { .. } => {}
            })
        })?;
        Ok(served)
    }
}

impl Served {
    /// Returns once the launcher of a detached VM has been told that the VM is up.
    pub fn report_up(&self) {
        self.service.tell(Message::Up);
        // Receiving fails only if the outer process has gone.
        let _ = self.go_on.recv();
    }

    /// Once the VM has ended, waits until the outer process has all that the guest sent by vsock.
    pub fn flush_vsock(&self, timeout: Duration) -> Result<(), Failure> {
        self.service.connections.flush(timeout)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Ok(json) = self.service.stats_json() {
            self.service.tell(Message::FinalStats(json));
        }
    }
}

impl Service {
    /// Each call has a thread, since it may wait for the guest.
    fn start(self: &Arc<Self>, number: u64, call: Call) {
        let service = Arc::clone(self);
        if let Err(error) = threads::spawn("call", move || service.answer(number, call)) {
            self.tell(Message::Answer(number, Err(error.into())));
        }
    }

    fn answer(&self, number: u64, call: Call) {
        let answer = match call {
            Call::Spawn(exec) => return self.spawn(number, exec),
            Call::ConnectToGuest => return self.call_guest(number),
            Call::Stats => self.stats_json(),
            Call::CheckSnapshot => self.vm.snapshot_file_names().map(|_| String::new()),
            Call::Save { stop } => self.stager.save(&*self.vm, stop).map(|()| String::new()),
        };
        self.tell(Message::Answer(number, answer));
    }

    fn spawn(&self, number: u64, exec: Exec) {
        let streams = ProcessStreams::of(number);
        let started = self.vm.spawn(exec).and_then(|process| {
            Ok(self.add_sinks(process, &streams).context("relay the command's streams")?)
        });
        let (answer, sources) = match started {
            Ok(sources) => (Ok(String::new()), sources),
            Err(failure) => (Err(failure), [None, None, None]),
        };
        self.tell(Message::Answer(number, answer));
        for (stream, source) in
            [streams.reports, streams.stdout, streams.stderr].into_iter().zip(sources)
        {
            match source {
                Some(source) => self.mux.add_source(stream, source),
                // The outer process has a sink for each stream, which waits for its end.
                None => self.mux.add_source(stream, io::empty()),
            }
        }
    }

    fn call_guest(&self, call: u64) {
        let streams = Streams::of_call(call);
        let connect = || {
            let socket = self.dialer.as_ref().ok_or(io::ErrorKind::NotFound)?.connect()?;
            self.connections.add_sink(streams, &socket).map(|()| socket)
        };
        let (answer, socket) = match connect().context("reach the vsock device") {
            Ok(socket) => (Ok(String::new()), Some(socket)),
            Err(error) => (Err(error.into()), None),
        };
        self.tell(Message::Answer(call, answer));
        self.connections.add_source(streams, socket);
    }

    /// Asks the outer process for each connection of the guest's in turn.
    fn call_host(&self, calls: &Receiver<GuestCall>, answers: &Receiver<bool>) {
        for (number, (port, device)) in (0..u32::MAX).cycle().zip(calls) {
            let streams = Streams::of_guest(number);
            let Ok((ours, theirs)) = UnixStream::pair() else { continue };
            if self.connections.add_sink(streams, &ours).is_err() {
                continue;
            }
            self.tell(Message::CallHost { number, port });
            if answers.recv() == Ok(true) {
                self.connections.add_source(streams, Some(ours));
                // The device always waits for its answer.
                let _ = device.send(theirs);
            }
        }
    }

    /// Returns the sources of the process's reports, output and errors.
    fn add_sinks(
        &self,
        process: Process,
        streams: &ProcessStreams,
    ) -> io::Result<[Option<UnixStream>; 3]> {
        let session = UnixStream::from(process.as_fd().try_clone_to_owned()?);
        add_session_sink(&self.mux, streams.requests, &session)?;
        if let Some(stdin) = process.stdin {
            self.mux.add_sink(streams.stdin, stdin, drop);
        }
        Ok([Some(session), process.stdout, process.stderr])
    }

    fn stats_json(&self) -> Result<String, Failure> {
        Ok(serde_json::to_string(&(self.stats)()).context("encode the statistics")?)
    }

    fn tell(&self, message: Message) {
        // Sending fails only if the outer process has gone.
        let _ = self.mux.control(message);
    }
}
