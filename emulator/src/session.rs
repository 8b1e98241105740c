//! This machine's side of a run: relays streams and signals until the program has ended.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use rustix::stdio::{stderr, stdout};
use turnstile_init::clock::now_ns;

use crate::message::{Control, MAX_MESSAGE, Stream};
use crate::mux::Mux;
use crate::stdio::{Blocking, is_full};

/// The time allowed for the boot. It takes seconds, so only a hang reaches this.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long output may wait for a reader once the program has ended and two signals have come.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// A QEMU that cannot load the plug-in now and then overlooks a pending interrupt until the next one
/// comes. If that is the timer's, no next one would, and the emulated host would sleep for good.
const WAKE_INTERVAL: Duration = Duration::from_millis(250);

/// What a signal means for the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalKind {
    /// The signal is only passed on to the program.
    Ordinary,
    /// The signal should end the program, after which output that nobody reads is given up.
    Stop,
    /// Earlier signals have not worked. This one cuts the emulated host's power, which is an error.
    PowerOff,
}

/// Lets other threads signal or abort a run. Once the run has ended, it does nothing.
#[derive(Clone)]
pub struct RunHandle(Sender<Event>);

impl RunHandle {
    /// Sends the program the signal `number`.
    ///
    /// Before the program has started, any signal ends the run as if it had killed the program.
    pub fn signal(&self, number: i32, kind: SignalKind) {
        self.send(Event::Signal(number, kind));
    }

    /// Ends the run as a failure.
    pub fn abort(&self, reason: String) {
        self.send(Event::Supervisor(Control::Failed(reason)));
    }

    fn send(&self, event: Event) {
        // Nobody receives once the run has ended.
        let _ = self.0.send(event);
    }
}

enum Event {
    Signal(i32, SignalKind),
    Supervisor(Control),
    SinkFinished(Stream),
    Disconnected(io::Error),
}

/// All that this machine needs to attend to the program.
pub(crate) struct Session {
    pub stdin: Box<dyn Read + Send>,
    pub side_in: Box<dyn Read + Send>,
    pub side_out: Box<dyn Write + Send>,
    pub stop_timeout: Duration,
    pub handle: RunHandle,
    events: Receiver<Event>,
}

impl Session {
    pub fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self {
            stdin: Box::new(io::empty()),
            side_in: Box::new(io::empty()),
            side_out: Box::new(io::sink()),
            stop_timeout: LAST_OUTPUT_TIMEOUT,
            handle: RunHandle(sender),
            events,
        }
    }

    /// Returns the program's status once all its output is delivered, or else what went wrong.
    pub fn relay(self, port: UnixStream) -> Result<ExitStatus, String> {
        let mux = Mux::new(port.try_clone().map_err(|error| error.to_string())?);
        let sinks: [(Stream, Box<dyn Write + Send>); 3] = [
            (Stream::Stdout, Box::new(Blocking(stdout()))),
            (Stream::Stderr, Box::new(Blocking(stderr()))),
            (Stream::SideOut, self.side_out),
        ];
        let mut open_sinks = HashSet::new();
        for (stream, sink) in sinks {
            let handle = self.handle.clone();
            // On an error the program gets a broken pipe in turn, and decides what that means.
            mux.add_sink(stream, sink, move |_| handle.send(Event::SinkFinished(stream)));
            open_sinks.insert(stream);
        }
        let receiver = mux.clone();
        thread::spawn(move || receive(&receiver, port, &self.handle));

        match self.events.recv_timeout(START_TIMEOUT) {
            Ok(Event::Supervisor(Control::Started)) => log::debug!("the emulated host has booted"),
            Ok(Event::Supervisor(Control::Failed(reason))) => return Err(reason),
            Ok(Event::Signal(number, _)) => return Ok(ExitStatus::from_raw(number)),
            Ok(_) => return Err("it stopped while starting".into()),
            Err(_) => return Err(format!("it did not start in {} s", START_TIMEOUT.as_secs())),
        }
        mux.add_source(Stream::Stdin, self.stdin);
        mux.add_source(Stream::SideIn, self.side_in);
        let waker = mux.clone();
        // The thread ends when the port closes.
        thread::spawn(move || {
            while waker.control(Control::Wake).is_ok() {
                thread::sleep(WAKE_INTERVAL);
            }
        });
        wait_for_end(&mux, &self.events, open_sinks, self.stop_timeout)
    }
}

/// Turns what arrives on the port into events, until the port closes.
fn receive(mux: &Mux<Control>, port: UnixStream, handle: &RunHandle) {
    let cause = mux.receive(port, MAX_MESSAGE, |control| match control {
        // If the port has gone, that is the next event.
        Control::AskTime => drop(mux.control(Control::Time(now_ns()))),
        _ => handle.send(Event::Supervisor(control)),
    });
    // The event comes first, so that a stream that was cut short is not taken for a complete one.
    handle.send(Event::Disconnected(cause));
    mux.close();
}

fn wait_for_end(
    mux: &Mux<Control>,
    events: &Receiver<Event>,
    mut open_sinks: HashSet<Stream>,
    stop_timeout: Duration,
) -> Result<ExitStatus, String> {
    let mut status: Option<ExitStatus> = None;
    // The first signal that asked for the end.
    let mut stop_signal = None;
    let mut output_timeout = stop_timeout;
    loop {
        let event = match (status, stop_signal) {
            (Some(status), _) if open_sinks.is_empty() => return Ok(status),
            (Some(status), Some(signal)) => match events.recv_timeout(output_timeout) {
                Ok(event) => event,
                Err(_) if open_sinks.iter().all(waits_for_reader) => {
                    // A run whose output is lost has not ended well.
                    let stopped = ExitStatus::from_raw((128 + signal) << 8);
                    return Ok(if status.success() { stopped } else { status });
                }
                Err(_) => continue,
            },
            _ => events.recv().map_err(|error| error.to_string())?,
        };
        match event {
            Event::Signal(_, SignalKind::PowerOff) => {
                return Err("one more signal cut its power".into());
            }
            Event::Signal(number, kind) => {
                if stop_signal.is_some() {
                    output_timeout = LAST_OUTPUT_TIMEOUT;
                } else if kind == SignalKind::Stop || status.is_some() {
                    stop_signal = Some(number);
                }
                // If the port has gone, that is the next event.
                let _ = mux.control(Control::Signal(number));
            }
            Event::SinkFinished(stream) => _ = open_sinks.remove(&stream),
            Event::Supervisor(Control::Exited(raw)) => status = Some(ExitStatus::from_raw(raw)),
            Event::Supervisor(Control::Failed(reason)) => return Err(reason),
            Event::Supervisor(unexpected) => return Err(format!("it sent {unexpected:?}")),
            Event::Disconnected(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                return Err(cause.to_string());
            }
            Event::Disconnected(_) => {
                return Err("QEMU stopped before the program had ended".into());
            }
        }
    }
}

fn waits_for_reader(stream: &Stream) -> bool {
    match stream {
        Stream::Stdout => is_full(stdout()),
        Stream::Stderr => is_full(stderr()),
        _ => false,
    }
}
