//! Holds a function's slot while it is being opened, so that the guest can start meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use super::Function;
use crate::pci::{MappedBar, PciDevice};

/// A slot that is empty until it is shown. From then on, an access waits for the function.
pub struct DeferredFunction {
    is_shown: Arc<AtomicBool>,
    receiver: Receiver<Function>,
    function: Option<Function>,
}

impl DeferredFunction {
    /// If the sender is dropped unused, the slot stays empty.
    pub fn new(is_shown: Arc<AtomicBool>) -> (Self, SyncSender<Function>) {
        let (sender, receiver) = mpsc::sync_channel(1);
        (Self { is_shown, receiver, function: None }, sender)
    }

    fn function(&mut self) -> Option<&mut Function> {
        if self.function.is_none() && self.is_shown.load(Ordering::Relaxed) {
            self.function = self.receiver.recv().ok();
        }
        self.function.as_mut()
    }
}

impl PciDevice for DeferredFunction {
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        match self.function() {
            Some(function) => function.read_config(offset, data),
            None => data.fill(0xff),
        }
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        if let Some(function) = self.function() {
            function.write_config(offset, data);
        }
    }

    fn mapped_bars(&self) -> Vec<MappedBar> {
        self.function.as_ref().map(Function::mapped_bars).unwrap_or_default()
    }

    fn read_bar(&mut self, bar: u8, offset: u64, data: &mut [u8]) {
        if let Some(function) = &mut self.function {
            function.read_bar(bar, offset, data);
        }
    }

    fn write_bar(&mut self, bar: u8, offset: u64, data: &[u8]) {
        if let Some(function) = &mut self.function {
            function.write_bar(bar, offset, data);
        }
    }
}
