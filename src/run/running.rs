//! A VM on this host's KVM, and what the control socket's sessions do with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use turnstile::{Prepared, Process, SnapshotOptions, Vm};
use turnstile_api::control::StatsSource;

use super::outcome::CommandRecord;
use super::snapshot_thread::SnapshotThread;
use crate::args::RunArgs;
use crate::control::{Backend, Exec, NamedFiles, SaveOptions};
use crate::failure::Failure;
use crate::signals::{Injector, Signals};
use crate::{heap, sandbox};

pub struct RunningVm {
    pub vm: Arc<Vm>,
    pub record: CommandRecord,
    /// Whether nothing that the guest holds can outlast it, so that it need not shut down.
    pub is_disposable: bool,
    snapshot_thread: SnapshotThread,
    signals: Injector,
    is_saved: AtomicBool,
}

impl RunningVm {
    /// The guest runs its first instruction only once this thread and that for snapshots are confined,
    /// and `before_start` has returned.
    pub fn start(
        mut prepared: Prepared,
        args: &RunArgs,
        signals: &Signals,
        before_start: impl FnOnce(&Vm),
    ) -> Result<Arc<Self>, Failure> {
        let snapshot_thread = SnapshotThread::start(args.sandbox, prepared.policy())?;
        let is_disposable = prepared.is_disposable();
        let vm = Arc::new(prepared.start_paused()?);
        before_start(&vm);
        sandbox::enter()?;
        snapshot_thread.wait_until_confined();
        // Resuming fails only if the VM has ended, and then `wait` says why.
        let _ = vm.resume();
        heap::release_free_pages();
        Ok(Arc::new(Self {
            vm,
            record: CommandRecord::default(),
            is_disposable,
            snapshot_thread,
            signals: signals.injector(),
            is_saved: AtomicBool::new(false),
        }))
    }

    /// Whether `turnstile snapshot --stop` has ended the VM.
    pub fn is_saved(&self) -> bool {
        self.is_saved.load(Ordering::Acquire)
    }

    pub fn stats_source(self: &Arc<Self>) -> StatsSource {
        let running = Arc::clone(self);
        Arc::new(move || {
            let mut stats = running.record.add_to(running.vm.stats(), running.is_disposable);
            if let Some(end) = &mut stats.end
                && running.is_saved()
            {
                end.reason = "snapshot".into();
                end.message = "the VM was saved and stopped".into();
            }
            Some(stats)
        })
    }
}

impl Backend for RunningVm {
    fn spawn(&self, exec: Exec) -> Result<Process, Failure> {
        let command = exec.args.command(exec.size).stdin(exec.args.interactive);
        let command = command.merge_output(exec.merges_output).end_output_with_program(true);
        self.vm.spawn(&command).map_err(Failure::of_command)
    }

    fn kill(&self) {
        self.signals.kill();
    }

    fn snapshot_file_names(&self) -> Result<Vec<String>, Failure> {
        let vm = Arc::clone(&self.vm);
        self.snapshot_thread.run(move || vm.snapshot_file_names())
    }

    fn save(&self, files: NamedFiles, options: SaveOptions) -> Result<NamedFiles, Failure> {
        let vm = Arc::clone(&self.vm);
        let options = SnapshotOptions::default().diff(options.diff).stop(options.stop);
        self.snapshot_thread.run(move || {
            let kept = vm.save(files.into_iter().collect(), options);
            heap::release_free_pages();
            kept
        })
    }

    fn resume(&self) {
        // Resuming fails only if the VM has ended.
        let _ = self.vm.resume();
    }

    fn end_as_saved(&self) {
        self.is_saved.store(true, Ordering::Release);
        self.vm.stop();
    }
}
