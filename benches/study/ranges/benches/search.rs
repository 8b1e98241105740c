//! Finding free space beyond so many ranges.

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use turnstile_ranges::{fragment, search};

fn spaces(criterion: &mut Criterion) {
    for mut space in turnstile_ranges::all(u64::MAX / 2) {
        let mut group = criterion.benchmark_group(space.name());
        let mut taken = 0;
        for count in [1_000, 10_000, 100_000, 500_000] {
            fragment(&mut *space, std::mem::replace(&mut taken, count)..count);
            let id = BenchmarkId::from_parameter(count);
            group.bench_function(id, |bencher| bencher.iter(|| search(&mut *space)));
        }
    }
}

criterion_group!(benches, spaces);
criterion_main!(benches);
