//! Runs `turnstile pool`, and times its filling. A refill does the same work.

use std::io;

use serde::Serialize;

use super::Bench;
use super::guest::MEMORY_MIB;
use super::process::{Gate, Process};
use super::row::Stock;

#[derive(Serialize)]
pub struct Fill {
    pub devices: usize,
    pub wall_s: f64,
    pub cpu_s: f64,
}

/// Returns once the pool has `stock`.
pub fn start(bench: &Bench<'_>, stock: Stock, addresses: &[String]) -> io::Result<(Process, Fill)> {
    let devices = (addresses.len() * stock.ready_percent).div_ceil(100);
    let mut words = vec![
        bench.setup.turnstile.display().to_string(),
        "pool".into(),
        format!("--ready={devices}"),
    ];
    words.push(format!("--socket={}", bench.pool_socket().display()));
    words.extend(stock.has_memory.then(|| format!("--memory={MEMORY_MIB}M")));
    words.extend_from_slice(addresses);

    let gate = Gate::new()?;
    let mut pool = gate.hold(&words, bench.scratch.path())?;
    let start = gate.open();
    let full =
        (0..devices).try_fold(start, |_, _| pool.wait_for(" ready in ", bench.setup.stop))?;
    let fill = Fill { devices, wall_s: (full - start).as_secs_f64(), cpu_s: pool.cpu_time()? };
    Ok((pool, fill))
}
