//! How a device's threads tell the driver of used buffers and of failure, and the log too.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, Ordering};

use serde::{Deserialize, Serialize};
use turnstile_sys::Event;

/// No MSI-X vector is assigned (4.1.5.1.2).
pub(super) const NO_VECTOR: u16 = 0xffff;

// The bits of MMIO's InterruptStatus and of PCI's ISR status are the same.
pub(super) const USED_BUFFER: u8 = 1 << 0;
pub(super) const CONFIG_CHANGE: u8 = 1 << 1;

/// A guest can restart or break its device without end, so each device logs only so many lines.
const MAX_LOG_LINES: u32 = 32;

/// What a notification is about.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Config,
    Queue(u16),
}

/// Where notifications go.
pub(super) enum Delivery {
    /// One line for all of them, and a status register that tells them apart.
    Line(Event),
    /// The MSI-X vector that the driver chose for each source.
    Vectors { events: Vec<Arc<Event>>, chosen: Vec<AtomicU16> },
    /// The events of a vhost-user server's queue, whose only news for the frontend is a failure.
    Backend { call: Option<Arc<Event>>, error: Option<Arc<Event>> },
}

pub(super) struct Signals {
    delivery: Delivery,
    status: AtomicU8,
    needs_reset: AtomicBool,
    device_name: String,
    log_lines_left: AtomicU32,
}

/// What a snapshot holds of a device's [`Signals`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SavedSignals {
    status: u8,
    needs_reset: bool,
    /// The MSI-X vector of the configuration, and then those of the queues.
    vectors: Vec<u16>,
}

impl Delivery {
    /// MSI-X with as many sources as `events`: the configuration, then each queue.
    pub(super) fn vectors(events: Vec<Arc<Event>>) -> Self {
        let chosen = events.iter().map(|_| AtomicU16::new(NO_VECTOR)).collect();
        Self::Vectors { events, chosen }
    }
}

impl Signals {
    pub(super) fn new(device_name: &str, delivery: Delivery) -> Self {
        Self {
            delivery,
            status: AtomicU8::new(0),
            needs_reset: AtomicBool::new(false),
            device_name: device_name.into(),
            log_lines_left: AtomicU32::new(MAX_LOG_LINES),
        }
    }

    /// A server's signals log nothing, since it makes new ones whenever the guest restarts a queue.
    pub(super) fn for_backend(call: Option<Arc<Event>>, error: Option<Arc<Event>>) -> Self {
        Self { log_lines_left: 0.into(), ..Self::new("", Delivery::Backend { call, error }) }
    }

    /// Logs an event that the guest can cause, unless the device has logged too many.
    pub(super) fn log(&self, message: fmt::Arguments<'_>) {
        if !log::log_enabled!(log::Level::Debug) {
            return;
        }
        let name = &self.device_name;
        let take_one = |left: u32| left.checked_sub(1);
        match self.log_lines_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one) {
            Ok(1) => log::debug!("{name}: {message}; no more of the guest's actions are logged"),
            Ok(_) => log::debug!("{name}: {message}"),
            Err(_) => {}
        }
    }

    /// Notifies the driver, by an interrupt if it has set one up for that.
    pub(super) fn raise(&self, source: Source) {
        match (source, &self.delivery) {
            (Source::Config, _) => self.status.fetch_or(CONFIG_CHANGE, Ordering::SeqCst),
            (_, Delivery::Line(_)) => self.status.fetch_or(USED_BUFFER, Ordering::SeqCst),
            // The vector says it all, and the queues' threads share no cache line (4.1.5.3).
            _ => 0,
        };
        if let Some(event) = self.event(source) {
            event.raise();
        }
    }

    /// What interrupts the guest for `source`, if the driver has set that up.
    pub(super) fn event(&self, source: Source) -> Option<&Event> {
        match &self.delivery {
            Delivery::Line(line) => Some(line),
            Delivery::Vectors { events, .. } => {
                events.get(usize::from(self.vector(source))).map(|event| &**event)
            }
            Delivery::Backend { call, error } => match source {
                Source::Config => error.as_deref(),
                Source::Queue(_) => call.as_deref(),
            },
        }
    }

    /// Sets DEVICE_NEEDS_RESET, and tells the driver so (2.1.2).
    pub(super) fn demand_reset(&self, reason: fmt::Arguments<'_>) {
        self.log(format_args!("needs a reset: {reason}"));
        self.needs_reset.store(true, Ordering::SeqCst);
        self.raise(Source::Config);
    }

    pub(super) fn needs_reset(&self) -> bool {
        self.needs_reset.load(Ordering::SeqCst)
    }

    pub(super) fn status(&self) -> u8 {
        self.status.load(Ordering::SeqCst)
    }

    /// Clears `bits` of the status, and returns what it was.
    pub(super) fn acknowledge(&self, bits: u8) -> u8 {
        self.status.fetch_and(!bits, Ordering::SeqCst)
    }

    pub(super) fn vector(&self, source: Source) -> u16 {
        self.choice(source).map_or(NO_VECTOR, |choice| choice.load(Ordering::Relaxed))
    }

    /// A vector that does not exist reads back as none, which is how the driver finds out.
    pub(super) fn set_vector(&self, source: Source, vector: u16) {
        if let (Delivery::Vectors { events, .. }, Some(choice)) =
            (&self.delivery, self.choice(source))
        {
            let exists = usize::from(vector) < events.len();
            choice.store(if exists { vector } else { NO_VECTOR }, Ordering::Relaxed);
        }
    }

    pub(super) fn reset(&self) {
        self.status.store(0, Ordering::SeqCst);
        self.needs_reset.store(false, Ordering::SeqCst);
        for choice in self.choices() {
            choice.store(NO_VECTOR, Ordering::Relaxed);
        }
    }

    pub(super) fn save(&self) -> SavedSignals {
        let vectors = self.choices().iter().map(|choice| choice.load(Ordering::Relaxed)).collect();
        SavedSignals { status: self.status(), needs_reset: self.needs_reset(), vectors }
    }

    pub(super) fn restore(&self, saved: &SavedSignals) {
        self.status.store(saved.status, Ordering::SeqCst);
        self.needs_reset.store(saved.needs_reset, Ordering::SeqCst);
        for (choice, vector) in self.choices().iter().zip(&saved.vectors) {
            choice.store(*vector, Ordering::Relaxed);
        }
    }

    fn choices(&self) -> &[AtomicU16] {
        match &self.delivery {
            Delivery::Vectors { chosen, .. } => chosen,
            _ => &[],
        }
    }

    fn choice(&self, source: Source) -> Option<&AtomicU16> {
        match source {
            Source::Config => self.choices().first(),
            Source::Queue(index) => self.choices().get(usize::from(index) + 1),
        }
    }
}
