//! Loads memcached as YCSB's workload A does: half reads and half updates, of records of 1,000
//! bytes, with keys by Zipf's law.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use std::{panic, thread};

use crate::output::{self, nanoseconds_since, percentile};
use crate::random::Random;
use crate::{Result, requests};

const RECORD_BYTES: usize = 1000;
const SKEW: f64 = 0.99;

struct Client(BufReader<TcpStream>);

pub fn run(address: SocketAddr, records: usize, millis: usize, clients: usize) -> Result {
    let connect = |_| Ok(Client(BufReader::new(requests::connect(address)?)));
    let mut clients: Vec<_> = (0..clients).map(connect).collect::<Result<_>>()?;
    let first = clients.first_mut().ok_or("it takes a client")?;
    for key in 0..records {
        first.update(key)?;
    }

    let weights = &cumulative_weights(records);
    let start = Instant::now();
    let end = start + Duration::from_millis(millis as u64);
    let times = thread::scope(|scope| {
        let spawn =
            |(seed, client): (_, Client)| scope.spawn(move || client.load(weights, seed, end));
        let threads: Vec<_> = clients.into_iter().enumerate().map(spawn).collect();
        let results =
            threads.into_iter().map(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)));
        results.collect::<Result<Vec<_>>>()
    });
    let mut times = times?.concat();
    output::figure("operations/s", times.len() as f64 / start.elapsed().as_secs_f64());
    output::figure("p99 latency, µs", percentile(&mut times, 99)?);
    Ok(())
}

fn cumulative_weights(records: usize) -> Vec<f64> {
    let add = |sum: &mut f64, rank| {
        *sum += (rank as f64).powf(-SKEW);
        Some(*sum)
    };
    (1..=records).scan(0.0, add).collect()
}

impl Client {
    /// Returns each operation's microseconds.
    fn load(mut self, weights: &[f64], seed: usize, end: Instant) -> Result<Vec<f64>> {
        const STEPS: usize = 1 << 40;
        let mut random = Random::new(seed);
        let mut times = Vec::new();
        let total = weights.last().ok_or("it takes a record")?;
        while Instant::now() < end {
            let mark = total * random.below(STEPS) as f64 / STEPS as f64;
            let key = weights.partition_point(|sum| *sum < mark);
            let start = Instant::now();
            if random.below(2) == 0 { self.read(key) } else { self.update(key) }?;
            times.push(nanoseconds_since(start) / 1e3);
        }
        Ok(times)
    }

    fn read(&mut self, key: usize) -> Result {
        self.ask(&format!("get k{key}\r\n"), &["VALUE ", "x", "END"])
    }

    fn update(&mut self, key: usize) -> Result {
        let value = "x".repeat(RECORD_BYTES);
        self.ask(&format!("set k{key} 0 0 {RECORD_BYTES}\r\n{value}\r\n"), &["STORED"])
    }

    /// `answer` has the start of each line that is due.
    fn ask(&mut self, request: &str, answer: &[&str]) -> Result {
        self.0.get_mut().write_all(request.as_bytes())?;
        for start in answer {
            let mut line = String::new();
            self.0.read_line(&mut line)?;
            if !line.starts_with(start) {
                return Err(format!("memcached said {line:?}, and not {start:?}").into());
            }
        }
        Ok(())
    }
}
