//! What the queues of one disk share.

use std::sync::Arc;
use std::time::Instant;

use turnstile_sys::threads::Threads;

use super::image::Image;
use super::layers::Stack;
use super::mapped::Eagerness;
use super::options::{BlockOptions, Cache, Engine};
use crate::rate_limit::Limiter;

pub(super) struct Disk {
    pub(super) stack: Stack,
    /// For each layer, when reads are copied from a mapping of its image, if ever.
    pub(super) mappings: Vec<Option<Eagerness>>,
    /// Whether reads and writes of the images end in the page cache, with no server on the way.
    pub(super) may_serve_on_vcpu: bool,
    pub(super) options: BlockOptions,
    pub(super) limiter: Arc<Limiter>,
    pub(super) write_limiter: Limiter,
    pub(super) threads: Threads,
    /// Cloned by each flush, discard and write of zeroes in flight, any of which holds up writes.
    pub(super) write_blockers: Arc<()>,
}

impl Disk {
    pub(super) fn new(
        stack: Stack,
        options: BlockOptions,
        limiter: Arc<Limiter>,
        threads: Threads,
    ) -> Arc<Self> {
        let name = &options.name;
        let mut mappings = Vec::new();
        let mut may_serve_on_vcpu = true;
        for layer in stack.layers() {
            let image = layer.image();
            log::debug!("{name}: {:?}, cache {:?}", image.geometry(), options.cache);
            let mapping = Eagerness::choose(options.engine, image);
            if mapping.is_some() {
                log::debug!("{name}: a run of cached reads is copied from a mapping");
            } else if options.engine == Engine::Mmap {
                log::debug!(
                    "{name}: the image is not mapped, as it may be on tmpfs, where holes would fill"
                );
            }
            mappings.push(mapping);
            may_serve_on_vcpu &= image.geometry().direct.is_none() && image.is_local();
        }
        Arc::new(Self {
            stack,
            mappings,
            may_serve_on_vcpu,
            limiter,
            write_limiter: Limiter::new(options.write_limits, Instant::now()),
            options,
            threads,
            write_blockers: Arc::default(),
        })
    }

    pub(super) fn image(&self, layer: usize) -> &Image {
        self.stack.layers()[layer].image()
    }

    pub(super) fn may_be_mapped(&self) -> bool {
        self.mappings.iter().any(Option::is_some)
    }

    pub(super) fn ignores_flush(&self) -> bool {
        self.options.cache == Cache::Unsafe || self.stack.keeps_nothing()
    }

    pub(super) fn flush(&self) -> std::io::Result<()> {
        if self.ignores_flush() { Ok(()) } else { self.stack.flush() }
    }
}
