//! The inner process's end of the side channel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use turnstile::Process;
use turnstile_api::control::StatsSource;
use turnstile_emulator::Mux;
use turnstile_sys::Context;

use super::{Call, MAX_MESSAGE_BYTES, Message, ProcessStreams, add_session_sink};
use crate::control::{Backend, Exec};
use crate::emulate::stager::Stager;
use crate::failure::Failure;
use crate::terminal::{Size, Sizes};
use crate::threads;

/// The inner process's view of the outer one.
pub struct Outer {
    mux: Mux<Message>,
    port: File,
    sizes: Sender<Size>,
}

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
}

impl Outer {
    /// The sizes come once [`serve`](Self::serve) has been called.
    pub fn connect() -> io::Result<(Self, Sizes)> {
        let (port, to_outer) = turnstile_emulator::open_side_channel()?;
        let (sender, sizes) = mpsc::channel();
        Ok((Self { mux: Mux::new(to_outer), port, sizes: sender }, sizes))
    }

    /// Answers in the background, until the outer process has gone.
    pub fn serve(
        self,
        vm: Arc<dyn Backend>,
        stats: StatsSource,
        stager: Stager,
    ) -> Result<Served, Failure> {
        let Self { mux, port, sizes } = self;
        let service = Arc::new(Service { mux, vm, stats, stager });
        let (let_go_on, go_on) = mpsc::channel();
        let served = Served { service: Arc::clone(&service), go_on };
        threads::spawn("side-channel", move || {
            service.mux.receive(port, MAX_MESSAGE_BYTES, |message| match message {
                Message::Call(number, call) => service.start(number, call),
                // Nobody receives once the command has ended.
                Message::Resize(size) => _ = sizes.send(size),
                Message::GoOn => _ = let_go_on.send(()),
                Message::Kill => service.vm.kill(),
                Message::Resume => service.vm.resume(),
                Message::EndAsSaved => service.vm.end_as_saved(),
                Message::Answer(..) | Message::Up | Message::FinalStats(_) => {}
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
