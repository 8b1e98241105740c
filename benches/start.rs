//! The time to start a VM, and to run a guest that ends at once. It needs `/dev/kvm`.

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use tempfile::NamedTempFile;
use turnstile::{Disk, End, Vm};

fn start(criterion: &mut Criterion) {
    let file = |contents: &[u8]| {
        let file =
            NamedTempFile::new().and_then(|file| std::fs::write(&file, contents).map(|()| file));
        file.expect("cannot write a temporary file")
    };
    let kernel = file(turnstile_bare::ELF);
    let image = file(&[0; 4096]);
    let start = |cpus| {
        let builder =
            Vm::builder().kernel(kernel.path()).disk(Disk::new(image.path()).read_only(true));
        let builder =
            builder.cpus(cpus).cmdline(turnstile_bare::command_line(&[turnstile_bare::Step::End(
                Default::default(),
            )]));
        builder.start().expect("cannot start a VM")
    };

    let mut group = criterion.benchmark_group("start");
    group.sample_size(20);
    for cpus in [1, 8] {
        // The VM is dropped outside the timing.
        group.bench_function(format!("{cpus} vCPUs"), |bencher| {
            bencher.iter_batched(|| cpus, start, BatchSize::PerIteration);
        });
    }
    group.bench_function("start, run and drop", |bencher| {
        bencher.iter(|| assert_eq!(start(1).wait(), End::Reboot))
    });
}

criterion_group!(benches, start);
criterion_main!(benches);
