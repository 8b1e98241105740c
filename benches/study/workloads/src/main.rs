//! The studies' own workloads: `workloads NAME ARG...`. Each prints its figures, one a line.

mod cache_load;
mod mappings;
mod memory;
mod output;
mod random;
mod requests;
mod sys;
mod tasks;

use std::env;
use std::error::Error;
use std::process::ExitCode;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> ExitCode {
    let words: Vec<_> = env::args().skip(1).collect();
    match run(&words) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("workloads {}: {error}", words.join(" "));
            ExitCode::FAILURE
        }
    }
}

fn run(words: &[String]) -> Result {
    let (name, args) = words.split_first().ok_or("name a workload")?;
    let address = args.first().and_then(|it| it.parse().ok());
    let numbers = args.iter().skip(address.iter().len()).map(|it| it.parse());
    let numbers: Vec<usize> = numbers.collect::<std::result::Result<_, _>>()?;
    match (name.as_str(), address, &numbers[..]) {
        ("sizes", None, &[trials, warm_ms, calls, touched_mib]) => {
            mappings::by_size(mappings::Method::new(trials, warm_ms, calls), touched_mib)
        }
        ("growth", None, &[trials, warm_ms, calls, ref counts @ ..]) => {
            mappings::by_count(mappings::Method::new(trials, warm_ms, calls), counts)
        }
        ("touch", None, &[pages]) => memory::touch(pages),
        ("latency", None, &[largest, accesses]) => memory::latency(largest, accesses),
        ("chase", None, &[bytes, accesses]) => memory::chase(bytes, accesses),
        ("copy", None, &[bytes, times]) => memory::copy(bytes, times),
        ("echo", Some(address), []) => requests::echo(address),
        ("requests", Some(address), &[count]) => requests::time(address, count),
        ("cache-load", Some(address), &[records, millis, clients]) => {
            cache_load::run(address, records, millis, clients)
        }
        ("graph", None, &[nodes]) => tasks::search_graph(nodes),
        ("infer", None, &[uses]) => tasks::infer(uses),
        _ => Err("there is no such workload, or it takes other arguments".into()),
    }
}
