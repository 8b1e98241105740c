//! How a pull tells its caller how far it has come.

/// Receives the events of a pull, from any of its threads. Finding a stored image reports nothing.
pub trait Progress: Sync {
    /// Called often during a download, so it should return quickly.
    fn report(&self, event: Event<'_>);
}

/// A step of a pull. All downloads end before the first layer is converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// The source is about to be asked for the image.
    Pulling {
        /// The source, as it is displayed.
        source: &'a str,
    },
    /// More of the layers has arrived.
    Downloading {
        /// The bytes of all layers that are on disk.
        done_bytes: u64,
        /// The size of all layers.
        total_bytes: u64,
    },
    /// A layer is about to be added to the erofs file.
    Converting {
        /// The layer's number, from 1.
        layer: usize,
        /// The number of layers.
        layers: usize,
    },
    /// A request has failed, and will be made again or to another mirror.
    Retrying {
        /// What went wrong.
        reason: &'a str,
    },
}

/// A [`Progress`] that shows nothing.
#[derive(Clone, Copy, Debug)]
pub struct Silent;

impl Progress for Silent {
    fn report(&self, _: Event<'_>) {}
}
