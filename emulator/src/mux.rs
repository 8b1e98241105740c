//! Many streams over one serial port. Both ends run this code.
//!
//! A source keeps at most [`WINDOW`] frames in flight, and each sink has a thread of its own. So
//! the port is always drained: a sink that blocks holds up its own source, and never another
//! stream, a signal or the exit status.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::marker::PhantomData;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::thread;

use serde::Serialize;
use serde::de::DeserializeOwned;
use turnstile_sys::frame::{self, malformed};
use turnstile_sys::lock;

use crate::message::{MAX_PAYLOAD, Message, Stream};

const WINDOW: usize = 4;

/// One end of a port that carries many streams, and control messages of the type `C`. Its clones share it.
pub struct Mux<C> {
    port: Arc<Mutex<Box<dyn Write + Send>>>,
    routes: Arc<Mutex<Routes>>,
    control: PhantomData<fn(C)>,
}

impl<C> Clone for Mux<C> {
    fn clone(&self) -> Self {
        Self {
            port: Arc::clone(&self.port),
            routes: Arc::clone(&self.routes),
            control: PhantomData,
        }
    }
}

/// Where incoming messages go. Dropping a route ends the thread behind it.
#[derive(Default)]
struct Routes {
    /// Each source gets a token for every frame that it may send.
    credits: HashMap<Stream, SyncSender<()>>,
    /// Each sink gets the frames that it has yet to write.
    frames: HashMap<Stream, SyncSender<Vec<u8>>>,
}

impl<C: Serialize + DeserializeOwned + 'static> Mux<C> {
    /// An end that writes to `port`. What arrives is for [`receive`](Self::receive).
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self {
            port: Arc::new(Mutex::new(Box::new(port))),
            routes: Arc::default(),
            control: PhantomData,
        }
    }

    /// Sends a control message.
    pub fn control(&self, control: C) -> io::Result<()> {
        self.send(&Message::Control(control))
    }

    /// Sends all of `source` in the background. It is dropped early if the sink refuses it, so
    /// that whoever writes to a pipe learns that the reader has gone.
    pub fn add_source(&self, stream: Stream, source: impl Read + Send + 'static) {
        let (grant, credits) = mpsc::sync_channel(WINDOW);
        while grant.try_send(()).is_ok() {}
        lock(&self.routes).credits.insert(stream, grant);
        let mux = self.clone();
        // An error means that the port is gone, which `receive` reports.
        thread::spawn(move || {
            let pumped = mux.pump(stream, source, &credits);
            lock(&mux.routes).credits.remove(&stream);
            pumped
        });
    }

    /// Writes a stream to `sink` in the background, then drops it and calls `finished`.
    pub fn add_sink(
        &self,
        stream: Stream,
        sink: impl Write + Send + 'static,
        finished: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let (queue, frames) = mpsc::sync_channel(WINDOW);
        lock(&self.routes).frames.insert(stream, queue);
        let mux = self.clone();
        thread::spawn(move || finished(mux.drain(stream, sink, &frames)));
    }

    /// Routes what arrives until the port fails or closes, and returns the cause. No message may
    /// have over `limit` bytes.
    pub fn receive(
        &self,
        port: impl Read,
        limit: usize,
        mut on_control: impl FnMut(C),
    ) -> io::Error {
        let mut port = BufReader::with_capacity(2 * MAX_PAYLOAD, port);
        loop {
            match frame::receive(&mut port, limit).and_then(|message| self.route(message)) {
                Ok(Some(control)) => on_control(control),
                Ok(None) => {}
                Err(error) => return error,
            }
        }
    }

    /// Ends every source and sink, as if its stream were over.
    pub fn close(&self) {
        *lock(&self.routes) = Routes::default();
    }

    fn route(&self, message: Message<C>) -> io::Result<Option<C>> {
        let mut routes = lock(&self.routes);
        match message {
            Message::Data(stream, bytes) => {
                let queue =
                    routes.frames.get(&stream).ok_or_else(|| malformed("its stream is closed"))?;
                if let Err(TrySendError::Full(_)) = queue.try_send(bytes) {
                    return Err(malformed("it exceeds the window"));
                }
            }
            Message::End(stream) => drop(routes.frames.remove(&stream)),
            Message::Taken(stream) => {
                if let Some(grant) = routes.credits.get(&stream) {
                    // The source may have finished already.
                    let _ = grant.try_send(());
                }
            }
            Message::Refused(stream) => drop(routes.credits.remove(&stream)),
            Message::Control(control) => return Ok(Some(control)),
        }
        Ok(None)
    }

    fn pump(
        &self,
        stream: Stream,
        mut source: impl Read,
        credits: &Receiver<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; MAX_PAYLOAD];
        while credits.recv().is_ok() {
            let length = loop {
                match source.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    // A source that fails, as a terminal does after a hang-up, has ended.
                    result => break result.unwrap_or(0),
                }
            };
            if length == 0 {
                break;
            }
            self.send(&Message::Data(stream, buffer[..length].to_vec()))?;
        }
        self.send(&Message::End(stream))
    }

    fn drain(
        &self,
        stream: Stream,
        mut sink: impl Write,
        frames: &Receiver<Vec<u8>>,
    ) -> io::Result<()> {
        // What has arrived is written even if the port has gone, so failed answers do not matter.
        for bytes in frames {
            if let Err(error) = sink.write_all(&bytes).and_then(|()| sink.flush()) {
                let _ = self.send(&Message::Refused(stream));
                return Err(error);
            }
            let _ = self.send(&Message::Taken(stream));
        }
        Ok(())
    }

    fn send(&self, message: &Message<C>) -> io::Result<()> {
        frame::send(&mut *lock(&self.port), message)
    }
}

#[cfg(test)]
#[path = "mux_test.rs"]
mod tests;
