//! The round trip of one byte over TCP.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;
use crate::output::{self, nanoseconds_since, percentile};

/// A server is listening by then, even under emulation.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

pub fn echo(address: SocketAddr) -> Result {
    for stream in TcpListener::bind(address)?.incoming() {
        let mut stream = stream?;
        let mut byte = [0];
        stream.set_nodelay(true)?;
        while stream.read(&mut byte)? > 0 {
            stream.write_all(&byte)?;
        }
    }
    Ok(())
}

pub fn time(address: SocketAddr, count: usize) -> Result {
    let mut stream = connect(address)?;
    let mut round_trip = || {
        let start = Instant::now();
        stream.write_all(&[0]).and_then(|()| stream.read_exact(&mut [0]))?;
        io::Result::Ok(nanoseconds_since(start) / 1e3)
    };
    for _ in 0..count / 10 {
        round_trip()?;
    }
    let mut times: Vec<_> = (0..count).map(|_| round_trip()).collect::<io::Result<_>>()?;
    for percent in [50, 90, 99] {
        output::figure(format_args!("p{percent} round trip, µs"), percentile(&mut times, percent)?);
    }
    Ok(())
}

pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let start = Instant::now();
    loop {
        match TcpStream::connect(address) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(_) if start.elapsed() < CONNECT_TIMEOUT => {
                thread::sleep(Duration::from_millis(100))
            }
            Err(error) => return Err(error),
        }
    }
}
