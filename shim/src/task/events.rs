//! Publishes events in order, through restarts of containerd.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::MessageDyn;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// An event is given up after this many attempts. containerd asks for each task's state when it
/// is back.
const MAX_ATTEMPTS: u32 = 60;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

enum Item {
    Event(String, Box<dyn MessageDyn>),
    Flush(Sender<()>),
}

#[derive(Clone)]
pub struct Events {
    queue: Sender<Item>,
    /// containerd's namespace, which all of a shim's containers share.
    pub namespace: Arc<str>,
}

impl Events {
    pub fn start(mut publisher: RemotePublisher, address: String, namespace: String) -> Self {
        let (sender, items) = mpsc::channel();
        let events = Self { queue: sender, namespace: namespace.as_str().into() };
        let mut publish = move |topic: &str, event: &dyn MessageDyn| {
            for _ in 0..MAX_ATTEMPTS {
                let context = context::with_duration(CALL_TIMEOUT);
                if publisher.publish(context, topic, &namespace, event.clone_box()).is_ok() {
                    return;
                }
                thread::sleep(RETRY_INTERVAL);
                if let Ok(reconnected) = RemotePublisher::new(&address) {
                    publisher = reconnected;
                }
            }
            log::warn!("containerd did not take the event {topic}");
        };
        thread::spawn(move || {
            for item in items {
                match item {
                    Item::Event(topic, event) => publish(&topic, &*event),
                    Item::Flush(reached) => drop(reached),
                }
            }
        });
        events
    }

    pub fn send(&self, event: impl Event + 'static) {
        // The send cannot fail, since the thread lasts as long as the process.
        let _ = self.queue.send(Item::Event(event.topic(), Box::new(event)));
    }

    /// Waits a while for all earlier events to be published.
    pub fn flush(&self) {
        let (sender, reached) = mpsc::channel();
        if self.queue.send(Item::Flush(sender)).is_ok()
            && reached.recv_timeout(CALL_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        {
            log::warn!("containerd has not taken the last events");
        }
    }
}
