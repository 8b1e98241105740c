//! An HTTP server on loopback that answers one request a connection, as a closure says.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::certificates::Certificates;
use crate::registry::crypto_provider;

/// Long enough for an emulated machine.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// What a client has asked.
#[derive(Clone, Debug)]
pub struct Request {
    /// `GET`, `POST` or `CONNECT`.
    pub method: String,
    /// The path and the query.
    pub target: String,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Request {
    /// The value of the header `name`, which is given in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The decoded values of the field `name`, in the query and in a form.
    pub fn fields(&self, name: &str) -> Vec<String> {
        let query = self.target.split_once('?').unwrap_or_default().1;
        let fields = format!("{query}&{}", String::from_utf8_lossy(&self.body));
        let values =
            fields.split('&').filter_map(|field| field.strip_prefix(name)?.strip_prefix('='));
        values.map(percent_decode).collect()
    }
}

fn percent_decode(text: &str) -> String {
    let mut parts = text.split('%');
    let mut decoded = parts.next().unwrap().to_owned();
    for part in parts {
        decoded.push(u8::from_str_radix(&part[..2], 16).unwrap().into());
        decoded.push_str(&part[2..]);
    }
    decoded
}

/// What to answer.
pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    ending: Ending,
}

enum Ending {
    Whole,
    Cut(usize),
    Stall(usize),
    Tunnel(SocketAddr),
}

impl Response {
    /// An answer that is sent whole.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), ending: Ending::Whole }
    }

    /// Answers a `CONNECT` by joining the client to `server`, whichever host it has asked for.
    pub fn tunnel(server: &Server) -> Self {
        Self { ending: Ending::Tunnel(server.address), ..Self::new(200, "") }
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    /// Closes the connection after `len` bytes of the body, if it has more.
    pub fn cut_after(self, len: usize) -> Self {
        Self { ending: Ending::Cut(len), ..self }
    }

    /// Sends `len` bytes of the body, and then nothing until the client goes.
    pub fn stall_after(self, len: usize) -> Self {
        Self { ending: Ending::Stall(len), ..self }
    }
}

type Handler = dyn Fn(&Request) -> Response + Send + Sync;

/// Serves until it is dropped.
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    handler: Box<Handler>,
    tls: Option<Arc<ServerConfig>>,
    requests: Mutex<Vec<Request>>,
    is_stopping: AtomicBool,
}

impl Server {
    /// Listens on a free port of 127.0.0.1, with TLS if there are `certificates`.
    pub fn start(
        certificates: Option<&Certificates>,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let shared = Arc::new(Shared {
            handler: Box::new(handler),
            tls: certificates.map(tls_config),
            requests: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        let for_thread = Arc::clone(&shared);
        let thread = thread::spawn(move || for_thread.accept(&listener));
        Self { address, shared, thread: Some(thread) }
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    /// The requests so far, in their order.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        if let (Ok(_), Some(thread)) = (TcpStream::connect(self.address), self.thread.take()) {
            assert!(thread.join().is_ok() || thread::panicking(), "a server's handler panicked");
        }
    }
}

fn tls_config(certificates: &Certificates) -> Arc<ServerConfig> {
    let certificate = CertificateDer::from_pem_file(certificates.server_file()).unwrap();
    let key = PrivateKeyDer::from_pem_file(certificates.server_key_file()).unwrap();
    let builder = ServerConfig::builder_with_provider(crypto_provider());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate], key).unwrap())
}

impl Shared {
    fn accept(&self, listener: &TcpListener) {
        thread::scope(|scope| {
            for socket in listener.incoming().flatten() {
                if self.is_stopping.load(Ordering::SeqCst) {
                    return;
                }
                // Clients that go away or refuse the certificate are what some tests are about.
                scope.spawn(move || drop(self.serve(&socket)));
            }
        });
    }

    fn serve(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_read_timeout(Some(IDLE_TIMEOUT))?;
        socket.set_nodelay(true)?;
        match &self.tls {
            Some(config) => {
                let connection = ServerConnection::new(Arc::clone(config)).unwrap();
                self.answer(StreamOwned::new(connection, socket.try_clone()?), socket)
            }
            None => self.answer(socket, socket),
        }
    }

    fn answer(&self, mut stream: impl Read + Write, socket: &TcpStream) -> io::Result<()> {
        let request = read_request(&mut stream)?;
        self.requests.lock().unwrap().push(request.clone());
        let Response { status, headers, body, ending } = (self.handler)(&request);
        let sent = match ending {
            Ending::Whole => body.len(),
            Ending::Cut(len) | Ending::Stall(len) => len.min(body.len()),
            Ending::Tunnel(address) => return tunnel(socket, &TcpStream::connect(address)?),
        };
        let len = body.len();
        let head = format!(
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n"
        );
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat())?;
        stream.flush()?;
        if let Ending::Stall(_) = ending {
            io::copy(&mut stream, &mut io::sink())?;
        }
        Ok(())
    }
}

fn read_request(stream: &mut impl Read) -> io::Result<Request> {
    let mut bytes = Vec::new();
    loop {
        let mut more = [0; 4096];
        match stream.read(&mut more)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => bytes.extend(&more[..len]),
        }
        let mut slots = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut slots);
        let httparse::Status::Complete(head_len) = head.parse(&bytes).map_err(io::Error::other)?
        else {
            continue;
        };
        let mut headers = Vec::new();
        for header in head.headers.iter() {
            headers
                .push((header.name.to_lowercase(), String::from_utf8_lossy(header.value).into()));
        }
        let request = Request {
            method: head.method.unwrap().into(),
            target: head.path.unwrap().into(),
            headers,
            body: bytes[head_len..].into(),
        };
        let body_len = request.header("content-length").map_or(0, |len| len.parse().unwrap());
        if request.body.len() >= body_len {
            return Ok(request);
        }
    }
}

fn tunnel(mut client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let forward = |mut from: &TcpStream, mut to: &TcpStream| {
        let copied = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Write).and(copied).map(drop)
    };
    client.write_all(b"HTTP/1.1 200 -\r\n\r\n")?;
    thread::scope(|scope| {
        scope.spawn(|| forward(server, client));
        forward(client, server)
    })
}
