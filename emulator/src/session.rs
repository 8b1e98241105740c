//! This machine's side of a run: relays streams and signals until the program has ended.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use turnstile_init::clock::now_ns;

use crate::message::{Control, Stream};
use crate::mux::Mux;
use crate::stdio::Blocking;

/// Far beyond the seconds that it takes, so that only a hang runs into it.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long output may wait for a reader once the program has ended and two signals have come.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// A QEMU that cannot load the plug-in now and then overlooks a pending interrupt until the next one
/// comes. If that is the timer's, no next one would, and the emulated host would sleep for good.
const NUDGE_INTERVAL: Duration = Duration::from_millis(250);

/// What a signal means for the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalKind {
    /// It is the program's business.
    Ordinary,
    /// It should end the program, after which output that nobody reads is given up.
    Stop,
    /// Earlier ones have not worked. It cuts the emulated host's power, which is an error.
    PowerOff,
}

/// Carries signals from other threads to the program of one run.
pub struct Remote {
    sender: Sender<Event>,
    events: Receiver<Event>,
    stop_timeout: Duration,
}

impl Remote {
    /// A remote that has sent no signal yet.
    pub fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self { sender, events, stop_timeout: LAST_OUTPUT_TIMEOUT }
    }

    /// Sets how long output may wait for a reader once the program has ended and a signal has come.
    pub fn stop_timeout(self, stop_timeout: Duration) -> Self {
        Self { stop_timeout, ..self }
    }

    /// A function that sends the program the signal with the given number.
    ///
    /// Before the program has started, any signal ends the run as if it had killed the program.
    pub fn signaller(&self) -> impl Fn(i32, SignalKind) + Clone + Send + use<> {
        let sender = self.sender.clone();
        move |number, urgency| drop(sender.send(Event::Signal(number, urgency)))
    }

    /// A function that ends the run as a failure, for the given reason.
    pub fn aborter(&self) -> impl FnOnce(String) + Send + use<> {
        let sender = self.sender.clone();
        // Nobody receives once the run has ended anyway.
        move |reason| drop(sender.send(Event::Supervisor(Control::Failed(reason))))
    }
}

impl Default for Remote {
    fn default() -> Self {
        Self::new()
    }
}

enum Event {
    Signal(i32, SignalKind),
    Supervisor(Control),
    SinkFinished(Stream),
    Disconnected(io::Error),
}

/// The program's input, and the two ways of its side channel.
pub(crate) struct Streams {
    pub stdin: Box<dyn Read + Send>,
    pub side_in: Box<dyn Read + Send>,
    pub side_out: Box<dyn Write + Send>,
}

/// Returns the program's status once all its output is delivered, or else what went wrong.
pub(crate) fn relay(
    port: UnixStream,
    streams: Streams,
    remote: Remote,
) -> Result<ExitStatus, String> {
    let Remote { sender, events, stop_timeout } = remote;
    let mux = Mux::new(port.try_clone().map_err(|error| error.to_string())?);
    let open_sinks = add_sinks(&mux, streams.side_out, &sender);

    let receiver = mux.clone();
    thread::spawn(move || {
        let cause = receiver.receive(port, |control| match control {
            // If the port has gone, that is the next event.
            Control::AskTime => drop(receiver.control(Control::Time(now_ns()))),
            _ => drop(sender.send(Event::Supervisor(control))),
        });
        // In this order, so that a stream that was cut short is not taken for a complete one.
        let _ = sender.send(Event::Disconnected(cause));
        receiver.close();
    });

    match events.recv_timeout(START_TIMEOUT) {
        Ok(Event::Supervisor(Control::Started)) => {
            mux.add_source(Stream::STDIN, streams.stdin);
            mux.add_source(Stream::SIDE_IN, streams.side_in);
        }
        Ok(Event::Supervisor(Control::Failed(reason))) => return Err(reason),
        Ok(Event::Signal(number, _)) => return Ok(ExitStatus::from_raw(number)),
        Ok(_) => return Err("it stopped while starting".into()),
        Err(_) => return Err(format!("it did not start in {} s", START_TIMEOUT.as_secs())),
    }
    follow(&mux, &events, open_sinks, stop_timeout)
}

/// Returns the streams for which to expect a `SinkFinished`.
fn add_sinks(
    mux: &Mux,
    side_out: Box<dyn Write + Send>,
    events: &Sender<Event>,
) -> HashSet<Stream> {
    let standard = [Stream::STDOUT, Stream::STDERR]
        .into_iter()
        .filter_map(|stream| Some((stream, Box::new(Blocking::sink_of(stream)?) as _)));
    let add = |(stream, sink): (Stream, Box<dyn Write + Send>)| {
        let events = events.clone();
        // On an error the program gets a broken pipe in turn, and decides what that means.
        mux.add_sink(stream, sink, move |_| drop(events.send(Event::SinkFinished(stream))));
        stream
    };
    standard.chain([(Stream::SIDE_OUT, side_out)]).map(add).collect()
}

fn follow(
    mux: &Mux,
    events: &Receiver<Event>,
    mut open_sinks: HashSet<Stream>,
    stop_timeout: Duration,
) -> Result<ExitStatus, String> {
    let is_unread = |stream: &Stream| Blocking::sink_of(*stream).is_some_and(|sink| sink.is_full());
    let mut status: Option<ExitStatus> = None;
    // The first signal that asked for the end.
    let mut ending_signal = None;
    let mut output_timeout = stop_timeout;
    loop {
        let event = match (status, ending_signal) {
            (Some(status), _) if open_sinks.is_empty() => return Ok(status),
            (Some(status), Some(signal)) => match events.recv_timeout(output_timeout) {
                Ok(event) => event,
                Err(_) if open_sinks.iter().all(is_unread) => {
                    // A run whose output is lost has not ended well.
                    let stopped = ExitStatus::from_raw((128 + signal) << 8);
                    return Ok(if status.success() { stopped } else { status });
                }
                Err(_) => continue,
            },
            _ => match events.recv_timeout(NUDGE_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {
                    // If the port has gone, that is the next event.
                    let _ = mux.nudge();
                    continue;
                }
                event => event.map_err(|error| error.to_string())?,
            },
        };
        match event {
            Event::Signal(_, SignalKind::PowerOff) => {
                return Err("one more signal cut its power".into());
            }
            Event::Signal(number, urgency) => {
                if ending_signal.is_some() {
                    output_timeout = LAST_OUTPUT_TIMEOUT;
                } else if urgency == SignalKind::Stop || status.is_some() {
                    ending_signal = Some(number);
                }
                // If the port has gone, that is the next event.
                let _ = mux.control(Control::Signal(number));
            }
            Event::SinkFinished(stream) => drop(open_sinks.remove(&stream)),
            Event::Supervisor(Control::Exited(raw)) => status = Some(ExitStatus::from_raw(raw)),
            Event::Supervisor(Control::Failed(reason)) => return Err(reason),
            Event::Supervisor(unexpected) => return Err(format!("it sent {unexpected:?}")),
            Event::Disconnected(cause) => return Err(disconnection(&cause)),
        }
    }
}

fn disconnection(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::InvalidData => cause.to_string(),
        _ => "QEMU stopped before the program had ended".into(),
    }
}
